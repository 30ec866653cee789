// The skill workshop: the editor's preview, "Try a request", and the preview of an import.

const editor = document.getElementById("skill_form");
const trial = document.getElementById("try-form");
const importer = document.getElementById("import-form");

async function post(url, body, signal) {
  const response = await fetch(url, { method: "POST", body, signal });
  if (response.redirected) throw new Error("You are signed out. Sign in again in another tab.");
  if (response.status === 403) throw new Error("You are not allowed to do this.");
  if (!response.ok) throw new Error(`Sotto answered with the error ${response.status}.`);
  return response;
}

function say(place, message) {
  const line = Object.assign(document.createElement("p"), { textContent: message });
  line.className = "sotto-card sotto-bad";
  place.replaceChildren(line);
}

// Gives a function that fills `place` from the server. A newer call cancels an older one.
function filler(place, fill = async (response) => (place.innerHTML = await response.text())) {
  let pending;
  return async (url, body) => {
    pending?.abort();
    const { signal } = (pending = new AbortController());
    place.ariaBusy = "true";
    try {
      await fill(await post(url, body, signal));
    } catch (error) {
      if (!signal.aborted) say(place, error.message);
    }
    if (!signal.aborted) place.ariaBusy = "false";
  };
}

function setUpEditor() {
  const { body, csrfmiddlewaretoken } = editor.elements;
  const [toggle, preview, size] = ["toggle", "preview", "size"].map((part) =>
    document.getElementById(`body-${part}`),
  );
  const fill = filler(preview, async (response) => {
    const result = await response.json();
    preview.innerHTML = result.html;
    size.textContent = result.size;
  });
  const refresh = () => {
    const fields = { body: body.value, csrfmiddlewaretoken: csrfmiddlewaretoken.value };
    fill(editor.dataset.preview, new URLSearchParams(fields));
  };
  let timer;
  body.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(refresh, 400);
  });
  toggle.addEventListener("click", () => {
    const showing = preview.hidden;
    if (showing) preview.style.minHeight = `${body.offsetHeight}px`;
    [preview.hidden, body.hidden, toggle.ariaPressed] = [!showing, showing, String(showing)];
    toggle.textContent = showing ? "Write" : "Preview";
    if (showing) refresh();
  });

  let unsaved = Boolean(document.querySelector("[role=alert]"));
  editor.addEventListener("input", () => (unsaved = true));
  editor.addEventListener("submit", () => (unsaved = false));
  addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
}

function setUpTrial() {
  const result = document.getElementById("try-result");
  const fill = filler(result, async (response) => {
    result.innerHTML = await response.text();
    for (const update of result.querySelectorAll("[data-sets]")) {
      editor.elements[update.dataset.sets].value = update.value;
    }
  });
  trial.addEventListener("submit", (event) => {
    event.preventDefault();
    const entries = [...(editor ? new FormData(editor) : []), ...new FormData(trial, event.submitter)];
    const body = new URLSearchParams(entries.filter(([, value]) => typeof value === "string"));
    // A fix is for the request whose result is shown, whatever has been typed since.
    if (event.submitter?.dataset.text) body.set("text", event.submitter.dataset.text);
    fill(trial.action, body);
  });
  trial.elements.text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    trial.requestSubmit();
  });
  if (trial.elements.text.value) trial.requestSubmit();
}

function setUpImport() {
  const preview = document.getElementById("import-preview");
  const fill = filler(preview);
  const { file, folder, paths } = importer.elements;
  importer.addEventListener("change", ({ target }) => {
    (target === file ? folder : file).value = "";
    const files = [...target.files];
    const { mostFiles, mostBytes, tooLarge } = importer.dataset;
    if (files.length > mostFiles || files.reduce((sum, each) => sum + each.size, 0) > mostBytes) {
      return say(preview, tooLarge);
    }
    paths.value = files.map((each) => each.webkitRelativePath).join("\n");
    preview.textContent = "Reading…";
    const body = new FormData(importer);
    body.set("preview", "yes");
    fill(importer.action, body);
  });
}

if (document.getElementById("body-toggle")) setUpEditor();
if (trial) setUpTrial();
if (importer) setUpImport();
