// The ranks, by pool and replica: a row each while they are few, and a cell each when they are many.

const MAX_RANKS_IN_ROWS = 32;
const MIN_FULL_LOAD = 4;
const ROLES = { prefill: "violet", decode: "accent", both: "faint" };

const loadOf = (rank) => rank.active_requests + rank.other_requests;
const fillOf = (rank) => rank.cache_fill ?? rank.kv_usage;
const rolesOf = (ranks) => Object.keys(ROLES).filter((role) => ranks.some((rank) => rank.role === role));
const roleTag = (role) => span(`tag ${ROLES[role]}`, role);

function aboutRank(rank) {
  return [
    `${rank.id} is ${rank.substate}${rank.reason && rank.reason !== rank.substate ? ` (${rank.reason})` : ""}`,
    rank.role !== "both" && `role: ${rank.role}`,
    `${counted(rank.active_requests, "request")} from this router, ${whole(rank.other_requests)} from others`,
    `${counted(rank.queued_prefill_tokens, "token")} to prefill`,
    rank.cache_fill != null && `${percent(rank.cache_fill)} of its cache is filled`,
    `${percent(rank.kv_usage)} of its cache is held by running requests`,
    `cache source: ${rank.source}${rank.partial ? " (partial)" : ""}`,
  ].filter(Boolean).join("\n");
}

const rankAttributes = (rank) => ({ class: `rank ${rank.state}`, "data-rank": rank.id, title: aboutRank(rank) });

function rankRows(ranks, fullLoad) {
  const load = (rank) => span("gauge", meter("accent", loadOf(rank) / fullLoad), span("", whole(loadOf(rank))));
  const fill = (rank) => span("gauge", meter("good", fillOf(rank)), span("", percent(fillOf(rank))));
  const columns = [
    ["rank", "name", (rank) => [span("dot"), rank.id]],
    rolesOf(ranks).length > 1 && ["role", "", (rank) => span(ROLES[rank.role], rank.role)],
    ["requests", "wide", (rank) => (rank.healthy ? load(rank) : span("state", rank.state))],
    ["to prefill", "number", (rank) => whole(rank.queued_prefill_tokens)],
    [ranks.some((rank) => rank.cache_fill != null) ? "cache filled" : "cache in use", "wide", fill],
  ].filter(Boolean);
  return table(columns, ranks, rankAttributes);
}

function rankCells(ranks, fullLoad) {
  const cell = (rank) => {
    const attributes = { ...rankAttributes(rank), "--load": loadOf(rank) / fullLoad };
    return el("div", attributes, rank.healthy ? whole(loadOf(rank)) : "×", meter("good", fillOf(rank)));
  };
  return el("div", { class: "cells" }, ranks.map(cell));
}

function drawReplica(name, ranks, draw, isSplit) {
  const traits = [...new Set(ranks.map((rank) => rank.source)), ranks[0].lockstep && "lockstep"].filter(Boolean);
  const roles = isSplit && rolesOf(ranks).map(roleTag);
  const heading = el("div", { class: "heading" }, el("h3", { title: name }, name), roles, span("faint", traits.join(" · ")));
  return el("div", { class: "card replica" }, heading, draw(ranks));
}

function drawPool({ name, preset, is_split: isSplit, ranks }) {
  const isDense = ranks.length > MAX_RANKS_IN_ROWS;
  const fullLoad = Math.max(MIN_FULL_LOAD, ...ranks.map(loadOf));
  const replicas = new Map(ranks.map((rank) => [rank.replica, []]));
  for (const rank of ranks) replicas.get(rank.replica).push(rank);
  const draw = (some) => (isDense ? rankCells : rankRows)(some, fullLoad);
  const share = (role) => `${whole(ranks.filter((rank) => rank.role === role).length)} ${role}`;
  const facts = [
    `${counted(ranks.length, "rank")} in ${counted(replicas.size, "replica")}`,
    isSplit && rolesOf(ranks).map(share).join(", "),
    `policy ${preset ?? "of its own"}`,
  ].filter(Boolean).join(" · ");
  const key = isDense && span("faint last", span("key accent"), "requests", span("key good"), "cache");
  const title = el("h2", {}, name === "*" ? "Any model" : name);
  const cards = [...replicas].map(([replica, some]) => drawReplica(replica, some, draw, isSplit));
  const heading = el("div", { class: "heading" }, title, span("faint", facts), key);
  return el("section", {}, heading, el("div", { class: `replicas${isDense ? " dense" : ""}` }, cards));
}
