// Fills in each of a submission's diagnosis cards.
const formatCount = (number) => number.toLocaleString("en");
const createElement = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

function renderDiagnosis(card, diagnosis) {
  const find = (name) => card.querySelector(`.${name}`);
  const getReplayUrl = (seed) => `${card.dataset.replay}&seed=${seed}`;
  find("headline").textContent = diagnosis.headline;
  for (const group of diagnosis.groups) {
    const row = card.querySelector("template").content.cloneNode(true);
    const texts = {
      count: formatCount(group.count),
      stage: group.stage,
      cost: group.lost_return === null ? `mean return ${group.mean_return.toFixed(4)}` : `costs ${group.lost_return.toFixed(4)}`,
      button: `Watch seed ${group.example_seed}`,
    };
    for (const [name, text] of Object.entries(texts)) row.querySelector(`.${name}`).textContent = text;
    row.querySelector(".outcomes").append(...group.endings.map(([ending, episodeCount]) => createElement("span", `${formatCount(episodeCount)} ${ending}`)));
    row.querySelector("progress").value = group.share;
    row.querySelector("a").href = getReplayUrl(group.example_seed);
    find("groups").append(row);
  }
  find("remarks").append(...diagnosis.remarks.map((remark) => createElement("p", remark)));
  find("groups").hidden = !diagnosis.groups.length;
  find("remarks").hidden = !diagnosis.remarks.length;
  Object.assign(find("slowest"), { hidden: diagnosis.slowest_win_seed === null, href: getReplayUrl(diagnosis.slowest_win_seed) });
}

async function loadDiagnosis(card) {
  const retry = Object.assign(card.querySelector(".retry"), { hidden: true, onclick: () => loadDiagnosis(card) });
  let reason = "The server did not answer as it should.";
  try {
    const { fetchWithRetry } = await import(card.dataset.retryModule);
    const { ok, body } = await fetchWithRetry(card.dataset.source);
    if (ok) return renderDiagnosis(card, body);
    reason = body.error;
  } catch {
    // Keep the default reason.
  }
  card.querySelector(".headline").textContent = `The diagnosis could not be loaded. ${reason}`;
  retry.hidden = false;
}

for (const card of document.querySelectorAll(".diagnosis")) await loadDiagnosis(card);
