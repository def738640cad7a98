// One rank: as a row, as a cell, and in detail.

const OLD_LOAD_S = 5;
const ROLES = { prefill: "violet", decode: "accent", both: "faint" };
const CACHE_SOURCES = { probe: "its probe", events: "its KV events", learned: "what this router sent there" };

const loadOf = (rank) => rank.active_requests + (rank.other_requests ?? 0);
const slownessOf = (rank) => Math.max(rank.prefill_slowness, rank.decode_slowness);
const rolesOf = (ranks) => Object.keys(ROLES).filter((role) => ranks.some((rank) => rank.role === role));
const hasOldLoad = (rank) => rank.load_age_s > OLD_LOAD_S;
const numberOf = (rank) => `/${rank.number}`;
const idOf = (rank) => rank.id;
// Nothing has been learned of a rank that has had no request.
const factor = (rank, value) => (rank.idle_s == null ? "–" : `${figure(Math.round(10 * value) / 10)}×`);
const isServing = (rank) => rank.condition === "serving";
const conditionOf = (rank) => `${rank.condition} for ${age(rank.condition_age_s)}${rank.cause ? ` (${rank.cause})` : ""}`;

function toneOf(rank) {
  if (rank.is_at_fault) return rank.healthy || rank.condition === "ejected" ? "set-aside" : "down";
  return isServing(rank) ? "serving" : "resting";
}

const rankAttributes = (rank) => ({
  class: `rank ${toneOf(rank)}${rank.standsOut ? " stands-out" : ""}`,
  "data-rank": rank.id,
  "data-pool": rank.pool,
});

function rankRows(ranks, fullLoad, nameOf) {
  const name = (rank) => [span("dot"), el("button", { class: "link", "aria-label": rank.id }, nameOf(rank)), !isServing(rank) && span("state", rank.condition)];
  const load = (rank) => span("gauge", meter("accent", loadOf(rank) / fullLoad), span("", whole(loadOf(rank))));
  const fill = (rank) => span("gauge", rank.cache_fill != null && meter("good", rank.cache_fill), span("", percent(rank.cache_fill)));
  const columns = [
    ["rank", "name", name],
    rolesOf(ranks).length > 1 && ["role", "", (rank) => span(ROLES[rank.role], rank.role)],
    ["requests", "wide requests", load],
    ["to prefill", "number optional", (rank) => whole(rank.queued_prefill_tokens)],
    ["first token", "number first-token", (rank) => duration(rank.ttft_median_s)],
    ["slowness", "number slowness", (rank) => span(slownessOf(rank) > 1 ? "" : "faint", factor(rank, slownessOf(rank)))],
    ["cache in use", "number in-use", (rank) => percent(rank.kv_usage)],
    ranks.some((rank) => rank.cache_fill != null) && ["cache filled", "wide filled optional", fill],
  ].filter(Boolean);
  return table(columns, ranks, rankAttributes);
}

function rankCell(rank, fullLoad) {
  const label = `${rank.id}: ${rank.condition}, ${counted(loadOf(rank), "request")}`;
  const attributes = { ...rankAttributes(rank), "--load": loadOf(rank) / fullLoad, title: label, "aria-label": label };
  return el("button", attributes, el("small", {}, numberOf(rank)), el("b", {}, whole(loadOf(rank))), meter("violet", rank.kv_usage));
}

function drawRank(rank) {
  const reported = rank.load_age_s == null ? "nothing is reported" : `${age(rank.load_age_s)} ago`;
  const about = (...pairs) => el("section", {}, factList(pairs));
  return [
    el("h2", {}, "Rank ", el("code", {}, rank.id)),
    about(["state", conditionOf(rank)], ["pool", poolTitle(rank.pool)], ["replica", rank.replica], ["role", rank.role === "both" ? null : rank.role]),
    about(
      ["requests from this router", whole(rank.active_requests)],
      ["tokens to prefill", whole(rank.queued_prefill_tokens)],
      ["requests from others", whole(rank.other_requests)],
      ["cache in use", percent(rank.kv_usage)],
      ["load reported", reported],
    ),
    about(
      ["first token, median", duration(rank.ttft_median_s)],
      ["p95", duration(rank.ttft_p95_s)],
      ["recent streams", whole(rank.ttft_streams)],
      ["slowness of prefill", factor(rank, rank.prefill_slowness)],
      ["slowness of decoding", factor(rank, rank.decode_slowness)],
      ["last request", rank.idle_s == null ? "none yet" : `${age(rank.idle_s)} ago`],
    ),
    about(
      ["cache known from", `${CACHE_SOURCES[rank.source] ?? rank.source}${rank.partial ? ", in part" : ""}`],
      ["cache filled", percent(rank.cache_fill)],
    ),
  ];
}
