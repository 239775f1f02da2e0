// Progressive enhancement for every page. The pages work without it.
const queryAll = (selector) => document.querySelectorAll(selector);

const SHORT = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
const STYLES = { short: SHORT, long: { ...SHORT, timeZoneName: "short" } };
for (const time of queryAll("time")) {
  const date = new Date(time.dateTime);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  time.title = time.textContent;
  time.textContent = date.toLocaleString(undefined, { ...STYLES[time.dataset.style], year });
}

// A double click sends a form once. After a pause it can be sent again, in case the first try was stopped.
for (const form of queryAll("form[method=post]:not(#upload)")) {
  let sentAt = -Infinity;
  form.addEventListener("submit", (event) => {
    const isRepeat = event.timeStamp - sentAt < 3000;
    if (isRepeat || (form.dataset.confirm && !confirm(form.dataset.confirm))) event.preventDefault();
    if (!event.defaultPrevented) sentAt = performance.now();
  });
  addEventListener("pageshow", () => (sentAt = -Infinity));
}

for (const command of navigator.clipboard ? queryAll(".command") : []) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Copy" });
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(command.querySelector("code").textContent);
    button.textContent = "Copied";
  });
  command.append(button);
}

async function pollSubmission(card) {
  for (;;) {
    const pause = new Promise((resolve) => setTimeout(resolve, 1000));
    const response = await fetch(`${card.dataset.watch}?wait=1`).catch(() => null);
    if (response?.status === 404) return location.reload();
    if (!response?.ok) card.querySelector("p").textContent = "The server does not answer. Trying again…";
    else {
      const { progress, queue_position: position } = await response.json();
      if (!progress) return location.reload();
      card.querySelector("progress").value = progress.done;
      card.querySelector("p").textContent = position
        ? `Number ${position} in the queue`
        : `Playing episodes: ${progress.done} of ${progress.total}`;
    }
    await pause;
  }
}
queryAll("[data-watch]").forEach(pollSubmission);
