// Building elements, and writing figures. A string always becomes a text node, never markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

const el = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (kind, ...children) => el("span", { class: kind }, ...children);
const meter = (kind, share) => el("span", { class: `meter ${kind}`, "--share": Math.min(share || 0, 1) });
const factList = (pairs) =>
  el("dl", {}, pairs.filter(([, value]) => value != null).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));

// A column is its title, its class, and a function from a row to its cell.
function table(columns, rows, rowAttributes) {
  const head = columns.map(([title, kind]) => el("th", { class: kind, scope: "col" }, title));
  const cells = (row) => columns.map(([, kind, cell]) => el("td", { class: kind }, cell(row)));
  const body = rows.map((row) => el("tr", rowAttributes(row), cells(row)));
  return el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, body));
}

const orDash = (write) => (value) => (value == null ? "–" : write(value));
const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const whole = orDash((value) => Math.round(value).toLocaleString("en"));
const figure = orDash((value) => (Math.abs(value) >= 1000 ? whole(value) : rounded(value)));
const percent = orDash((share) => `${Math.round(100 * share)}%`);
const mebibytes = (bytes) => figure(Math.round((10 * bytes) / 2 ** 20) / 10);
const duration = orDash((s) => {
  if (s >= 120) return `${whole(s / 60)} min`;
  return s >= 1 ? `${figure(s)} s` : `${figure(Math.round(s * 1e4) / 10)} ms`;
});
const age = (s) => (s < 120 ? `${whole(Math.max(s, 0))} s` : s < 7200 ? `${whole(s / 60)} min` : `${whole(s / 3600)} h`);
const timeOfDay = (unixS) => new Date(1000 * unixS).toLocaleTimeString("en-GB");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const poolTitle = (name) => (name === "*" ? "Any model" : name);
const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);
