// Keeps #followed up to date for as long as the server marks it with data-live.

async function follow() {
  let seen = "";
  while (document.querySelector("#followed[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden) continue;
    const html = await fetch(location.href).then((reply) => reply.text()).catch(() => "");
    const fresh = new DOMParser().parseFromString(html, "text/html").getElementById("followed");
    if (!fresh) continue;
    // Replacing what has not changed would fold what the reader has opened.
    if (fresh.textContent === seen && fresh.hasAttribute("data-live")) continue;
    seen = fresh.textContent;
    document.getElementById("followed").replaceWith(fresh);
  }
}

follow();
