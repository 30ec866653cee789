(() => {
  const byId = (id) => document.getElementById(id);
  const form = byId("playground");
  let history = [];
  let underWay = null;

  async function* linesOf(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      yield* lines.map((line) => JSON.parse(line));
    }
  }

  // Only `html` is markup, and the server has made that inert. All else is added as text.
  function show(turn, line) {
    const part = (name) => turn.querySelector(`.playground-${name}`);
    if (line.run && part("run")) Object.assign(part("run"), { href: line.run, hidden: false });
    if (line.thinking) {
      part("thinking").hidden = false;
      part("thinking").lastElementChild.append(line.thinking);
    }
    if (line.answer) part("answer").firstElementChild.append(line.answer);
    if (line.html) part("answer").innerHTML = line.html;
  }

  async function reply(turn, messages) {
    const body = new URLSearchParams(new FormData(form));
    body.set("messages", JSON.stringify(messages));
    const headers = { "X-Requested-With": "fetch" };
    const response = await fetch(form.action, { method: "POST", body, headers, signal: underWay.signal });
    const kind = response.headers.get("Content-Type") ?? "";
    if (!kind.includes("json")) throw new Error("Sotto refused this. Reload the page and try again.");
    if (!response.ok) throw new Error((await response.json()).error);
    for await (const line of linesOf(response)) {
      const wasAtEnd = byId("send").getBoundingClientRect().top < innerHeight;
      if (line.error) throw new Error(line.error);
      show(turn, line);
      if (wasAtEnd) byId("send").scrollIntoView({ block: "nearest" });
      if (line.follow) return follow(turn, line);
      if (line.html) return line.reply;
    }
    throw new Error("The connection ended before the reply did.");
  }

  // A run that paused for approval goes on in a worker, so its outcome is asked for.
  async function follow(turn, line) {
    const { signal } = underWay;
    while (line.follow) {
      await new Promise((resolve) => setTimeout(resolve, 1000));
      const response = await fetch(line.follow, { signal, redirect: "manual" }).catch(() => null);
      signal.throwIfAborted();
      if (response?.status === 404) throw new Error("This run has been deleted.");
      if (!response?.ok) continue;
      const latest = await response.json();
      if (latest.error) throw new Error(latest.error);
      if (latest.html !== line.html) show(turn, latest);
      line = latest;
    }
    return line.reply;
  }

  function setBusy(isBusy) {
    underWay = isBusy ? new AbortController() : null;
    byId("send").disabled = byId("clear").disabled = isBusy;
    byId("stop").disabled = !isBusy;
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const text = byId("message").value;
    if (underWay || !text.trim()) return;
    const turn = byId("turn").content.firstElementChild.cloneNode(true);
    turn.querySelector(".playground-asked").textContent = text;
    byId("turns").append(turn);
    byId("message").value = "";
    setBusy(true);
    try {
      const messages = [...history, { role: "user", content: text }];
      history = [...messages, { role: "assistant", content: await reply(turn, messages) }];
    } catch (error) {
      const textContent = error.name === "AbortError" ? "Stopped." : error.message;
      Object.assign(turn.querySelector(".error-text"), { textContent, hidden: false });
      byId("message").value ||= text; // The turn does not count, so it can be sent again.
    }
    setBusy(false);
  });

  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("stop").addEventListener("click", () => underWay?.abort());
  byId("clear").addEventListener("click", () => {
    history = [];
    byId("turns").replaceChildren();
    byId("message").focus();
  });
})();
