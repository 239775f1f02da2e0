// Continues an LTI launch. Inside a frame, the new tab needs a click, or the browser would block it as a pop-up.
document.querySelector("#forward")?.submit();

const link = document.querySelector("#open");
if (link && window.top === window) location.replace(link.href);
// A platform accepts each login request once.
link?.addEventListener("click", () =>
  setTimeout(() => link.replaceWith("To open it again, reload this page.")),
);
