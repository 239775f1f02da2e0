// Drag and drop, and a progress bar, for the upload form.
const form = document.querySelector("#upload");
const [dropzone, input, list, bar, button, errorNotice] = [".dropzone", "[type=file]", ".file-list", "progress", ".primary", "[role=alert]"].map(
  (selector) => form.querySelector(selector),
);
const attachmentInput = form.querySelector("[name=attachment]");
let selectedFiles = [];

function createFileList(files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  return transfer.files;
}

function selectFiles(files) {
  [selectedFiles, input.files] = [files, createFileList(files)];
  list.replaceChildren(...files.map(createListItem));
  errorNotice.hidden = true;
}

function createListItem(file) {
  const remove = Object.assign(document.createElement("button"), { type: "button", textContent: "Remove" });
  remove.ariaLabel = `Remove ${file.name}`;
  remove.onclick = () => {
    selectFiles(selectedFiles.filter((other) => other !== file));
    input.focus();
  };
  const item = document.createElement("li");
  item.append(file.name, remove);
  return item;
}

// A model and its companion file may be added one at a time, in either order. Any other file replaces the selection.
const isCompanion = (file) => /\.data$|vec_?normalize.*\.pkl$/i.test(file.name);
const isReport = (file) => /\.(docx?|html?|ipynb|md|odt|pdf|pptx?|rtf|tex)$/i.test(file.name);
function addFiles(addedFiles) {
  const reports = attachmentInput ? addedFiles.filter(isReport) : [];
  if (reports.length) attachmentInput.files = createFileList(reports);
  const files = addedFiles.filter((file) => !reports.includes(file));
  if (files.length !== 1) return selectFiles(files.length ? files : selectedFiles);
  const [added] = files;
  const isOtherModel = selectedFiles.some((file) => !isCompanion(file) && file.name !== added.name);
  if (!isCompanion(added) && isOtherModel) return selectFiles(files);
  selectFiles([...selectedFiles.filter((file) => isCompanion(file) !== isCompanion(added)), added]);
}

input.addEventListener("change", () => addFiles([...input.files]));
// Listen on the document, or a drop outside the dropzone would make the browser open the file.
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (event.target === attachmentInput) return dropzone.classList.remove("dragover");
    event.preventDefault();
    dropzone.classList.toggle("dragover", name === "dragover");
    if (name === "drop") addFiles([...event.dataTransfer.files]);
  });
}

function showError(message) {
  errorNotice.textContent = message;
  errorNotice.hidden = !message;
  bar.hidden = Boolean(message);
  button.disabled = !message;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const size = [...input.files, ...(attachmentInput?.files ?? [])].reduce((total, file) => total + file.size, 0);
  if (size > form.dataset.limit) {
    return showError(`That is too large: ${(size / 1e6).toFixed(1)} MB, and the limit is ${form.dataset.limit / 1e6} MB.`);
  }
  showError("");
  const request = new XMLHttpRequest(); // fetch reports no upload progress.
  request.open("POST", location.href);
  request.setRequestHeader("Accept", "application/json");
  request.responseType = "json";
  request.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / total);
  request.onloadend = () => {
    if (request.response?.url) location.assign(request.response.url);
    else if (request.status === 401) showError("You are signed out. Reload the page and sign in.");
    else showError(request.response?.error ?? "The upload did not get through. It is safe to send it again.");
  };
  request.send(new FormData(form));
});

// Coming back to a cached page must not find the button still disabled.
addEventListener("pageshow", () => {
  button.disabled = false;
  bar.hidden = true;
  selectFiles([...input.files]);
});
