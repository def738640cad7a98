// How the arms of each pool compare, and where its shadow policy disagrees.

const finePercent = orDash((share) => `${figure(Math.round(1000 * share) / 10)}%`);
const FIGURES = [
  ["throughput", "throughput, tokens/s", figure],
  ["request_speed", "request speed, tokens/s", figure],
  ["ttft_s", "first token", duration],
  ["token_s", "time a token", duration],
  ["hit_rate", "hit rate", finePercent],
  ["failure_rate", "failed", finePercent],
];
const VERDICTS = {
  better: ["better", "good"],
  worse: ["worse", "bad"],
  unfair: ["unfair", "warn"],
  no_difference: ["no difference", "ink"],
  too_early: ["too early to tell", "faint"],
};
const SPLITS = { time: "in time slices", conversation: "by conversation" };

// These are held still while they are in use, and the figures above them go on.
let examplesOfPool = new Map();

const signed = (write) => orDash((value) => `${value < 0 ? "−" : "+"}${write(Math.abs(value))}`);
const rangeOf = (bounds, write) => bounds && span("faint optional", ` (${bounds.map(write).join(" to ")})`);
const sinceWhen = (unixS) => `since ${new Date(1000 * unixS).toLocaleString("en-GB")}`;

function changeOf(change) {
  const write = signed(figure);
  const load = `${write(change.active_requests)} requests, ${write(change.queued_prefill_tokens)} to prefill`;
  return `${write(change.matched_tokens)} matched tokens, ${load}`;
}

function opinionOf({ outcome, chosen, change }) {
  if (outcome !== "different") return outcome === "same" ? "agrees" : "failed";
  return change ? `would take ${chosen}: ${changeOf(change)}` : "would wait for room";
}

function drawArm({ name, share, ranks, requests, figures }, baseline) {
  const rows = FIGURES.map(([key, title, write]) => ({ key, title, write, ...figures[key] }));
  const difference = (row) => [signed(row.write)(row.difference), rangeOf(row.difference_interval, signed(row.write))];
  const verdict = (row) => span(`tag ${VERDICTS[row.verdict][1]}`, VERDICTS[row.verdict][0]);
  const columns = [
    ["", "faint", (row) => row.title],
    ["value", "", (row) => [row.write(row.value), rangeOf(row.interval, row.write)]],
    ...(rows[0].verdict ? [[`against ${baseline}`, "optional", difference], ["verdict", "", verdict]] : []),
  ];
  const facts = `${finePercent(share)} of the traffic · ${counted(ranks, "rank")} · ${counted(requests, "request")}`;
  const heading = el("div", { class: "heading" }, el("h3", {}, name), span("faint", facts));
  const body = table(columns, rows, (row) => ({ "data-figure": row.key }));
  return el("div", { class: "card arm scrolls", "data-arm": name }, heading, body);
}

function drawFinding(title, pool, facts, ...parts) {
  const heading = el("h2", {}, `${title} of ${pool === "*" ? "any model" : pool}`);
  return el("section", {}, el("div", { class: "heading" }, heading, span("faint", facts)), ...parts);
}

function drawExperiment({ pool, split, since, baseline, arms, notes }) {
  const facts = `${SPLITS[split]} · ${sinceWhen(since)} · ranges are confidence intervals`;
  const cards = el("div", { class: "arms" }, arms.map((arm) => drawArm(arm, baseline)));
  return drawFinding("Arms", pool, facts, notes.map((note) => el("p", { class: "warn" }, note)), cards);
}

function drawShadow({ pool, since, placements, different, errors, mean_change }) {
  const examples = examplesOfPool.get(pool) ?? [];
  const share = `It disagrees on ${finePercent(placements ? different / placements : 0)} of ${counted(placements, "placement")}. `;
  const mean = mean_change && `Its rank then has on average ${changeOf(mean_change)}. `;
  const failures = errors > 0 && span("bad", `It failed on ${whole(errors)}; the router's log says why.`);
  const columns = [
    ["request", "", (one) => el("button", { class: "link" }, one.request_id.slice(0, 8))],
    ["went to", "", (one) => one.chosen],
    ["the shadow", "", (one) => opinionOf(one.shadow)],
  ];
  const list = examples.length > 0 && table(columns, examples, (one) => ({ "data-request": one.request_id }));
  const card = el("div", { class: "card shadow scrolls" }, el("p", {}, el("b", {}, share), mean, failures), list);
  return drawFinding("Shadow policy", pool, sinceWhen(since), card);
}

function drawExperiments({ experiments, shadows }, mayMoveRows) {
  if (mayMoveRows) examplesOfPool = new Map(shadows.map((shadow) => [shadow.pool, shadow.examples]));
  show(byId("experiments"), experiments.map(drawExperiment), shadows.map(drawShadow));
}
