// Keys, folding, rating and live updates on the review pages.

const FOLD_PIXELS = 320;
const POLL_MILLISECONDS = 1000;
const TYPING_MILLISECONDS = 400;
const NOT_SAVED = { 400: "Not saved: the note is too long.", 404: "Not saved: this run has been deleted." };

// Long text folds. It is measured whenever its size changes: its step is opened, or the window resized.
const unfolded = new Set(); // by id where there is one, since a live update replaces the element
const buttons = new WeakMap();
let linkedStep = document.getElementById(location.hash.slice(1))?.closest("section, p, .review-tool");
linkedStep?.closest("details")?.setAttribute("open", "");
linkedStep?.querySelector(".review-entry > details")?.setAttribute("open", "");

const folding = new ResizeObserver((entries) => {
  if (!entries.some(({ contentRect }) => contentRect.height)) return; // The theme hides the page at first.
  requestAnimationFrame(() => {
    const lengths = entries.map(({ target }) => [target, target.scrollHeight > FOLD_PIXELS]);
    lengths.forEach(([text, isLong]) => fold(text, isLong));
    linkedStep?.scrollIntoView(); // Folding has moved it.
    linkedStep = null;
  });
});

// A link to a folded tool call opens it.
document.addEventListener("click", ({ target }) => {
  const linked = target.hash && document.getElementById(target.hash.slice(1));
  if (linked) linked.closest("details")?.setAttribute("open", "");
});

function fold(text, isLong) {
  const isWhole = unfolded.has(text.id || text);
  text.classList.toggle("review-folded", isLong && !isWhole);
  if (isLong && !buttons.has(text)) buttons.set(text, addFoldButton(text));
  if (!buttons.has(text)) return;
  Object.assign(buttons.get(text), { hidden: !isLong, textContent: isWhole ? "Show less" : "Show more" });
}

function addFoldButton(text) {
  const button = Object.assign(document.createElement("button"), { className: "sotto-link review-small" });
  button.addEventListener("click", () => {
    if (!unfolded.delete(text.id || text)) unfolded.add(text.id || text);
    fold(text, true);
  });
  text.after(button);
  return button;
}

function watchLongText(root) {
  root.querySelectorAll("[data-folds]").forEach((text) => folding.observe(text));
}
watchLongText(document);

// A rating is saved as it is given. Saves go in order, and leaving by keyboard waits for them.
const rating = document.getElementById("rating");
const readRating = () => ({ score: rating.elements.score.value, note: rating.elements.note.value });
const stored = rating && {
  score: rating.querySelector("[name=score][checked]")?.value ?? "",
  note: rating.elements.note.defaultValue,
};
const findUnsaved = () => Object.entries(readRating()).filter(([name, value]) => value !== stored[name]);
let saved = Promise.resolve(true);
let typing;

function showRatingStatus(text) {
  rating.querySelector("[role=status]").textContent = text;
}

async function sendRating() {
  const changes = Object.fromEntries(findUnsaved());
  if (findUnsaved().length) {
    // The cookie, unlike the form, has the token of a sign-in made since in another tab.
    const token = document.cookie.match(/(?:^|; )csrftoken=([^;]+)/)?.[1] ?? rating.elements.csrfmiddlewaretoken.value;
    const body = new URLSearchParams({ ...changes, replaced_note: stored.note, csrfmiddlewaretoken: token });
    const headers = { Accept: "application/json", "X-Requested-With": "fetch" };
    const request = { method: "POST", body, headers, redirect: "manual" };
    const response = await fetch(rating.action, request).catch(() => null);
    if (response?.status === 409) {
      stored.note = await response.text();
      rating.elements.note.value = `${stored.note}\n${rating.elements.note.value}`;
      showRatingStatus("Not saved: you wrote a note in another tab. Both are above. Press Save.");
      return false;
    }
    if (response?.status !== 204) {
      showRatingStatus(NOT_SAVED[response?.status] ?? "Not saved. Sign in again in another tab if need be, and press Save.");
      return false;
    }
    Object.assign(stored, changes);
  }
  if (!findUnsaved().length) showRatingStatus("Saved");
  return true;
}

function saveRating() {
  clearTimeout(typing);
  saved = saved.then(sendRating);
}

if (rating) {
  rating.addEventListener("input", () => {
    showRatingStatus("Saving…");
    clearTimeout(typing);
    typing = setTimeout(saveRating, TYPING_MILLISECONDS);
  });
  rating.addEventListener("change", saveRating);
  rating.addEventListener("submit", (event) => {
    event.preventDefault();
    saveRating();
  });
  document.getElementById("no-score").addEventListener("click", () => {
    rating.querySelectorAll("[name=score]").forEach((score) => (score.checked = false));
    saveRating();
  });
  addEventListener("beforeunload", (event) => {
    if (!findUnsaved().length) return;
    saveRating();
    event.preventDefault();
  });
}

document.addEventListener("keydown", async (event) => {
  const { key, target } = event;
  if (target.matches("textarea, select, input:not([type=radio])")) {
    if (key === "Escape" || (key === "Enter" && (event.ctrlKey || event.metaKey))) target.blur();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const rows = [...document.querySelectorAll("[data-row]")];
  const control = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  const field = key === "/" ? document.getElementById("searchbar") : control?.matches("textarea") && control;
  if (field) {
    event.preventDefault();
    field.focus();
  } else if (control) {
    if (!control.matches("a") || (await saved)) control.click();
  } else if (key === "j" || key === "k") {
    rows[rows.indexOf(document.activeElement) + (key === "j" ? 1 : -1)]?.focus();
  }
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-submits]")) target.form.requestSubmit();
});

document.addEventListener("click", ({ target }) => {
  if (!target.dataset.copies) return;
  getSelection().selectAllChildren(document.getElementById(target.dataset.copies));
  // The clipboard API is missing where the admin is served over plain HTTP.
  if (document.execCommand("copy")) target.textContent = "Copied";
});

// A run that has not ended is asked for its changes. What the reader opened or typed stays.
function replace(part) {
  const old = document.getElementById(part.id);
  for (const open of old.querySelectorAll("details[id][open]")) {
    part.querySelector(`#${open.id}`)?.setAttribute("open", "");
  }
  for (const form of old.querySelectorAll("[data-keeps]")) {
    part.querySelector(`#${form.id}`)?.replaceWith(form);
  }
  old.replaceWith(part);
  watchLongText(part);
}

async function follow() {
  const { live, seen } = document.getElementById("figures")?.dataset ?? {};
  if (!live) return;
  const response = document.hidden ? null : await fetch(`${live}&seen=${seen}`).catch(() => null);
  if (response?.redirected || [403, 404].includes(response?.status)) return;
  if (response?.status === 200) {
    const update = new DOMParser().parseFromString(await response.text().catch(() => ""), "text/html");
    [...update.body.children].forEach(replace);
  }
  setTimeout(follow, POLL_MILLISECONDS);
}
setTimeout(follow, POLL_MILLISECONDS);
