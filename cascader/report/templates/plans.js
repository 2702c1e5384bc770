// Unpacks the tables that html.py wrote. Times are in cycles.

const DATA = JSON.parse(byId("data").textContent);
const word = (number) => DATA.words[number];

// A row is its numbers and then its texts.
function named(rows, numbers, texts) {
  const cell = (row, key, at) => [key, at < numbers.length ? row[at] : word(row[at])];
  return rows.map((row) => Object.fromEntries([...numbers, ...texts].map((key, at) => cell(row, key, at))));
}

async function inflated(packed, numbers, texts) {
  const bytes = Uint8Array.from(atob(packed), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const cells = new Float64Array(await new Response(stream).arrayBuffer());
  const keys = [...numbers, ...texts], length = cells.length / keys.length;
  return named(Array.from({ length }, (_, row) => keys.map((_, at) => cells[at * length + row])), numbers, texts);
}

async function unpackLane(packed) {
  let free = 0;
  const steps = await inflated(packed, ["gap", "length", "part"], ["bound"]);
  return steps.map((step) => ({ ...step, start: free + step.gap, end: (free += step.gap + step.length) }));
}

async function unpackPlan(packed) {
  const graph = DATA.graphs[packed.graph];
  const parts = named(packed.parts, ["id", "cycles", "macs", "read", "wrote"], ["stripe", "block", "mode", "weights", "bound"]);
  const slowest = parts.reduce((most, part) => Math.max(most, part.cycles), 1);
  const lanes = Object.entries(packed.lanes).map(async ([lane, steps]) => [lane, await unpackLane(steps)]);
  const plan = {
    ...packed,
    graph,
    parts: parts.map((part) => {
      const own = graph[part.id], time = milliseconds(part.cycles);
      return { ...own, ...part, time, ofSlowest: part.cycles / slowest, keys: [`part${part.id}`] };
    }),
    onCpu: named(packed.onCpu, ["first", "cycles"], ["parts", "op", "reason"]).map((row) => ({ ...row, keys: [`part${row.first}`] })),
    shares: named(packed.shares, ["bytes"], ["holds", "name"]).map((share, row) => ({ ...share, keys: [`share${row}`] })),
    cascades: named(packed.cascades, ["first", "last", "start", "end", "sramBytes", "cycles"], ["parts", "mode", "ending"]),
    buffers: await inflated(packed.buffers, ["start", "end", "offset", "bytes", "part", "share"], ["name", "kind", "shape"]),
    lanes: Object.fromEntries(await Promise.all(lanes)),
  };
  return { ...plan, partOf: new Map(plan.parts.map((part) => [part.id, part])) };
}
