// The ranks of each pool: by replica, in rows while they are few and in cells when they are many; or sorted.

const MAX_RANKS_IN_ROWS = 32;
const MIN_FULL_LOAD = 4;
const ORDERS = {
  "By replica": null,
  "Most requests first": loadOf,
  "Latest first token first": (rank) => rank.ttft_median_s ?? -1,
  "Slowest first": slownessOf,
  "Most cache in use first": (rank) => rank.kv_usage ?? -1,
};

// By pool and rank: what it was last sorted by.
let sortKeys = new Map();

const keyOf = (rank) => JSON.stringify([rank.pool, rank.id]);

function replicaNotes(ranks, nameOf) {
  const remarks = (rank) => [
    !isServing(rank) && conditionOf(rank),
    hasOldLoad(rank) && `load as reported ${age(rank.load_age_s)} ago`,
    rank.partial && "mirrored only in part",
  ].filter(Boolean).join("; ");
  const note = ([text, some]) => el("p", { class: "remark faint" }, `${some.map(nameOf).join(", ")}: ${text}`);
  return [...Map.groupBy(ranks.filter(remarks), remarks)].map(note);
}

// `isNamed` says whether the endpoint's name must stand above the rank, which gives only its number.
function replicaRows(ranks, fullLoad, isNamed) {
  const rows = rankRows(ranks, fullLoad, numberOf);
  [...rows.tBodies[0].rows].forEach((row, at) => {
    if (isNamed(at)) row.before(el("tr", {}, el("th", { class: "endpoint", colspan: row.cells.length }, ranks[at].endpoint)));
  });
  return el("div", { class: "scrolls" }, rows);
}

function replicaCells(ranks, fullLoad, isNamed) {
  const cells = ranks.flatMap((rank, at) => [isNamed(at) && span("endpoint", rank.endpoint), rankCell(rank, fullLoad)]);
  return el("div", { class: "cells" }, cells);
}

function drawReplica(name, ranks, { isDense, isSplit, fullLoad }) {
  const isOneEndpoint = ranks.every((rank) => rank.endpoint === name);
  const isNamed = (at) => !isOneEndpoint && ranks[at].endpoint !== ranks[at - 1]?.endpoint;
  const traits = [...new Set(ranks.map((rank) => rank.source)), ranks[0].lockstep && "lockstep"].filter(Boolean);
  const roles = isSplit && rolesOf(ranks).map((role) => span(`tag ${ROLES[role]}`, role));
  const heading = el("div", { class: "heading" }, el("h3", {}, name), roles, span("faint last", traits.join(" · ")));
  const body = (isDense ? replicaCells : replicaRows)(ranks, fullLoad, isNamed);
  return el("div", { class: "card replica" }, heading, body, replicaNotes(ranks, isOneEndpoint ? numberOf : idOf));
}

function drawSorted(ranks, { fullLoad }) {
  const sortKey = (rank) => sortKeys.get(keyOf(rank)) ?? -1;
  const first = ranks.toSorted((one, other) => sortKey(other) - sortKey(one)).slice(0, MAX_RANKS_IN_ROWS);
  const rest = first.length < ranks.length && el("p", { class: "remark faint" }, `And ${counted(ranks.length - first.length, "more rank")}.`);
  return el("div", { class: "card replica" }, el("div", { class: "scrolls" }, rankRows(first, fullLoad, idOf)), replicaNotes(first, idOf), rest);
}

function poolFacts({ preset, is_split: isSplit, waiting, ranks }) {
  const share = (role) => `${whole(ranks.filter((rank) => rank.role === role).length)} ${role}`;
  return [
    `${counted(ranks.length, "rank")} in ${counted(new Set(ranks.map((rank) => rank.replica)).size, "replica")}`,
    isSplit && rolesOf(ranks).map(share).join(", "),
    `policy ${preset ?? "of its own"}`,
    waiting > 0 && `${whole(waiting)} queued`,
  ].filter(Boolean).join(" · ");
}

function drawPool(pool, wanted, isSorted) {
  const standouts = new Set(pool.standouts.map((one) => one.rank));
  const isWanted = (rank) => [rank.id, rank.replica, rank.role, rank.condition].some((text) => text.toLowerCase().includes(wanted));
  const ranks = pool.ranks.filter(isWanted).map((rank) => ({ ...rank, standsOut: standouts.has(rank.id) }));
  const isDense = !isSorted && ranks.length > MAX_RANKS_IN_ROWS;
  const look = { isDense, isSplit: pool.is_split, fullLoad: Math.max(MIN_FULL_LOAD, ...pool.ranks.map(loadOf)) };
  const key = isDense && span("faint last", span("key accent"), "requests", span("key violet"), "cache in use");
  const heading = el("div", { class: "heading" }, el("h2", {}, poolTitle(pool.name)), span("faint", poolFacts(pool)), key);
  if (!ranks.length) {
    return el("section", {}, heading, el("p", { class: "card faint" }, pool.ranks.length ? "No rank matches the filter." : "It has no ranks."));
  }
  const replicas = () => [...Map.groupBy(ranks, (rank) => rank.replica)].map(([name, some]) => drawReplica(name, some, look));
  return el("section", {}, heading, el("div", { class: `replicas${isDense ? " dense" : ""}` }, isSorted ? drawSorted(ranks, look) : replicas()));
}

function drawPools(pools, mayReorder) {
  const measure = ORDERS[byId("rank-order").value];
  const ranks = pools.flatMap((pool) => pool.ranks);
  if (measure && mayReorder) sortKeys = new Map(ranks.map((rank) => [keyOf(rank), measure(rank)]));
  const wanted = byId("rank-filter").value.trim().toLowerCase();
  show(byId("pools"), pools.map((pool) => drawPool(pool, wanted, measure != null)));
}
