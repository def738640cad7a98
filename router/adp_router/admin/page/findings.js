// The top of the page: the router's state, its warnings, and the ranks that stand out.

const MAX_STANDOUTS = 4;
const LOGGED_LATELY_S = 600;

function stateOf({ ready, pools, warnings }) {
  const unready = pools.filter((pool) => !pool.is_ready);
  const isDown = unready.some((pool) => pool.ranks.some((rank) => rank.is_at_fault));
  const troubles = warnings.length + pools.flatMap((pool) => pool.standouts).length;
  if (unready.length && unready.every((pool) => pool.is_paused)) {
    return [pools.length > 1 ? `${whole(unready.length)} of ${counted(pools.length, "pool")} paused` : "paused", "warn"];
  }
  if (!ready) return ["not ready", isDown || troubles ? "bad" : "warn"];
  if (unready.length) return [`${whole(unready.length)} of ${counted(pools.length, "pool")} not ready`, isDown ? "bad" : "warn"];
  return troubles ? [`ready, with ${counted(troubles, "warning")}`, "warn"] : ["ready", "good"];
}

function totalsOf({ pools }) {
  const ranks = pools.flatMap((pool) => pool.ranks);
  const others = Map.groupBy(ranks.filter((rank) => !rank.healthy), (rank) => rank.condition);
  const parts = [...others].map(([condition, some]) => `${whole(some.length)} ${condition}`);
  return [`${whole(sum(ranks, "healthy"))} of ${counted(ranks.length, "rank")} up`, ...parts].join(", ");
}

function drawStandouts(pools) {
  const all = pools.flatMap(({ name, standouts }) => standouts.map((one) => ({ ...one, pool: name })));
  all.sort((one, other) => other.excess - one.excess);
  const link = ({ pool, rank }) => el("button", { class: "link", "data-pool": pool, "data-opens": rank }, rank);
  const item = (one) => el("li", {}, "Rank ", link(one), pools.length > 1 && ` of pool ${one.pool}`, ` ${one.sentence}`);
  const more = all.length - MAX_STANDOUTS;
  const rest = more > 0 && el("li", {}, `That is also so for ${counted(more, "more rank")}. Sort the ranks to see them.`);
  show(byId("standouts"), all.slice(0, MAX_STANDOUTS).map(item), rest);
}

function drawLogged({ logged, time }) {
  const [summary, list] = byId("logged").children;
  const ageS = time - logged[0]?.time;
  const item = (one) => el("li", {}, span("faint", timeOfDay(one.time)), ` ${one.message}`, one.repeats > 0 && ` (${whole(one.repeats + 1)} times)`);
  byId("logged").hidden = !logged.length;
  summary.className = ageS < LOGGED_LATELY_S ? "warn" : "faint";
  show(summary, logged.length > 0 && `The router's log has ${counted(logged.length, "warning")}, the last from ${age(ageS)} ago`);
  show(list, logged.map(item));
}

function drawFindings(data) {
  for (const kind of ["warnings", "notes"]) show(byId(kind), data[kind].map((text) => el("li", {}, text)));
  drawStandouts(data.pools);
  drawLogged(data);
}
