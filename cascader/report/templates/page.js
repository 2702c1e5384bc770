// Shows the plan that is picked. The URL alone says which that is, so Back and links work.

const shown = { index: null, plan: null };
const zoom = new Zoom([byId("memory"), byId("timeline")]);

const peakTable = new SortableTable("peak", [
  { heading: "Bytes", key: "bytes", format: count },
  { heading: "Holds", key: "holds" },
  { heading: "Name", key: "name" },
]);

const cascadeTable = new SortableTable("cascades", [
  { heading: "Parts", key: "parts" },
  { heading: "SRAM bytes", key: "sramBytes", format: count },
  { heading: "Cycles", key: "cycles", format: count },
  { heading: "Buffers", key: "mode" },
  { heading: "Why it ends", key: "ending" },
]);

const cpuTable = new SortableTable("cpu", [
  { heading: "Parts", key: "parts" },
  { heading: "Op", key: "op" },
  { heading: "Cycles", key: "cycles", format: count },
  { heading: "Why", key: "reason" },
]);

const partTable = new SortableTable("parts", [
  { heading: "Id", key: "id", act: (part) => part.target !== "inline" && (() => zoom.toPart(part.id)) },
  { heading: "Name", key: "name", tip: "fullName" },
  { heading: "Op", key: "op" },
  { heading: "Output", key: "output" },
  { heading: "Stripe", key: "stripe" },
  { heading: "Block", key: "block" },
  { heading: "Buffer", key: "mode" },
  { heading: "Weights", key: "weights" },
  { heading: "Cycles", key: "cycles", format: count, meter: "ofSlowest" },
  { heading: "ms", key: "time", format: inMilliseconds },
  { heading: "Read", key: "read", format: count },
  { heading: "Wrote", key: "wrote", format: count },
  { heading: "Bound", key: "bound", tip: "reason" },
]);

// A line must not break at the hyphens of a flag.
function writeWithFlags(element, text) {
  text.split(/(--[a-z][a-z0-9-]{0,24})/).forEach((piece, at) => add(element, "span", at % 2 ? { class: "flag" } : {}, piece));
}

function showOverview(plan) {
  const tags = { warnings: "p", faults: "p", remarks: "p", advice: "li", assumptions: "li" };
  for (const [id, tag] of Object.entries(tags)) {
    const list = emptied(id);
    for (const number of plan[id]) writeWithFlags(add(list, tag), word(number));
  }
  const figures = byId("figures").tBodies[0];
  figures.replaceChildren();
  for (const [name, ...cells] of plan.figures) {
    const row = add(figures, "tr");
    add(row, "th", { scope: "row" }, word(name));
    for (const cell of cells) add(row, "td", {}, word(cell));
  }
  byId("verdict").className = plan.tone;
  byId("headline").textContent = word(plan.headline);
  writeWithFlags(emptied("command"), word(plan.command));
  byId("copy").textContent = "Copy";
  byId("advice-heading").hidden = !plan.advice.length;
  byId("peak-place").textContent = word(plan.peakPlace);
  byId("peak-section").hidden = !plan.shares.length;
  peakTable.show(plan.shares);
}

// A number that is an id finds that Part alone: most names have numbers in them.
function showParts() {
  const wanted = byId("filter").value.trim().toLowerCase(), { parts } = shown.plan;
  const text = (part) => [part.fullName, part.name, part.op, part.mode, part.weights, part.bound, part.reason].join("\n");
  const numbered = parts.filter((part) => `${part.id}` === wanted);
  partTable.show(numbered.length ? numbered : parts.filter((part) => text(part).toLowerCase().includes(wanted)));
}

function indexInUrl() {
  const index = Number(location.hash.match(/^#plan=(\d+)$/)?.[1]);
  return DATA.plans[index] ? index : DATA.asked;
}

async function showPlan() {
  const index = indexInUrl(), plan = await unpackPlan(DATA.plans[index]);
  if (index !== indexInUrl()) return; // another was picked meanwhile
  Object.assign(shown, { index, plan });
  markDots("picked", (at) => at === index);
  byId("plan").selectedIndex = index;
  byId("smaller").ariaDisabled = index === 0;
  byId("faster").ariaDisabled = index === DATA.plans.length - 1;
  byId("cascades").hidden = !plan.cascades.length;
  byId("cpu-section").hidden = !plan.onCpu.length;
  showOverview(plan);
  cpuTable.show(plan.onCpu);
  zoom.open(plan);
  drawGraph(plan);
  cascadeTable.show(plan.cascades);
  showParts();
  document.body.dataset.plan = index;
}

function pick(index) {
  if (DATA.plans[index] && index !== indexInUrl()) location.hash = `plan=${index}`;
}

// The frontier is there in several widths, of which one is displayed.
function markDots(mark, applies) {
  for (const svg of document.querySelectorAll(".frontier")) {
    svg.querySelectorAll(".dot").forEach((dot, at) => dot.classList.toggle(mark, applies(at)));
  }
}

// Points can lie closer than a pointer is wide, so a click anywhere means the nearest.
function nearestDot({ target, clientX, clientY }) {
  const distances = [...(target.closest(".frontier")?.querySelectorAll(".dot") ?? [])].map((dot) => {
    const { x, y, width, height } = dot.getBoundingClientRect();
    return Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
  });
  return distances.indexOf(Math.min(...distances));
}

async function copyCommand() {
  getSelection().selectAllChildren(byId("command"));
  const copied = await navigator.clipboard?.writeText(byId("command").textContent).then(() => true, () => false);
  byId("copy").textContent = copied ? "Copied" : "Selected";
}

DATA.plans.forEach(({ label, tone }, index) => {
  const note = tone === "missed" ? " (misses)" : index === DATA.fastest ? " (best fit)" : "";
  add(byId("plan"), "option", {}, label + note);
});
markDots("fastest", (at) => at === DATA.fastest);
byId("between").hidden = DATA.plans.length < 2;
byId("best").hidden = DATA.fastest === null;
markDots("missed", (at) => DATA.plans[at].tone === "missed");
const frontier = byId("frontier");
frontier.onclick = (event) => pick(nearestDot(event));
frontier.onpointermove = (event) => {
  const near = event.pointerType === "mouse" ? nearestDot(event) : -1;
  markDots("near", (at) => at === near);
};
frontier.onpointerleave = () => markDots("near", () => false);
byId("plan").onchange = ({ target }) => pick(target.selectedIndex);
byId("smaller").onclick = () => pick(indexInUrl() - 1);
byId("faster").onclick = () => pick(indexInUrl() + 1);
byId("copy").onclick = copyCommand;
byId("filter").oninput = showParts;
// Elsewhere the arrow keys belong to whatever has the focus.
for (const element of [frontier, byId("smaller"), byId("faster")]) {
  onPlainKey(element, (key) => ({ ArrowLeft: byId("smaller"), ArrowRight: byId("faster") })[key]?.onclick);
}
let width = innerWidth; // a phone's height changes whenever its address bar slides
onresize = () => {
  if (!shown.plan || width === innerWidth) return;
  width = innerWidth;
  zoom.show(zoom.range);
  drawGraph(shown.plan);
};
onhashchange = onpageshow = showPlan;
