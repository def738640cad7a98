// The list of recent decisions, and the explanation that each opens into.

const WHY = {
  best_match: ["best match", "good", "No rank held more of the prompt, or was about to."],
  outweighed: ["outweighed", "warn", "Another rank held more of the prompt, but was excluded or lost on the policy's terms."],
  no_match: ["no match", "faint", "No rank held any of the prompt."],
  conversation: ["conversation", "violet", "Its conversation lives on that rank."],
  pin: ["pinned", "violet", "It was pinned to that rank."],
  front: ["front's choice", "violet", "A front router chose the rank."],
  warm_up: ["warm-up", "violet", "The rank had had no request yet."],
};
// With any other `picked_by`, the match was not weighed, and so `why` is not the reason.
const WEIGHED = ["lowest_cost", "tie", "only_rank"];
const REUSE = ["branch", "cpu", "disk", "layer", "moved", "credited"];
const TERM_COLOURS = 6;
const AWAITED = { room: "a rank with room", wave: "a wave of prefills", cache: "room in the caches" };
const LEGS = { prefill: "Prefill on", decode: "Decode on" };
const UNPAIRED = {
  cheaper: ["faint", "It ran whole, as that cost less than a pair."],
  arm: ["faint", "It ran whole, as the ranks of its arm have no roles."],
  unsplittable: ["faint", "It ran whole, as such a request cannot be split."],
  ended_in_prefill: ["faint", "Its reply ended in the prefill, so it needed no decode leg."],
  no_prefill: ["warn", "It ran whole, as no prefill rank could take it."],
  no_decode: ["warn", "It ran whole, as no decode rank could take it."],
  no_transfer: ["warn", "The prefill rank handed nothing over, so this one prefilled again."],
  transfer_failed: ["warn", "It ran whole, as its transfers had failed."],
};

const wasWeighed = ({ picked_by }) => !picked_by || WEIGHED.includes(picked_by);

function whyTag(decision) {
  const { why, picked_by } = decision;
  if (!wasWeighed(decision)) return span("tag accent", picked_by.replaceAll("_", " "));
  return why ? span(`tag ${WHY[why]?.[1] ?? ""}`, WHY[why]?.[0] ?? why) : "–";
}

const unpairedTag = (why) => why && span(`tag ${UNPAIRED[why]?.[0] ?? ""}`, why.replaceAll("_", " "));

function outcomeOf({ outcome }) {
  if (!outcome) return span("faint", "running");
  const note = outcome.error ?? (outcome.ended_by === "complete" ? "" : `ended by ${outcome.ended_by}`);
  return span(outcome.status >= 500 ? "bad" : note || outcome.status >= 400 ? "warn" : "", `${outcome.status} ${note}`);
}

function drawDecisions(decisions) {
  const matched = (one) =>
    span("gauge", meter("good", one.matched_tokens / one.prompt_tokens), span("", whole(one.matched_tokens)));
  const columns = [
    ["time", "faint optional", (one) => timeOfDay(one.time)],
    ["request", "", (one) => el("button", { class: "link" }, one.request_id.slice(0, 8))],
    decisions.some((one) => one.tenant) && ["tenant", "wraps optional", (one) => one.tenant ?? "–"],
    decisions.some((one) => one.arm) && ["arm", "wraps optional", (one) => one.arm ?? "–"],
    decisions.some((one) => one.prefill_rank) && ["prefill rank", "wraps optional", (one) => one.prefill_rank ?? "–"],
    ["rank", "wraps", (one) => one.chosen ?? "–"],
    ["why", "", (one) => [whyTag(one), unpairedTag(one.unpaired), one.fallback && span("tag warn", one.fallback)]],
    ["prompt", "number optional", (one) => whole(one.prompt_tokens)],
    ["predicted hit", "wide optional", matched],
    ["real hit", "number optional", (one) => whole(one.outcome?.cached_tokens)],
    ["held", "number optional", (one) => duration(one.held_s || null)],
    ["first token", "number optional", (one) => duration(one.outcome?.ttft_s)],
    ["status", "number", outcomeOf],
  ].filter(Boolean);
  const list = table(columns, decisions, (one) => ({ "data-request": one.request_id }));
  show(byId("decisions"), decisions.length ? list : el("p", { class: "faint" }, "No request has come yet."));
}

function inputOf({ source, age_s, doubt }) {
  return [source, age_s != null && span("faint", ` ${duration(age_s)}`), doubt && span("tag warn", doubt)];
}

function drawLeg(attempt) {
  const place = (rank) => (rank.id === attempt.chosen ? -Infinity : (rank.total ?? Number.MAX_VALUE));
  const ranks = attempt.ranks.filter((rank) => rank.excluded !== "role").sort((one, other) => place(one) - place(other));
  const terms = Object.keys(ranks[0].costs);
  const colourOf = (term) => `term-${terms.indexOf(term) % TERM_COLOURS}`;
  const dearest = Math.max(0, ...ranks.map((rank) => rank.total)) || 1;
  const part = (rank, term) => el("i", { class: colourOf(term), "--share": Math.max(rank.costs[term], 0) / dearest });
  const total = (rank) =>
    span("gauge", span("stack", terms.map((term) => part(rank, term))), span("", figure(rank.total)));
  const exclusion = (rank) => span("tag warn", `excluded: ${rank.outage ?? rank.excluded}`);
  const pending = (rank) => rank.expected_tokens - rank.matched_tokens - (rank.credited_tokens ?? 0);
  const kinds = REUSE.filter((kind) => ranks.some((rank) => rank[`${kind}_tokens`]));
  const mark = (rank) => {
    if (rank.id === attempt.chosen) return span("tag good", "chosen");
    return rank.id === attempt.runner_up ? span("tag faint", "runner-up") : null;
  };
  const columns = [
    ["rank", "", (rank) => [rank.id, mark(rank)]],
    ["matched +pending", "number", (rank) => [whole(rank.matched_tokens), pending(rank) > 0 && span("faint", ` +${whole(pending(rank))}`)]],
    ...kinds.map((kind) => [kind, "number", (rank) => whole(rank[`${kind}_tokens`])]),
    ["requests", "number", (rank) => whole(rank.active_requests)],
    ["to prefill", "number", (rank) => whole(rank.queued_prefill_tokens)],
    ...terms.map((term) => [[span(`key ${colourOf(term)}`), term], "number", (rank) => figure(rank.costs[term])]),
    [attempt.cost_unit ? `cost, ${attempt.cost_unit}` : "", "wide", (rank) => (rank.excluded ? exclusion(rank) : terms.length > 0 && total(rank))],
    ["cache from", "", (rank) => inputOf(rank.inputs.cache)],
    ["load from", "", (rank) => inputOf(rank.inputs.load)],
  ];
  const { paired_s, whole_s } = attempt.prices ?? {};
  const story = [
    attempt.retry && `The attempt before it failed (${attempt.retry}).`,
    UNPAIRED[attempt.unpaired]?.[1],
    paired_s != null && whole_s != null && `It cost ${duration(paired_s)} as a pair, and ${duration(whole_s)} whole.`,
    attempt.picker_reason,
    wasWeighed(attempt) && WHY[attempt.why]?.[2],
    attempt.held_for && `It waited ${duration(attempt.held_s)} for ${AWAITED[attempt.held_for] ?? attempt.held_for}.`,
    attempt.shadow && `The shadow policy ${opinionOf(attempt.shadow)}.`,
  ];
  const rows = table(columns, ranks, (rank) => ({ class: rank.id === attempt.chosen ? "chosen" : null }));
  const sentence = el("p", {}, el("b", {}, `${LEGS[attempt.leg] ?? "Sent to"} ${attempt.chosen}. `), story.filter(Boolean).join(" "));
  return el("section", {}, sentence, el("div", { class: "scrolls" }, rows));
}

// A pair's first leg tells of the retry and the prices.
const legsOf = (attempt) => (attempt.prefill ? [attempt.prefill, { ...attempt, retry: null, prices: null }] : [attempt]);

function drawExplanation(decision) {
  const timed = (key) => (decision.outcome?.[key] == null ? null : duration(decision.outcome[key]));
  const { outcome, earlier_attempts: earlier } = decision;
  const facts = [
    ["time", timeOfDay(decision.time)],
    ["pool", decision.pool],
    ["arm", decision.arm],
    ["tenant", decision.tenant],
    ["client's id", decision.client_request_id],
    ["prompt", whole(decision.prompt_tokens)],
    ["predicted hit", whole(decision.matched_tokens)],
    ["real hit", whole(outcome?.cached_tokens)],
    ["fallback", decision.fallback],
    ["prefill", timed("prefill_s")],
    ["prefill to decode leg", timed("handover_s")],
    ["prefill to first token", timed("transfer_s")],
    ["first token", duration(outcome?.ttft_s)],
    ["duration", duration(outcome?.duration_s)],
    ["status", outcome ? outcomeOf(decision) : "still running when this was opened"],
  ];
  const attempts = decision.ranks.length ? [...earlier, decision].flatMap(legsOf).map(drawLeg) : [el("p", {}, "It reached no rank.")];
  return [
    el("h2", {}, "Request ", el("code", {}, decision.request_id)),
    factList(facts),
    ...attempts,
  ];
}
