// Elements, numbers, tooltips and tables. Text only ever enters the page as a text node.

const byId = (id) => document.getElementById(id);

function add(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

function emptied(id) {
  byId(id).replaceChildren();
  return byId(id);
}

const count = (value) => value.toLocaleString("en-US");
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;

function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < 2 ** 20 ? `${+(bytes / 1024).toFixed(1)} KiB` : `${+(bytes / 2 ** 20).toFixed(2)} MiB`;
}

function roundValues(low, high, most) {
  const least = (high - low) / most || 1;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((digit) => digit * power >= least);
  const values = [];
  for (let n = Math.ceil(low / step); n * step <= high; n++) values.push(+(n * step).toPrecision(9));
  return values;
}

// `actionFor` gives a function for the keys that it takes.
function onPlainKey(element, actionFor) {
  element.onkeydown = (event) => {
    const action = !(event.altKey || event.ctrlKey || event.metaKey) && actionFor(event.key);
    if (!action) return;
    event.preventDefault();
    action();
  };
}

// Pointing at an element shows its lines, and lights up all that shares its first key, such as "part3".
function explain(element, keys, ...lines) {
  element.dataset.keys = keys.join(" ");
  element.tip = lines.filter(Boolean).join("\n");
}

function lightUp([key] = []) {
  for (const element of document.querySelectorAll(".lit")) element.classList.remove("lit");
  for (const element of key ? document.querySelectorAll(`[data-keys~="${key}"]`) : []) element.classList.add("lit");
}

// Whatever was under the pointer has been drawn anew, or has moved.
function forgetPointer() {
  byId("tip").hidden = true;
  lightUp();
}

function point({ target, clientX, clientY, pointerType }) {
  const tip = byId("tip"), room = document.documentElement.clientWidth;
  lightUp(target.closest("[data-keys]")?.dataset.keys.split(" "));
  tip.textContent = target.tip ?? "";
  tip.hidden = !target.tip;
  // A finger would cover what lies below it.
  const top = pointerType === "touch" ? clientY - tip.offsetHeight - 24 : clientY + 16;
  tip.style.left = `${Math.max(4, Math.min(clientX + 14, room - tip.offsetWidth - 4))}px`;
  tip.style.top = `${Math.max(4, Math.min(top, innerHeight - tip.offsetHeight - 4))}px`;
}

document.addEventListener("pointerdown", point);
document.addEventListener("pointermove", (event) => event.pointerType === "mouse" && point(event));
document.addEventListener("scroll", () => (byId("tip").hidden = true), true);
document.documentElement.addEventListener("mouseleave", forgetPointer);

// A column has a heading and a key of the rows. With `format` it is a number, sorted largest first.
// With `act`, which gives a row's action if it has one, its cells are buttons.
class SortableTable {
  constructor(id, columns) {
    Object.assign(this, { table: byId(id), columns, rows: [], sorted: null, direction: 1 });
    const row = add(this.table.tHead, "tr");
    for (const column of columns) {
      column.cell = add(row, "th", { scope: "col", class: column.format ? "number" : "" });
      add(column.cell, "button", {}, column.heading);
      column.cell.onclick = () => this.sortBy(column);
    }
  }

  sortBy(column) {
    this.direction = column === this.sorted ? -this.direction : column.format ? -1 : 1;
    this.sorted?.cell.removeAttribute("aria-sort");
    this.sorted = column;
    column.cell.setAttribute("aria-sort", this.direction > 0 ? "ascending" : "descending");
    this.show(this.rows);
    this.table.parentNode.scrollTop = 0; // what now comes first is what was asked for
  }

  show(rows) {
    this.rows = rows;
    const key = this.sorted?.key;
    const collator = new Intl.Collator("en", { numeric: true });
    const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
    const ordered = key ? [...rows].sort((a, b) => this.direction * compare(a[key], b[key])) : rows;
    this.table.tBodies[0].replaceChildren();
    for (const row of ordered) this.addRow(row);
  }

  addRow(row) {
    const line = add(this.table.tBodies[0], "tr", { "data-keys": row.keys?.join(" ") ?? "" });
    for (const { heading, key, format, meter, tip, act } of this.columns) {
      const text = format?.(row[key]) ?? row[key], action = act?.(row);
      const cell = add(line, "td", format ? { class: "number" } : {}, action ? "" : text);
      if (action) add(cell, "button", {}, text).onclick = action;
      cell.tip = row[tip];
      cell.dataset.heading = heading;
      if (meter) {
        cell.classList.add("meter");
        cell.style.setProperty("--share", percent(row[meter], 1));
      }
    }
  }
}
