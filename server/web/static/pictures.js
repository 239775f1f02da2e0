// Draws an episode from the environment's own pictures, which come with the API's response.
const formatNumber = (number) => String(Number(number.toPrecision(4)));

export async function prepare(episode) {
  let total = 0;
  episode.frames = episode.pictures;
  await Promise.all(episode.frames.map(async (frame) => {
    frame.total = total += frame.reward;
    if (!frame.picture) return;
    frame.image = Object.assign(new Image(), { src: frame.picture });
    await frame.image.decode();
  }));
  const stride = episode.frames[1]?.step ?? 1;
  const strideNote = stride > 1 ? `One step in ${stride} is shown.` : "";
  return episode.frames[0].image ? strideNote : `The task's renderer failed on the server, so the replay has no pictures for now. ${strideNote}`;
}

export function drawWorld(canvas, { frames }, frameIndex) {
  const { image } = frames[frameIndex];
  canvas.parentElement.hidden = !image;
  if (image) Object.assign(canvas, { width: image.width, height: image.height }).getContext("2d").drawImage(image, 0, 0);
}

export function describe({ frames }, frameIndex) {
  if (frameIndex === 0) return ["the start"];
  const { step, action_name: actionName, reward, total } = frames[frameIndex];
  const steps = step - frames[frameIndex - 1].step;
  const parts = [actionName];
  parts.push(`reward ${formatNumber(reward)}${steps > 1 ? ` in ${steps} steps` : ""}`);
  return frameIndex < frames.length - 1 ? [...parts, `${formatNumber(total)} so far`] : parts;
}
