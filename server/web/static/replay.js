// Loads an episode and plays it. A renderer module, minigrid.js or pictures.js, draws and describes its frames.
const getElement = (id) => document.getElementById(id);

function createPlayer(episode, renderer, remark) {
  const slider = getElement("step");
  const lastIndex = episode.frames.length - 1;
  let timer = null;
  let annotate = () => [];

  function showFrame(step) {
    slider.value = step;
    const frameIndex = slider.valueAsNumber;
    renderer.drawWorld(getElement("world"), episode, frameIndex);
    renderer.drawView?.(getElement("view"), episode, frameIndex);
    const stepCount = episode.frames[frameIndex].step ?? frameIndex;
    const parts = [`Step ${stepCount} of ${episode.steps}`, ...renderer.describe(episode, frameIndex), ...annotate(stepCount)];
    if (frameIndex === lastIndex && stepCount < episode.steps) parts.push("the rest is too long to replay");
    if (frameIndex === lastIndex) parts.push(`return ${episode.total_reward.toFixed(4)}`);
    getElement("caption").textContent = parts.join(" · ");
    if (frameIndex === lastIndex) setPlaying(false);
  }

  function setPlaying(isPlaying) {
    clearInterval(timer);
    timer = isPlaying ? setInterval(() => showFrame(slider.valueAsNumber + 1), episode.milliseconds ?? 220) : null;
    getElement("play").textContent = isPlaying ? "Pause" : "Play";
  }

  function stepBy(count) {
    setPlaying(false);
    showFrame(slider.valueAsNumber + count);
  }

  getElement("back").onclick = () => stepBy(-1);
  getElement("forward").onclick = () => stepBy(1);
  slider.oninput = () => stepBy(0);
  getElement("play").onclick = () => {
    if (slider.valueAsNumber === lastIndex) showFrame(0);
    setPlaying(timer === null);
  };
  getElement("mission").textContent = remark ?? `Mission: ${episode.mission}`;
  getElement("viewports").classList.toggle("single", !renderer.drawView);
  Object.assign(getElement("outcome"), { className: `badge ${episode.outcome}`, textContent: episode.outcome });
  getElement("player").hidden = false;
  slider.max = lastIndex;
  showFrame(0);
  return {
    goTo(step) {
      setPlaying(false);
      showFrame(episode.frames.findLastIndex((frame, index) => (frame.step ?? index) <= step));
    },
    // `callback` receives the step count of each frame that is shown, and returns more parts of its caption.
    annotateWith(callback) {
      annotate = callback;
      showFrame(slider.valueAsNumber);
    },
  };
}

// Polls until a worker has rendered the episode, and shows its progress meanwhile.
async function fetchEpisode(fetchJson, source) {
  const url = new URL(source, location.href);
  for (let wait = 0; ; wait = 1) {
    url.searchParams.set("wait", wait);
    // The server responds at once when too many requests are waiting, so the client limits the rate too.
    const minInterval = new Promise((resolve) => setTimeout(resolve, wait * 1000));
    const { ok, body } = await fetchJson(url);
    const rendering = ok && body.rendering;
    getElement("rendering").hidden = !rendering;
    if (!rendering) return { ok, body };
    getElement("rendering").value = rendering.progress;
    getElement("mission").textContent = rendering.state === "queued" ? "Waiting for a worker to render the episode…" : `Rendering the episode… ${Math.round(100 * rendering.progress)}%`;
    await minInterval;
  }
}

async function loadReplay({ source, minigridModule, picturesModule, retryModule, explanationModule }) {
  const { fetchWithRetry } = await import(retryModule);
  const { ok, body } = await fetchEpisode(fetchWithRetry, source);
  if (!ok) return showError(body.error);
  const renderer = await import(body.pictures.length ? picturesModule : minigridModule);
  const player = createPlayer(body, renderer, await renderer.prepare?.(body));
  const { loadExplanation } = await import(explanationModule);
  await loadExplanation(fetchWithRetry, body, renderer, player);
}

function showError(reason) {
  getElement("mission").hidden = getElement("rendering").hidden = true;
  getElement("error").hidden = false;
  getElement("reason").textContent = `The episode could not be loaded. ${reason}`;
}

getElement("retry").onclick = () => location.reload();
loadReplay(getElement("replay").dataset).catch(() => showError("The server did not answer as it should."));
