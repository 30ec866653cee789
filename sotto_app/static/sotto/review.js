// Keys, folding, rating and live updates on the review pages.

const FOLD_PIXELS = 320;
const POLL_MILLISECONDS = 1000;

// Long text folds. It is measured whenever its size changes: its step is opened, or the window resized.
const unfolded = new Set(); // by id where there is one, since a live update replaces the element
const buttons = new WeakMap();
let linkedStep = document.getElementById(location.hash.slice(1))?.closest("section, p");
linkedStep?.querySelector("details")?.setAttribute("open", "");

const folding = new ResizeObserver((entries) => {
  if (!entries.some(({ contentRect }) => contentRect.height)) return; // The theme hides the page at first.
  requestAnimationFrame(() => {
    const lengths = entries.map(({ target }) => [target, target.scrollHeight > FOLD_PIXELS]);
    lengths.forEach(([text, isLong]) => fold(text, isLong));
    linkedStep?.scrollIntoView(); // Folding has moved it.
    linkedStep = null;
  });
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
let saved = Promise.resolve(true);

function saveRating() {
  const body = new FormData(rating);
  const status = rating.querySelector("[role=status]");
  const request = { method: "POST", body, keepalive: true, headers: { Accept: "application/json" } };
  saved = saved.then(async () => {
    const response = await fetch(rating.action, request).catch(() => null);
    const isSaved = response?.status === 204;
    status.textContent = isSaved ? "Saved" : "Not saved. Reload the page and try again.";
    return isSaved;
  });
}

for (const type of ["change", "submit", "reset"]) {
  rating?.addEventListener(type, (event) => {
    if (type !== "change") event.preventDefault();
    if (type === "reset") rating.querySelectorAll("[name=score]").forEach((score) => (score.checked = false));
    saveRating();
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
