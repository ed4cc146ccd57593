const queryAll = (selector) => [...document.querySelectorAll(selector)];

function sortByColumn(header) {
  const body = header.closest("table").tBodies[0];
  const order = { ascending: "descending", descending: "ascending" }[header.getAttribute("aria-sort")] ?? header.dataset.first;
  const sign = order === "ascending" ? 1 : -1;
  for (const otherHeader of header.parentNode.cells) otherHeader.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", order);
  const rows = [...body.rows].sort((firstRow, secondRow) => {
    const [first, second] = [firstRow, secondRow].map((row) => row.cells[header.cellIndex]);
    const [firstKey, secondKey] = [first.dataset.order, second.dataset.order];
    if (firstKey && secondKey) return sign * (firstKey - secondKey);
    if (firstKey || secondKey) return firstKey ? -1 : 1; // A cell with no number stays last in both directions.
    return sign * first.textContent.localeCompare(second.textContent, "en", { numeric: true });
  });
  body.append(...rows);
}

const names = queryAll(".chips bdi").map((chip) => chip.textContent);
const colours = document.body.dataset.colours.split(" ");
// A selected agent keeps its slot, and thus its style, while the selection changes. An empty slot holds -1.
let slots = [];
const menus = queryAll(".controls select");

function getLineStyle(agent, slot) {
  if (slot < 0) {
    const dashes = ["none", "6 3", "2 2.5"][Math.floor(agent / colours.length) % 3];
    return slots.some((selectedAgent) => selectedAgent >= 0) ? "" : `--colour:${colours[agent % colours.length]};--dashes:${dashes}`;
  }
  // Each slot has a colour and dashes of its own, so that overlapping lines stay visible.
  const colour = colours[slot] ?? `hsl(${slot * 137.5} 70% 35%)`;
  return `--colour:${colour};--dashes:${slot ? `${2 + 10 / slot} 5` : "none"};--width:${slot ? 2.4 : 3.2}`;
}

// An agent with fewer seeds has no line in the main charts of `article`. While it is selected, its own charts are open.
function revealSelection(article) {
  const lines = slots.map((agent) => article.querySelector(`.regret g[data-agent="${agent}"]`));
  for (const details of article.querySelectorAll("details:has(.regret)")) {
    const isRevealed = lines.some((line) => details.contains(line));
    if (isRevealed !== details.classList.contains("revealed")) details.open = details.classList.toggle("revealed");
  }
}

function renderSelection() {
  for (const element of queryAll("[data-agent]")) {
    const slot = slots.indexOf(+element.dataset.agent);
    element.style.cssText = getLineStyle(+element.dataset.agent, slot);
    element.classList.toggle("picked", slot >= 0);
    if (element.matches("button")) element.setAttribute("aria-pressed", slot >= 0);
  }
  for (const agent of slots) for (const line of queryAll(`.regret g[data-agent="${agent}"]`)) line.parentNode.append(line);
  queryAll("article").forEach(revealSelection);
  const hasSelection = document.body.classList.toggle("picking", slots.some((agent) => agent >= 0));
  for (const button of queryAll("#clear")) button.disabled = !hasSelection;
}

function setSelection(selection) {
  slots = selection.some((agent) => agent >= 0) ? selection : [];
  const url = new URL(location);
  url.search = new URLSearchParams(slots.map((agent) => ["pick", names[agent] ?? ""]));
  const anchor = queryAll("article").find((article) => article.getBoundingClientRect().bottom > innerHeight / 2);
  const previousTop = anchor?.getBoundingClientRect().top;
  renderSelection();
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - previousTop); // Charts above it may have opened.
  history.replaceState(null, "", url);
}

function toggleAgent(agent) {
  if (slots.includes(agent)) return slots.with(slots.indexOf(agent), -1);
  return slots.includes(-1) ? slots.with(slots.indexOf(-1), agent) : [...slots, agent];
}

document.addEventListener("click", ({ target }) => {
  const [header, element] = [target.closest("thead th"), target.closest("[data-agent]")];
  if (header) sortByColumn(header);
  if (element) setSelection(toggleAgent(+element.dataset.agent));
  if (target.id === "clear") setSelection([]);
});

// The address is the state: this runs on load, and after Back, Forward or a link within the page.
function readAddress() {
  slots = new URLSearchParams(location.search).getAll("pick").map((name) => names.indexOf(name));
  renderSelection();
  for (const menu of menus) {
    menu.value = location.hash.slice(1);
    if (!menu.value) menu.selectedIndex = 0;
  }
}

for (const menu of menus) {
  // Unlike assigning location.hash, this leaves the focus on the menu, so the next arrow key reaches it.
  menu.addEventListener("change", () => {
    if (!menu.value) return;
    history.pushState(null, "", `#${menu.value}`);
    document.getElementById(menu.value).scrollIntoView();
  });
  menu.addEventListener("pointerdown", () => (menu.selectedIndex = 0)); // The same option can be chosen again.
}

function renderOverflowNote(region) {
  const headers = [...region.querySelectorAll("thead th")];
  const [left, right] = [headers.shift(), region].map((element) => element.getBoundingClientRect().right);
  const boxes = headers.map((header) => header.getBoundingClientRect());
  const [before, after] = [boxes.filter((box) => box.left < left - 2), boxes.filter((box) => box.right > right + 2)];
  const note = region.previousElementSibling;
  note.hidden = !before.length && !after.length;
  note.textContent = `${before.length ? "← " : ""}Columns ${before.length + 1}–${boxes.length - after.length} of ${boxes.length}: scroll for more${after.length ? " →" : ""}`;
}

for (const region of queryAll(".scroll")) {
  region.addEventListener("scroll", () => renderOverflowNote(region));
  new ResizeObserver(() => requestAnimationFrame(() => renderOverflowNote(region))).observe(region);
}
for (const controls of queryAll(".controls")) {
  new ResizeObserver(() => controls.parentNode.style.setProperty("--covered", `${controls.offsetHeight + 4}px`)).observe(controls);
}
queryAll("thead th:nth-child(2)").forEach(sortByColumn);
addEventListener("popstate", readAddress);
readAddress();
