// The skill pages: the editor, "Try a request", and the preview of an import.

const editor = document.getElementById("skill_form");
const trial = document.getElementById("try-form");
const answers = document.getElementById("answer-form");
const importer = document.getElementById("import-form");

function check(response) {
  if (response.redirected) {
    throw new Error("You are signed out. Sign in again in another tab, then try again here.");
  }
  if (response.status === 403) throw new Error("You are not allowed to do this.");
  if (!response.ok) throw new Error(`Sotto answered with the error ${response.status}.`);
  return response;
}

// Signing in again changes the CSRF token, so each request asks for the current one.
async function fetchToken() {
  const url = document.querySelector("meta[name=skill-session]").content;
  return (await check(await fetch(url)).json()).token;
}

async function post(url, body, signal) {
  body.set("csrfmiddlewaretoken", await fetchToken());
  const headers = { "X-Requested-With": "fetch" };
  return check(await fetch(url, { method: "POST", body, signal, headers }));
}

// Sends a form once, and only while signed in: the sign-in page would drop what it holds.
function guard(form, beforeSending = async () => {}) {
  const refusal = Object.assign(document.createElement("div"), { className: "skill-refusal" });
  let state = "idle";
  form.addEventListener("submit", async (event) => {
    if (state === "checked") return void (state = "sent");
    event.preventDefault();
    if (state !== "idle") return;
    state = "checking";
    try {
      form.elements.csrfmiddlewaretoken.value = await fetchToken();
      await beforeSending();
      state = "checked";
      form.requestSubmit(event.submitter);
    } catch (error) {
      state = "idle";
      say(refusal, error.message);
      (event.submitter?.parentElement ?? form).append(refusal);
    }
  });
  addEventListener("pageshow", () => (state = "idle"));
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

function setUpPreview() {
  const { body } = editor.elements;
  const [toggle, preview, size] = ["toggle", "preview", "size"].map((part) =>
    document.getElementById(`body-${part}`),
  );
  const fill = filler(preview, async (response) => {
    const result = await response.json();
    preview.innerHTML = result.html;
    size.textContent = result.size;
  });
  const refresh = () => fill(editor.dataset.preview, new URLSearchParams({ body: body.value }));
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
}

// Keeps what is typed in this tab's storage, which outlasts a reload and a visit to the sign-in page.
function setUpEditor() {
  const { owner, shown, attach } = editor.dataset;
  const key = `sotto-skill:${owner}:${shown}`;
  const ofThePage = ["csrfmiddlewaretoken", "editing", "undelete"];
  const isKept = (name, value) => typeof value === "string" && !ofThePage.includes(name);
  const files = document.getElementById("skill-files");
  const notice = document.getElementById("restored");
  let unsaved = false;
  let uploading = Promise.resolve();

  function remember() {
    unsaved = true;
    const entries = [...new FormData(editor)].filter((entry) => isKept(...entry));
    try {
      sessionStorage.setItem(key, JSON.stringify(entries));
    } catch {
      sessionStorage.removeItem(key); // The storage is full, and an older copy would mislead.
    }
  }

  function forget() {
    unsaved = false;
    sessionStorage.removeItem(key);
  }

  async function refreshFiles() {
    files.querySelector(".sotto-card")?.remove();
    try {
      files.innerHTML = await (await post(attach, new FormData(editor))).text();
      editor.elements.upload.value = "";
      remember();
    } catch (error) {
      const place = files.appendChild(document.createElement("div"));
      say(place, error.message);
    }
  }

  function restore(entries) {
    const stored = new URLSearchParams(entries);
    for (const field of editor.querySelectorAll("input[name], textarea[name]")) {
      if (field.type === "checkbox") field.checked = stored.getAll(field.name).includes(field.value);
      else if (field.type !== "file" && stored.has(field.name)) field.value = stored.get(field.name);
    }
    unsaved = true;
    notice.hidden = false;
    uploading = refreshFiles();
  }

  // A reload must show the same version, even if someone has started a draft since.
  const address = new URL(location);
  address.searchParams.set("show", shown);
  history.replaceState(null, "", address);

  const stored = sessionStorage.getItem(key);
  if (stored) restore(JSON.parse(stored));
  else if ("unsaved" in editor.dataset) remember();
  notice.querySelector("button").addEventListener("click", () => {
    forget();
    location.assign(address);
  });
  editor.addEventListener("input", remember);
  editor.elements.upload.addEventListener("change", () => {
    uploading = uploading.then(refreshFiles);
  });
  guard(editor, async () => {
    await uploading;
    forget();
  });
  addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
}

function setUpTrial() {
  const result = document.getElementById("try-result");
  const fill = filler(result, async (response) => {
    result.innerHTML = await response.text();
    for (const update of result.querySelectorAll("[data-sets]")) {
      editor.elements[update.dataset.sets].value = update.value;
      editor.dispatchEvent(new Event("input"));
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

// Sends one request to the playground for each version, and shows the answers side by side.
function setUpAnswers(form) {
  const columns = [...form.querySelectorAll("[data-version]")].map((column) => {
    const place = column.lastElementChild;
    const fill = filler(place, async (response) => {
      const lines = (await response.text()).trim().split("\n").map((line) => JSON.parse(line));
      const { html, error } = lines.at(-1);
      if (!html) throw new Error(error ?? "The connection ended before the reply did.");
      place.innerHTML = html;
      const link = { href: lines[0].run, textContent: "Open the run", className: "sotto-link" };
      place.append(Object.assign(document.createElement("a"), link));
    });
    return { place, fill, named: column.dataset.version };
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const { text, model } = form.elements;
    const button = form.querySelector("button");
    const messages = JSON.stringify([{ role: "user", content: text.value }]);
    button.disabled = true;
    await Promise.all(
      columns.map(({ place, fill, named }) => {
        place.textContent = "Answering…";
        return fill(form.action, new URLSearchParams({ model: model.value, named, messages }));
      }),
    );
    button.disabled = false;
  });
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

if (document.getElementById("body-toggle")) {
  setUpPreview();
  setUpEditor();
}
for (const form of document.querySelectorAll("form[data-guarded]:not(#skill_form)")) guard(form);
if (trial) setUpTrial();
if (answers) setUpAnswers(answers);
if (importer) setUpImport();
