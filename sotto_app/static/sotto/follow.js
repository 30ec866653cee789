// Keeps #followed up to date for as long as the server marks it with data-live.

const notice = Object.assign(document.createElement("p"), { role: "alert" });
notice.className = "sotto-card sotto-warn";

function showNotice(text) {
  if (notice.isConnected && notice.textContent === text) return;
  notice.textContent = text;
  document.getElementById("followed").prepend(notice);
}

async function follow() {
  let seen = "";
  while (document.querySelector("#followed[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden) continue;
    const reply = await fetch(location.href).catch(() => null);
    if (reply?.redirected) showNotice("You are signed out. Reload to bring this page up to date.");
    if (reply?.status === 404) return showNotice("What this page shows has been deleted.");
    const html = (await reply?.text().catch(() => "")) ?? "";
    const fresh = new DOMParser().parseFromString(html, "text/html").getElementById("followed");
    if (!fresh) continue;
    notice.remove();
    // Replacing what has not changed would fold what the reader has opened.
    if (fresh.textContent === seen && fresh.hasAttribute("data-live")) continue;
    seen = fresh.textContent;
    document.getElementById("followed").replaceWith(fresh);
  }
}

follow();
