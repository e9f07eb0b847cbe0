"use strict";
// The page reads without this script, which adds filters, copying and the theme switch.
const root = document.documentElement;
root.classList.add("scripted");

const theme = document.getElementById("theme");
theme.hidden = false;
theme.addEventListener("click", () => {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || preferred) === "dark" ? "light" : "dark";
});

const filters = document.getElementById("filters");
const cells = [...document.querySelectorAll(".cell")].map((element) => ({
  element,
  text: `${element.firstElementChild.textContent} ${element.dataset.words} ${
    element.querySelector(".names")?.textContent ?? ""
  }`.toLowerCase(),
}));

function applyFilters() {
  const given = new FormData(filters);
  const statuses = given.getAll("status");
  const words = given.get("text").toLowerCase().split(/\s+/);
  const owner = given.get("owner");
  let shown = 0;
  for (const { element, text } of cells) {
    const data = element.dataset;
    const matches =
      (!statuses.length || statuses.includes(data.status)) &&
      (!owner || data.owners.split("\n").includes(owner)) &&
      ["fresh", "warned"].every((flag) => !given.has(flag) || flag in data) &&
      words.every((word) => text.includes(word));
    element.hidden = !matches;
    shown += matches;
  }
  const count = shown === cells.length ? shown : `${shown} of ${cells.length}`;
  document.getElementById("shown").textContent = count;
  document.getElementById("nothing").hidden = shown > 0;
}

function clearFilters() {
  filters.reset();
  applyFilters();
}

if (filters) {
  filters.hidden = false;
  filters.addEventListener("input", applyFilters);
  filters.addEventListener("submit", (event) => event.preventDefault());
  filters.querySelector("button").addEventListener("click", clearFilters);
  // A browser that comes back to the page restores the form.
  addEventListener("pageshow", applyFilters);
}

function reveal(hash) {
  const cell = document.getElementById(hash.slice(1));
  if (!cell?.matches("details")) return;
  if (cell.hidden) clearFilters();
  cell.open = true;
  cell.scrollIntoView();
  cell.firstElementChild.focus({ preventScroll: true });
}

async function copy(button) {
  const command = button.previousElementSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    // Pages served over plain HTTP have no clipboard.
    getSelection().selectAllChildren(command);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest(".command button");
  if (button) copy(button);
  // Following a link to where the page already is changes no hash.
  const hash = event.target.closest("a[href^='#cell-'], a[href^='#error-']")?.getAttribute("href");
  if (hash === location.hash) {
    event.preventDefault();
    reveal(hash);
  }
});

// A log is read from its end. The event does not bubble.
document.addEventListener(
  "toggle",
  ({ target }) => {
    const logs = target.querySelectorAll("pre:not(.names, .frames)");
    logs.forEach((log) => log.checkVisibility() && log.scrollTo(0, log.scrollHeight));
  },
  true,
);

addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);
