// The last minutes. Each line is a function of the ten steps that end at a point; the first gives the large figure.

const WINDOW_STEPS = 10;
const MIN_SPAN_S = 30;

const per = (part, of) => (steps) => (sum(steps, of) ? sum(steps, part) / sum(steps, of) : null);
const ratio = (part, of) => (steps) => (sum(steps, of) ? Math.min(per(part, of)(steps), 1) : null);
const latest = (key) => (steps) => steps.at(-1)[key];
const ever = (key) => (history) => history.some((step) => step[key]);

// A line is its name, its class, its function, and whether the history calls for it, if not always.
const CHARTS = [
  {
    title: "Cache hit rate",
    write: percent,
    top: 1,
    lines: [
      ["real", "good", ratio("cached_tokens", "reported_tokens")],
      ["predicted", "ink dashed", ratio("audited_matched_tokens", "reported_tokens")],
      ["predicted for all", "violet", ratio("matched_tokens", "prompt_tokens"), (history) => sum(history, "audited") < sum(history, "prompts")],
    ],
    note(steps) {
      const [audited, all] = [sum(steps, "audited"), sum(steps, "prompts")];
      if (!all) return "No request was served in these 10 s";
      if (!audited) return "No reply gave its cached tokens";
      return audited < all ? `Of the ${percent(audited / all)} of replies that gave cached tokens` : "Every reply gave its cached tokens";
    },
  },
  {
    title: "Time to first token",
    write: duration,
    lines: [
      ["median", "accent", latest("ttft_median_s")],
      ["p99", "violet", latest("ttft_p99_s")],
      ["p99 in router", "warn", latest("wait_p99_s")],
    ],
    note: (steps) => (steps.at(-1).sampled_streams ? `From ${counted(steps.at(-1).sampled_streams, "stream")}` : "No stream ended in these 10 s"),
  },
  {
    title: "Requests a second",
    write: figure,
    lines: [
      ["served", "accent", per("served", "seconds")],
      ["refused", "warn", per("refused", "seconds")],
      ["failed", "bad", per("failed", "seconds")],
      ["rejected", "violet", per("rejected", "seconds"), ever("rejected")],
      ["left", "faint", per("left", "seconds"), ever("left")],
    ],
  },
  {
    title: "Requests in flight",
    write: whole,
    lines: [["on ranks", "accent", latest("active")], ["queued", "warn", latest("waiting")]],
  },
];

// The chart that is pointed at, and where, from 0 to 100.
let pointed = null;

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

function drawChart({ title, write, top, lines, note }, history, isStale) {
  lines = lines.filter(([, , , isCalledFor]) => isCalledFor?.(history) ?? true);
  const windows = history.map((_, at) => history.slice(Math.max(at + 1 - WINDOW_STEPS, 0), at + 1));
  const series = lines.map(([, , measure]) => windows.map(measure));
  top ??= roundUp(Math.max(0, ...series.flat()));
  const endS = history.at(-1)?.time ?? 0;
  const spanS = Math.max(endS - (history[0]?.time ?? 0), MIN_SPAN_S);
  const x = (at) => 100 - (100 * (endS - history[at].time)) / spanS;
  const y = (value) => 100 - (100 * value) / top;
  const last = history.length - 1;
  const read = pointed?.title === title && last > 0 ? Math.max(history.findLastIndex((_, at) => x(at) <= pointed.x), 0) : last;

  const isWorthDrawing = (at) => at === 0 || series[at].some(Boolean);
  const drawn = lines.map(([, kind], at) => isWorthDrawing(at) && drawLine(kind, runsOf(series[at], x, y), at === 0));
  const grid = svg("path", { class: "grid", d: "M0,0 H100 M0,50 H100 M0,100 H100" });
  const cursor = read < last && svg("path", { class: "cursor", d: `M${x(read)},0 V100` });
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  const entry = ([name, kind], line) => el("div", {}, el("b", {}, write(series[line][read])), span(`key ${kind}`), name);

  const scale = el("div", { class: "scale faint" }, span("", write(top)), span("", "0"));
  const start = isStale ? timeOfDay(endS - spanS) : `${duration(Math.round(spanS))} ago`;
  const times = last >= 0 && [span("", start), span("", read === last && !isStale ? "now" : timeOfDay(history[read].time))];
  const plot = el("div", { class: "plot" }, svg("svg", box, grid, drawn, cursor), scale, el("div", { class: "times faint" }, times));
  const remark = el("p", { class: "remark faint" }, last >= 0 && note?.(windows[read]));
  return el("div", { class: "card chart" }, el("h2", {}, title), el("div", { class: "readout" }, lines.map(entry)), plot, remark);
}

function drawCharts(history, isStale) {
  show(byId("charts"), CHARTS.map((chart) => drawChart(chart, history, isStale)));
}

function pointAt({ type, target, clientX }) {
  const plot = type === "pointermove" && target.closest("svg");
  const box = plot && plot.getBoundingClientRect();
  pointed = plot ? { title: plot.getAttribute("aria-label"), x: (100 * (clientX - box.left)) / box.width } : null;
}
