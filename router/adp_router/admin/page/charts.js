// The last minutes. Each line is a function of the ten steps that end at a point; the first gives the large figure.

const WINDOW_STEPS = 10;
const MIN_SPAN_S = 30;

const ratio = (part, of) => (steps) => (sum(steps, of) ? Math.min(sum(steps, part) / sum(steps, of), 1) : null);
const perSecond = (key) => (steps) => sum(steps, key) / steps.length;
const latest = (key) => (steps) => steps.at(-1)[key];

const CHARTS = [
  {
    title: "Cache hit rate",
    write: percent,
    top: 1,
    lines: [
      ["real", "good", ratio("cached_tokens", "reported_tokens")],
      ["predicted", "ink dashed", ratio("matched_tokens", "prompt_tokens")],
    ],
  },
  {
    title: "Time to first token",
    write: duration,
    lines: [["median", "accent", latest("ttft_median_s")], ["p95", "violet", latest("ttft_p95_s")]],
  },
  {
    title: "Requests a second",
    write: figure,
    lines: [["finished", "accent", perSecond("requests")], ["failed", "bad", perSecond("failures")]],
  },
  {
    title: "Requests in flight",
    write: whole,
    lines: [["on ranks", "accent", latest("active")], ["queued", "warn", latest("waiting")]],
  },
];

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

// A line breaks where nothing was measured.
function runsOf(values, x, y) {
  const runs = [[]];
  values.forEach((value, at) => (value == null ? runs.push([]) : runs.at(-1).push([x(at), y(value)])));
  return runs.filter((run) => run.length);
}

function drawLine(kind, runs, isFilled) {
  const path = (run) => `M${run[0]} L${run.join(" ")}`;
  const area = runs.map((run) => `${path(run)} V100 H${run[0][0]} Z`).join(" ");
  const stroke = svg("path", { class: "line", d: runs.map(path).join(" ") });
  return svg("g", { class: kind }, isFilled && svg("path", { class: "area", d: area }), stroke);
}

function drawChart({ title, write, top, lines }, history) {
  const windows = history.map((_, at) => history.slice(Math.max(at + 1 - WINDOW_STEPS, 0), at + 1));
  const series = lines.map(([, , measure]) => windows.map(measure));
  top ??= roundUp(Math.max(0, ...series.flat()));
  const endS = history.at(-1)?.time ?? 0;
  const spanS = Math.max(endS - (history[0]?.time ?? 0), MIN_SPAN_S);
  const x = (at) => 100 - (100 * (endS - history[at].time)) / spanS;
  const y = (value) => 100 - (100 * value) / top;

  const cursor = svg("path", { class: "cursor" });
  const isWorthDrawing = (at) => at === 0 || series[at].some(Boolean);
  const drawn = lines.map(([, kind], at) => isWorthDrawing(at) && drawLine(kind, runsOf(series[at], x, y), at === 0));
  const grid = svg("path", { class: "grid", d: "M0,0 H100 M0,50 H100 M0,100 H100" });
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  const plot = svg("svg", box, grid, drawn, cursor);
  const readout = el("div", { class: "readout" });
  const moment = el("span");

  function show(at) {
    const isNow = at === history.length - 1;
    const entry = ([name, kind], line) => el("div", {}, el("b", {}, write(series[line][at])), span(`key ${kind}`), name);
    readout.replaceChildren(...lines.map(entry));
    cursor.setAttribute("d", isNow ? "" : `M${x(at)},0 V100`);
    moment.textContent = isNow ? "now" : timeOfDay(history[at].time);
  }
  plot.onpointermove = (event) => {
    const pointed = (100 * event.offsetX) / plot.clientWidth;
    if (history.length) show(Math.max(history.findLastIndex((_, at) => x(at) <= pointed), 0));
  };
  plot.onpointerleave = () => show(history.length - 1);
  show(history.length - 1);

  const scale = el("div", { class: "scale faint" }, el("span", {}, write(top)), el("span", {}, "0"));
  const times = el("div", { class: "times faint" }, el("span", {}, `${duration(Math.round(spanS))} ago`), moment);
  return el("div", { class: "card chart" }, el("h2", {}, title), readout, el("div", { class: "plot" }, plot, scale, times));
}

function drawCharts(history) {
  byId("charts").replaceChildren(...CHARTS.map((chart) => drawChart(chart, history)));
}
