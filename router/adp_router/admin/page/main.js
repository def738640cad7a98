// Fetching, and the token. Addresses are relative, so that the page also works below a proxy's path.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const STALE_AFTER_MS = 6000;
const TOKEN_KEY = "adp-router-token";

let refreshTimer;
// The last data, when it came, and whether a fetch has failed since.
let latestData = null;
let heardMs = 0;
let hasFailed = false;
// The rank that the dialog shows, if it shows one.
let openRank = null;

function get(route) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  return fetch(route, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
}

function showState(text, kind) {
  show(byId("state"), text);
  byId("state").className = `pill ${kind}`;
}

function showMain(isShown) {
  document.querySelector("main").hidden = !isShown;
  byId("sign-in").hidden = isShown;
}

function askForToken(wasRefused) {
  sessionStorage.removeItem(TOKEN_KEY);
  byId("token-problem").textContent = wasRefused ? "That token does not open this page." : "";
  latestData = null;
  for (const id of ["totals", "age"]) show(byId(id));
  showState("locked", "faint");
  showMain(false);
  byId("token").focus();
}

// A router that hangs fails no fetch for a long while, so the age alone can make the data stale.
const isStale = () => hasFailed || Date.now() - heardMs > STALE_AFTER_MS;

function drawOpenRank() {
  const rank = latestData.pools.find((pool) => pool.name === openRank.pool)?.ranks.find((one) => one.id === openRank.id);
  const caveat = isStale() && el("p", { class: "bad" }, `Stale: these figures are from ${timeOfDay(latestData.time)}.`);
  show(byId("explained"), rank ? drawRank(rank) : el("h2", {}, `Rank ${openRank.id} is gone`), caveat);
}

function drawFreshness() {
  if (!latestData) return;
  const old = age((Date.now() - heardMs) / 1000);
  const hasTurned = document.body.classList.contains("stale") !== isStale();
  document.body.classList.toggle("stale", isStale());
  showState(...(isStale() ? ["stale", "bad"] : stateOf(latestData)));
  show(byId("totals"), isStale() ? `No answer from the router. All below is ${old} old.` : totalsOf(latestData));
  show(byId("age"), `as of ${timeOfDay(latestData.time)}`);
  if (hasTurned) drawCharts(latestData.history, isStale());
  if (openRank) drawOpenRank();
}

function draw(data) {
  const used = ({ holds, used_bytes, max_bytes }) =>
    span("", meter("accent", used_bytes / max_bytes), `${holds} ${mebibytes(used_bytes)} of ${mebibytes(max_bytes)} MiB`);
  showMain(true);
  drawFindings(data);
  drawCharts(data.history, false);
  drawPools(data.pools, !isInUse(byId("pools")));
  show(byId("memory"), "Memory", data.memory.map(used));
  byId("held-still").hidden = !isInUse(byId("decisions"));
  if (byId("held-still").hidden) drawDecisions(data.decisions);
  drawExperiments(data, !isInUse(byId("experiments")));
}

async function refresh() {
  clearTimeout(refreshTimer);
  let data = null;
  try {
    const reply = await get("page/data");
    if (reply.status === 401 || reply.status === 403) return askForToken(sessionStorage.getItem(TOKEN_KEY) != null);
    if (reply.ok) data = await reply.json();
  } catch {
    // What was last shown stays, dimmed.
  }
  clearTimeout(refreshTimer);
  if (!document.hidden) refreshTimer = setTimeout(refresh, REFRESH_MS);
  hasFailed = !data;
  if (data) {
    [latestData, heardMs] = [data, Date.now()];
    draw(data);
  }
  if (latestData) drawFreshness();
  else showState("unreachable", "bad");
}

function openDialog() {
  byId("explanation").showModal();
  byId("explanation").focus();
}

async function explain(requestId) {
  const answer = await get(`v1/decisions/${encodeURIComponent(requestId)}`)
    .then((reply) => reply.json())
    .catch(() => ({ error: { message: "The router cannot be reached." } }));
  const title = answer.error?.code === "expired_decision" ? "Expired" : "Nothing to show";
  openRank = null;
  show(byId("explained"), answer.error ? [el("h2", {}, title), el("p", {}, answer.error.message)] : drawExplanation(answer));
  openDialog();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[!-~]+$/.test(token)) return askForToken(true); // it could not stand in a header
  sessionStorage.setItem(TOKEN_KEY, token);
  refresh();
};
byId("find").onsubmit = (event) => {
  event.preventDefault();
  explain(byId("request-id").value.trim());
};
document.querySelector("main").onclick = ({ target }) => {
  if (!getSelection().isCollapsed && !target.closest("button")) return; // the end of a drag over some text
  const { request, pool, rank, opens } = target.closest("[data-request], [data-pool]")?.dataset ?? {};
  if (request) explain(request);
  if (pool == null) return;
  openRank = { pool, id: rank ?? opens };
  drawOpenRank();
  openDialog();
};
byId("charts").onpointermove = byId("charts").onpointerleave = (event) => {
  pointAt(event);
  drawCharts(latestData.history, isStale());
};
show(byId("rank-order"), Object.keys(ORDERS).map((name) => el("option", {}, name)));
byId("rank-tools").oninput = () => drawPools(latestData.pools, true);
byId("explanation").onclick = ({ target }) => {
  if (target === byId("explanation") || target === byId("close")) byId("explanation").close();
};
document.onvisibilitychange = () => document.hidden || refresh();
setInterval(drawFreshness, 1000);
refresh();
