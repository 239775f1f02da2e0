// Adds the agent's scores, its loop, its first wrong step and the solver's episode to a replay.
const getElement = (id) => document.getElementById(id);

function showScores({ scores, actions, action_names: names }, stepCount) {
  const figure = getElement("scores");
  const row = scores.steps[stepCount] ?? names.map(() => null);
  const finiteScores = row.filter((score) => score !== null);
  const [lowest, highest] = [Math.min(...finiteScores), Math.max(...finiteScores)];
  figure.querySelector("figcaption").textContent = finiteScores.length ? `Its ${scores.kind} for step ${stepCount + 1}, which comes next` : "No scores follow this step";
  figure.querySelector("ul").replaceChildren(...names.map((name, action) => {
    const item = figure.querySelector("template").content.firstElementChild.cloneNode(true);
    const [label, bar, number] = item.children;
    const score = row[action];
    label.textContent = name;
    number.textContent = score === null ? "–" : String(Number(score.toPrecision(4)));
    bar.value = score === null ? 0 : (score - lowest) / (highest - lowest || 1);
    if (finiteScores.length && action === actions[stepCount]) item.setAttribute("aria-current", "true");
    return item;
  }));
}

// The solver's frame follows the agent's step. Its own slider continues past the end of a shorter episode.
function addSolver(episode, renderer, frames) {
  const figure = getElement("solver");
  const [slider, solved] = [figure.querySelector("input"), { ...episode, frames }];
  function showStep(step) {
    slider.value = step;
    const shown = slider.valueAsNumber;
    renderer.drawWorld(figure.querySelector("canvas"), solved, shown);
    const description = shown === frames.length - 1 ? "won" : renderer.describe(solved, shown)[0];
    figure.querySelector("span").textContent = `step ${shown} of ${frames.length - 1}, ${description}`;
  }
  slider.max = frames.length - 1;
  slider.oninput = () => showStep(slider.value);
  figure.hidden = false;
  return showStep;
}

function showExplanation(explanation, episode, renderer, { goTo, annotateWith }) {
  const { loop, first_wrong_step: wrongStep, solver_frames: solved, remarks, scores } = explanation;
  const showSolver = solved.length ? addSolver(episode, renderer, solved) : null;
  Object.assign(getElement("remarks"), { hidden: !remarks.length, textContent: remarks.join(" ") });
  // A step is best judged from the frame before it, which has the scores that chose it.
  Object.assign(getElement("to-wrong-step"), { hidden: !wrongStep, onclick: () => goTo(wrongStep - 1) });
  Object.assign(getElement("to-loop"), { hidden: !loop, onclick: () => goTo(loop.first_step - 1) });
  getElement("scores").hidden = !scores;
  getElement("about-scores").textContent = explanation.action_names.length ? explanation.why_no_scores : "";
  annotateWith((stepCount) => {
    showSolver?.(stepCount);
    if (scores) showScores(explanation, stepCount);
    const annotations = stepCount + 1 === wrongStep ? ["the next step leaves every shortest win"] : [];
    if (loop && stepCount + 1 >= loop.first_step) annotations.push(stepCount + 1 === loop.first_step ? "the loop begins" : "in the loop");
    return annotations;
  });
}

// The replay plays without its explanation, so an error here only shows a message.
export async function loadExplanation(fetchJson, episode, renderer, player) {
  const networkError = { ok: false, body: { error: "The server did not answer as it should." } };
  const { ok, body } = await fetchJson(getElement("explanation").dataset.source).catch(() => networkError);
  if (ok) showExplanation(body, episode, renderer, player);
  else getElement("about-scores").textContent = `This episode's explanation is missing. ${body.error}`;
}
