// Keeps a page up to date, follows a log, and asks before what cannot be undone.
"use strict";

const main = document.getElementById("main");
const offline = document.getElementById("offline");
const LONGEST_LOG = 1 << 20;

// A browser has six connections for each agent, so a hidden tab gives its own up.
function whileVisible(url, listeners) {
  let source, retry;
  const reconsider = () => {
    source?.close();
    clearTimeout(retry);
    if (document.hidden) return;
    source = new EventSource(url);
    source.onerror = () => {
      offline.hidden = false;
      // The browser gives up for good at a refusal, such as a proxy's while the agent restarts.
      if (source.readyState === EventSource.CLOSED) retry = setTimeout(reconsider, 3000);
    };
    source.addEventListener("open", () => (offline.hidden = true));
    for (const [name, listener] of Object.entries(listeners)) {
      source.addEventListener(name, (event) => listener(event.data && JSON.parse(event.data), source));
    }
  };
  document.addEventListener("visibilitychange", reconsider);
  reconsider();
}

const isAlike = (a, b) =>
  a.nodeName === b.nodeName && ["id", "href", "action", "name"].every(
    (name) => a.getAttribute?.(name) === b.getAttribute?.(name));

// Changes only what differs, so that the focus, a selection and what is typed or unfolded stay.
function morph(old, wanted) {
  const [olds, wanteds] = [[...old.childNodes], [...wanted.childNodes]];
  olds.slice(wanteds.length).forEach((node) => node.remove());
  wanteds.forEach((node, position) => {
    const present = olds[position];
    if (!present) return old.append(node);
    if (!isAlike(present, node)) return present.replaceWith(node);
    if (!node.attributes) {
      if (present.data !== node.data) present.data = node.data;
      return;
    }
    for (const name of present.getAttributeNames()) {
      if (name !== "open" && !node.hasAttribute(name)) present.removeAttribute(name);
    }
    for (const { name, value } of node.attributes) {
      if (present.getAttribute(name) !== value) present.setAttribute(name, value);
    }
    morph(present, node);
  });
}

if ("live" in main.dataset) {
  const url = new URL(location.href);
  url.searchParams.set("stream", "page");
  whileVisible(url, {
    page(html) {
      const template = document.createElement("template");
      template.innerHTML = html;
      const focused = document.activeElement;
      morph(main, template.content);
      // A link whose row has moved is a new element, and a keyboard's user would lose their place.
      if (!focused.isConnected && focused.matches("a")) {
        [...main.querySelectorAll("a")].find((it) => isAlike(it, focused))?.focus({ preventScroll: true });
      }
      document.title = `${main.querySelector("h1").textContent} · waggon`;
    },
    reload: () => location.reload(),
  });
}

const log = document.getElementById("log");
if (log) {
  let decoder;
  const append = (text) => {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    log.append(text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, ""));
    log.normalize();
    const excess = (log.firstChild?.length ?? 0) - LONGEST_LOG;
    if (excess > 0) log.firstChild.deleteData(0, excess);
    if (follows) log.scrollTop = log.scrollHeight;
  };
  whileVisible(log.dataset.source, {
    open() {
      log.textContent = "";
      decoder = new TextDecoder();
    },
    bytes(base64) {
      const bytes = Uint8Array.from(atob(base64), (it) => it.charCodeAt(0));
      append(decoder.decode(bytes, { stream: true }));
    },
    end(why, source) {
      source.close();
      append(`\n— ${why}\n`);
    },
  });
}

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, textarea")) {
    event.preventDefault();
    document.getElementById("search").focus();
  }
});

// A note in the editor leads to its line.
document.addEventListener("click", (event) => {
  const line = event.target.dataset?.line;
  if (!line) return;
  event.preventDefault();
  const box = document.querySelector(event.target.hash);
  const lines = box.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, it) => sum + it.length + 1, 0);
  box.focus({ preventScroll: true });
  box.setSelectionRange(start, start + (lines[line - 1] ?? "").length);
  box.previousElementSibling.children[line - 1]?.scrollIntoView({ block: "center" });
});

// The editor grows with its text, and a plan is not run for a text that has changed since.
document.addEventListener("input", ({ target }) => {
  if (!target.matches(".lines textarea")) return;
  const numbers = target.previousElementSibling;
  target.rows = Math.max(target.rows, target.value.split("\n").length + 1);
  while (numbers.children.length < target.rows) numbers.append(document.createElement("li"));
  target.form.querySelector("article")?.remove();
});
