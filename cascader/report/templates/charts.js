// The memory map, the timeline and the graph. The first two share one axis of time.

const MARGIN = { left: 64, right: 8 };
const BUFFER_COLOURS = {
  whole: "blue", rolling: "teal", recompute: "violet", weights: "amber", resident: "olive", "input or output": "grey",
};
const TRANSFER_COLOUR = "pink";
const LEAST_BAR_PIXELS = 2;

const milliseconds = (cycles) => (cycles / DATA.clockHz) * 1e3;
const inMilliseconds = (time) => time.toFixed(3);
const boundColour = (bound) => DATA.boundColours[bound];
const partKeys = (ids) => [...new Set(ids)].filter((id) => id >= 0).map((id) => `part${id}`);
const partCaptions = (plan, id) => (id < 0 ? [] : [`${id}: ${plan.graph[id].op}`, `${id}`]);

// What any tooltip says of a whole Part is what its row in the table says.
const partLines = (part) => [
  `${part.op}, output ${part.output}${part.stripe && `, stripe ${part.stripe}`}`,
  `${count(part.cycles)} cycles, ${inMilliseconds(part.time)} ms in all`,
];

// A chart that shows `range`, a pair of times in cycles, from left to right.
class TimeAxis {
  constructor(id, height, range) {
    Object.assign(this, { svg: emptied(id), height, range, captions: [] });
    this.svg.setAttribute("height", height + 20);
    this.right = this.svg.clientWidth - MARGIN.right;
    for (const value of roundValues(...range.map(milliseconds), (this.right - MARGIN.left) / 80)) {
      const x = this.x(value / milliseconds(1));
      add(this.svg, "path", { class: "axis", d: `M${x} 0V${height + 4}` });
      const anchor = x > this.right - 32 ? "end" : "middle";
      add(this.svg, "text", { x, y: height + 16, "text-anchor": anchor }, `${value} ms`);
    }
  }

  x(time) {
    const [first, last] = this.range;
    const fraction = Math.min(1, Math.max(0, (time - first) / (last - first)));
    return MARGIN.left + fraction * (this.right - MARGIN.left);
  }

  visible(items) {
    return items.filter(({ start, end }) => end >= this.range[0] && start <= this.range[1]);
  }

  box({ start, end }, y, height, attributes) {
    const x = this.x(start), width = Math.max(0.6, this.x(end) - x);
    return add(this.svg, "rect", { x, y, width, height, ...attributes });
  }

  // Writes the first of `texts` that fits into a box, unless another caption is in the way.
  caption(box, texts, style = "inside") {
    const [x, top, width, height] = ["x", "y", "width", "height"].map((key) => +box.getAttribute(key));
    const pixels = (text) => 8 + 6.3 * text.length;
    const text = texts.find((each) => pixels(each) <= width), y = top + Math.min(height / 2 + 4, 14);
    if (!text || height < 13) return;
    const right = x + pixels(text);
    if (this.captions.some((c) => Math.abs(c.y - y) < 12 && c.x < right && x < c.right)) return;
    this.captions.push({ x, y, right });
    add(this.svg, "text", { class: style, x: x + 4, y }, text);
  }

  label(y, text) {
    add(this.svg, "text", { x: MARGIN.left - 8, y: y + 4, "text-anchor": "end" }, text);
  }

  during({ start, end }) {
    const digits = 3 + Math.max(0, Math.ceil(Math.log10((end || 1) / (end - start || 1))));
    const time = (cycles) => +milliseconds(cycles).toPrecision(digits);
    return `${time(start)} to ${time(end)} ms`;
  }

  // A bar for each visible step, or one for as many in a row as it takes to be seen.
  bars(steps) {
    const bars = [];
    for (const step of this.visible(steps)) {
      const last = bars.at(-1);
      const joins = last && this.x(step.end) - this.x(last.start) < LEAST_BAR_PIXELS;
      if (joins) last.steps.push(step), (last.end = step.end);
      else bars.push({ start: step.start, end: step.end, steps: [step] });
    }
    return bars;
  }
}

// An entry is a name and the class of its swatch, which is a colour or a kind of outline.
function drawLegend(id, entries) {
  const legend = emptied(id);
  for (const [name, look] of entries) {
    const entry = add(legend, "span");
    add(entry, "i", { class: look, style: `--swatch: var(--${look}, transparent)` });
    entry.append(name);
  }
}

function drawMemory(plan, range) {
  const axis = new TimeAxis("memory", 320, range);
  const y = (bytes) => axis.height - ((axis.height - 20) * bytes) / (plan.sramBytes || 1);
  for (const kibibytes of roundValues(0, plan.sramBytes / 1024, 7)) {
    add(axis.svg, "path", { class: "axis", d: `M${MARGIN.left - 4} ${y(kibibytes * 1024)}H${axis.right}` });
    axis.label(y(kibibytes * 1024), `${count(kibibytes)} KiB`);
  }
  // Those of the peak come last, so that nothing covers their outlines.
  const ordered = axis.visible(plan.buffers).sort((a, b) => (a.share >= 0) - (b.share >= 0));
  const boxes = ordered.map((buffer) => {
    const { offset, bytes, kind, name, part, share } = buffer;
    const style = { class: share < 0 ? "buffer" : "buffer peak", fill: `var(--${BUFFER_COLOURS[kind]})` };
    const box = axis.box(buffer, y(offset + bytes), Math.max(1, y(offset) - y(offset + bytes)), style);
    const place = `${count(bytes)} bytes at 0x${offset.toString(16)}`;
    const keys = [...partKeys([part]), ...(share < 0 ? [] : [`share${share}`])];
    explain(box, keys, name, `holds ${`${buffer.shape} ${kind}`.trim()}`, place, `in use ${axis.during(buffer)}`);
    return [box, buffer];
  });
  for (const [box, { name, part, kind, bytes }] of boxes.reverse()) {
    const isResult = ["whole", "rolling", "recompute"].includes(kind);
    axis.caption(box, [`${name}, ${size(bytes)}`, name, ...(isResult ? partCaptions(plan, part) : [])]);
  }
  add(axis.svg, "path", { class: "ceiling", d: `M${MARGIN.left} ${y(plan.sramBytes)}H${axis.right}` });
  if (plan.shares.length && axis.visible([{ start: plan.peakTime, end: plan.peakTime }]).length) {
    const x = axis.x(plan.peakTime), onRight = x > axis.right / 2;
    add(axis.svg, "path", { class: "marker", d: `M${x} ${axis.height}V18l-4 -9h8l-4 9` });
    add(axis.svg, "text", { x: x + (onRight ? -8 : 8), y: 15, "text-anchor": onRight ? "end" : "start" }, "fullest here");
  }
  const used = ([kind]) => plan.buffers.some((buffer) => buffer.kind === kind);
  const marks = plan.shares.length ? [["in the peak", "outlined"], [`the plan's ${size(plan.sramBytes)}`, "dashed"]] : [];
  drawLegend("memory-legend", [...Object.entries(BUFFER_COLOURS).filter(used), ...marks]);
}

function drawTimeline(plan, range) {
  const PITCH = 34, BAR = 28;
  const lanes = Object.entries(plan.lanes), first = plan.cascades.length ? 1 : 0;
  const axis = new TimeAxis("timeline", (first + lanes.length) * PITCH, range);
  if (first) axis.label(PITCH / 2, "Cascades");
  for (const cascade of axis.visible(plan.cascades)) {
    const box = axis.box(cascade, 6, BAR - 6, { class: "cascade", rx: 4 });
    axis.caption(box, [`Parts ${cascade.parts}`, cascade.parts], "");
    explain(box, [], `Parts ${cascade.parts}`, size(cascade.sramBytes), axis.during(cascade));
  }
  lanes.forEach(([lane, all], row) => {
    const top = (first + row) * PITCH + 3;
    axis.label(top + BAR / 2, lane);
    for (const bar of axis.bars(all)) {
      const { steps } = bar, longest = steps.reduce((a, b) => (b.length > a.length ? b : a));
      const busy = steps.reduce((sum, step) => sum + step.length, 0) / (bar.end - bar.start) || 1;
      const height = Math.max(2, BAR * busy), name = plan.graph[longest.part]?.name ?? lane;
      const fill = `var(--${lane === "DMA" ? TRANSFER_COLOUR : boundColour(longest.bound)})`;
      const isWide = axis.x(bar.end) - axis.x(bar.start) > 4;
      const box = axis.box(bar, top + BAR - height, height, { fill, class: isWide ? "step buffer" : "step" });
      axis.caption(box, [name, ...partCaptions(plan, longest.part)]);
      const crowd = steps.length > 1 && `the longest of ${count(steps.length)} steps; busy ${percent(busy, 1)}`;
      const keys = partKeys([longest, ...steps].map((step) => step.part));
      const part = plan.partOf.get(longest.part), bound = lane === "NPU" ? `; bound: ${longest.bound}` : "";
      const own = `this ${crowd ? "bar" : lane === "DMA" ? "transfer" : "step"}: ${axis.during(bar)}${bound}`;
      explain(box, keys, name, ...(part ? partLines(part) : []), own, crowd);
    }
  });
  const bounds = boundEntries([...(plan.lanes.NPU ?? []), ...(plan.lanes.CPU ?? [])]);
  drawLegend("timeline-legend", [...bounds, ...(plan.lanes.DMA ? [["transfer", TRANSFER_COLOUR]] : []), ...cascadeEntries(plan)]);
}

function boundEntries(items) {
  const bounds = new Set(items.map((item) => item.bound).filter(Boolean));
  return [...bounds].sort().map((bound) => [bound, boundColour(bound)]);
}

const cascadeEntries = (plan) => (plan.cascades.length ? [["Parts that run interleaved", "wash"]] : []);

// Parts lie along a line. Edges that skip some arch above it; bars below it show their cycles.
function drawGraph(plan) {
  const LINE = 62, BARS = 40, svg = emptied("graph"), room = svg.parentNode.clientWidth;
  const pitch = Math.min(56, Math.max(15, (room - 80) / plan.parts.length));
  const x = (place) => 4 + (place + 0.5) * pitch;
  const places = new Map(plan.parts.map((part, place) => [part.id, place]));
  svg.setAttribute("width", Math.max(room, x(plan.parts.length) + 45));
  svg.setAttribute("height", LINE + BARS + 130);
  for (const { first, last, parts, sramBytes, ending } of plan.cascades) {
    const width = (last - first + 1) * pitch - 2, left = x(first) - pitch / 2 + 1;
    const band = add(svg, "rect", { class: "cascade", x: left, y: 1, width, height: LINE + BARS + 14, rx: 6 });
    explain(band, [], `Parts ${parts}`, size(sramBytes), `Ends: ${ending}`);
    if (width > 64) add(svg, "text", { x: left + 5, y: 15 }, size(sramBytes));
  }
  plan.parts.forEach((part, place) => {
    for (const from of part.after.map((id) => places.get(id))) {
      const rise = place - from > 1 ? Math.min(54, 12 + 4 * (place - from)) : 0;
      const curve = `C${x(from)} ${LINE - rise} ${x(place)} ${LINE - rise} ${x(place)} ${LINE}`;
      add(svg, "path", { class: "edge", d: `M${x(from)} ${LINE}${curve}` });
    }
  });
  plan.parts.forEach((part, place) => {
    const dot = add(svg, "circle", { class: part.target, cx: x(place), cy: LINE, r: Math.min(7, pitch / 3) });
    const bar = add(svg, "rect", {
      fill: `var(--${boundColour(part.bound) ?? "grey"})`,
      x: x(place) - pitch / 4, y: LINE + 11, width: pitch / 2, height: BARS * part.ofSlowest,
    });
    for (const element of [dot, bar]) {
      explain(element, part.keys, `${part.id}: ${part.name}`, ...partLines(part), part.reason || part.bound);
    }
    if (part.op === plan.parts[place - 1]?.op && part.name.includes("#")) return; // one layer
    const turned = `translate(${x(place) - 3} ${LINE + BARS + 22}) rotate(65)`;
    add(svg, "text", { transform: turned }, part.op.length > 16 ? `${part.op.slice(0, 14)}…` : part.op);
  });
  const targets = [["on the NPU", "npu"], ["on the CPU", "cpu"], ["a view, which costs nothing", "inline"]];
  const used = targets.filter(([, target]) => plan.parts.some((part) => part.target === target));
  drawLegend("graph-legend", [...used, ...boundEntries(plan.parts), ...cascadeEntries(plan)]);
}
