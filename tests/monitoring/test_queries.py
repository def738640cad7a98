"""Each alert fires for its fault and no other, and the dashboard's queries find data."""

import json
import math
from itertools import count

import pytest
from aiohttp import web
from ruamel.yaml import YAML

from adp_router.sim.emulator import Emulator
from tests.monitoring.promtool import MONITORING, Scrapes
from tests.support.hops import hop, without
from tests.support.mirrors import outcomes, until_ranks
from tests.support.paths import ROOT
from tests.support.publishers import Publisher, stored
from tests.support.routers import ids, running, through
from tests.support.split_stubs import NOTHING_HANDED, split_pool
from tests.support.stubs import Stub, usage
from tests.support.waiting import until

pytestmark = pytest.mark.monitoring

STREAM = {"max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}}
EMPTY_WHILE_WELL = {
    "Requests that did not complete",
    "Probe failures and fallbacks",
    "KV events that were not simply applied",
    "Retries and ejections",
}
OF_SPLIT_POOLS = {"Requests that were paired, or why not", "Times of a pair, p90"}
_starts = count()


def chatting(router, **fields):
    async def each_minute():
        prompt = ids(120, next(_starts))
        for _ in range(2):
            await router.complete(prompt, **fields)

    return each_minute


async def assert_firing(scrapes, *names):
    """The loop's lag depends on the machine, so it counts only where it is expected."""
    others = "" if "AdpLoopLags" in names else ', alertname!="AdpLoopLags"'
    firing = f'group by (alertname) (ALERTS{{alertstate="firing"{others}}})'
    await scrapes.assert_that({firing: [f'{{alertname="{name}"}}' for name in names]})


def dashboard_queries():
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", ()):
            query = target["expr"].replace("$job", ".*").replace("$pool", ".*").replace("$__rate_interval", "4m")
            yield panel["title"], query


async def test_a_sound_router_fills_the_dashboard_and_raises_no_alert(tmp_path):
    async with Emulator(ranks=2, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": "probe"}}) as router:
            await until(lambda: router.router.scheduler.telemetry.workers)
            scrapes = Scrapes(router, tmp_path)
            await scrapes.take(45, chatting(router, **STREAM))
            router.router.metrics.loop_lag("owner").observe(0)  # its own timer may not come round in these "minutes"
            await scrapes.take(1, chatting(router, **STREAM))
    await assert_firing(scrapes)
    empty = EMPTY_WHILE_WELL | OF_SPLIT_POOLS
    has_a_number = {f"group(({query}) >= 0)": [] if title in empty else ["{}"] for title, query in dashboard_queries()}
    await scrapes.assert_that(has_a_number)


async def test_a_split_pool_fills_its_panels_and_alerts_only_when_it_runs_whole_for_a_fault(tmp_path):
    async with split_pool() as (router, prefill, _):
        scrapes = Scrapes(router, tmp_path)
        await scrapes.take(6, chatting(router, **STREAM))
        queries = [query for title, query in dashboard_queries() if title in OF_SPLIT_POOLS]
        await scrapes.assert_that({f"group(({query}) >= 0)": ["{}"] for query in queries})
        await scrapes.take(13, chatting(router, n=2))
        assert await router.metric("adp_pairs_total", outcome="unsplittable")
        await assert_firing(scrapes)
        prefill.reply = NOTHING_HANDED
        await scrapes.take(13, chatting(router))
        await assert_firing(scrapes, "AdpRequestsRunWhole")


async def test_engines_that_go_down(tmp_path):
    async with Stub() as a, Stub() as b, running(a.url, b.url) as router:
        scrapes = Scrapes(router, tmp_path)
        await a.close()
        await until_ranks(router, "healthy", [False, True])
        await scrapes.take(12, chatting(router))
        await assert_firing(scrapes, "AdpRanksDown")
        await b.close()
        await until_ranks(router, "healthy", [False, False])
        await scrapes.take(8, chatting(router))
        await assert_firing(scrapes, "AdpRanksDown", "AdpPoolDown", "AdpRequestsFail")


@pytest.mark.parametrize("drained_at", ["front", "sidecar"])
async def test_a_drain_is_no_outage_and_hides_none(tmp_path, drained_at):
    async with Stub() as a, Stub() as b, running(a.url) as sidecar, running(through(sidecar), b.url) as front:
        scrapes = Scrapes(front, tmp_path)
        await {"front": front, "sidecar": sidecar}[drained_at].admin("/v1/ranks/a/0/drain", {})
        await until_ranks(front, "healthy", [False, True])
        await scrapes.take(12, chatting(front))
        await assert_firing(scrapes)
        await front.admin("/v1/ranks/b/0/drain", {})
        await scrapes.take(12)
        await assert_firing(scrapes)
        await b.close()
        await front.admin("/v1/ranks/b/0/resume", {})
        await until_ranks(front, "healthy", [False, False])
        await scrapes.take(12)
        await assert_firing(scrapes, "AdpRanksDown", "AdpPoolDown")


async def test_long_waits_do_not_alert_in_a_pool_that_keeps_being_suspended(tmp_path):
    async with Stub() as engine, running(engine.url, pool={"model": "emulated"}) as router:
        scrapes = Scrapes(router, tmp_path)

        async def wait_long():
            router.router.metrics.hold("emulated").observe(8)

        for action, minutes in [("drain", 1), ("resume", 3)] * 5:
            await router.admin(f"/v1/ranks/a/0/{action}", {})
            await scrapes.take(minutes, wait_long)
        await assert_firing(scrapes)
        await scrapes.take(15, wait_long)
        await assert_firing(scrapes, "AdpRequestsWait")


@pytest.mark.parametrize("name", ["replica", "split"])
async def test_each_query_of_the_autoscaler_gives_one_number(tmp_path, name):
    scalers = YAML(typ="safe").load_all(ROOT / f"configs/kubernetes/autoscaling/{name}.yaml")
    queries = [scaler["spec"]["triggers"][0]["metadata"]["query"] for scaler in scalers]
    pool = {"model": "Qwen/Qwen3-30B-A3B"}
    async with Stub() as engine, running(engine.url, pool=pool) as whole, split_pool(pool=pool) as (split, _, _):
        router = split if name == "split" else whole
        scrapes = Scrapes(router, tmp_path, namespace="adp-router", job="adp-front")
        await scrapes.take(2, chatting(router, **pool))
    await scrapes.assert_that({f"count({query} > 0)": ["{}"] for query in queries})


async def test_the_manuals_query_gives_a_tenants_tokens_from_its_first_request_on(tmp_path):
    query = (ROOT / "docs/guides/security.md").read_text().partition("```promql")[2].partition("```")[0]
    tenants = {"secret": "s" * 32, "keys": [{"name": "acme", "api_key": "key"}]}
    async with Stub({"usage": usage(100)}) as engine, running(engine.url, tenants=tenants) as router:
        scrapes = Scrapes(router, tmp_path)
        await scrapes.take(1)
        await router.complete("rivers", {"x-api-key": "key"})
        await until(lambda: router.lines)
        await scrapes.take(2)
    await scrapes.assert_that({f"({query} > 0) == bool 100": ['{pool="*", kind="prompt", basis="reported"}']})


@pytest.mark.parametrize(("status", "alerts"), [(400, []), (500, ["AdpRequestsFail"])])
async def test_only_the_engines_own_errors_are_failures(tmp_path, status, alerts):
    async def refuse(request):
        return web.json_response({"error": "no"}, status=status)

    async with Stub(refuse) as engine, running(engine.url) as router:
        scrapes = Scrapes(router, tmp_path)
        await scrapes.take(12, chatting(router))
    await assert_firing(scrapes, *alerts)


async def test_a_probe_that_answers_nonsense(tmp_path):
    async with Stub(routes={"/v1/probe": {"ranks": 3}}) as engine:
        async with running({"url": engine.url, "cache": {"source": "probe"}}) as router:
            scrapes = Scrapes(router, tmp_path)
            await scrapes.take(13, chatting(router))
    await assert_firing(scrapes, "AdpProbesFail")


async def test_prompts_that_cannot_be_read(tmp_path):
    async with Stub() as engine, running(engine.url) as router:
        scrapes = Scrapes(router, tmp_path)
        await scrapes.take(13, lambda: router.complete({"of": "another kind"}))
    await assert_firing(scrapes, "AdpFallbacks")


async def test_predictions_that_are_wrong(tmp_path):
    async with Emulator(ranks=2, speed=math.inf) as engine, hop(engine.url, body=without("cache_salt")) as faulty:
        async with running({"url": faulty.url, "cache": {"url": engine.url}}) as router:
            scrapes = Scrapes(router, tmp_path)
            await scrapes.take(30, lambda: router.complete(ids(120), cache_salt=f"salt-{next(_starts)}"))
    await assert_firing(scrapes, "AdpPredictionsDrift")


async def test_events_that_keep_being_lost(tmp_path):
    async with Stub() as engine, Publisher(replay=False) as rank:
        async with running({"url": engine.url, "cache": rank.cache}) as router:
            await rank.subscribed()
            scrapes = Scrapes(router, tmp_path)
            await rank.publish(stored(ids(17)))
            await until(lambda: outcomes(router, "applied"))

            async def lose_one():
                gaps = await outcomes(router, "gap")
                await rank.publish(stored(ids(17, next(_starts))), lost=True)
                await rank.publish(stored(ids(17, next(_starts))))

                async def is_noticed():
                    return await outcomes(router, "gap") > gaps

                await until(is_noticed)

            await scrapes.take(2)
            await scrapes.take(1, lose_one)
            await assert_firing(scrapes)
            await scrapes.take(3, lose_one)
    await assert_firing(scrapes, "AdpEventGaps")


async def test_a_mirror_that_is_too_small(tmp_path):
    async with Stub() as engine, running(engine.url, limits={"mirror_memory": "1KiB"}) as router:
        scrapes = Scrapes(router, tmp_path)
        await scrapes.take(45, chatting(router))
    await assert_firing(scrapes, "AdpMirrorFull")


def lag(router):
    for _ in range(1000):
        router.metrics.loop_lag("owner").observe(0.2)


def ignore_pin(router):
    (pool,) = router.scheduler.pools
    pool.audit._ignoring_pin.update(pool.fleet.endpoints)


@pytest.mark.parametrize(
    ("alert", "provoke"),
    [
        ("AdpLoopLags", lag),
        ("AdpRequestsWait", lambda router: router.metrics.hold("default").observe(8)),
        ("AdpBuffersFull", lambda router: router.scheduler.telemetry.worker_reported(9, 0, 0, 2**30)),
        ("AdpReloadRefused", lambda router: router.scheduler.telemetry.reloaded(was_refused=True)),
        ("AdpPinIgnored", ignore_pin),
    ],
)
async def test_troubles_that_the_router_is_told_of(tmp_path, alert, provoke):
    async with Stub() as engine, running(engine.url) as router:

        async def each_minute():
            provoke(router.router)

        scrapes = Scrapes(router, tmp_path)
        await scrapes.take(20, each_minute)
    await assert_firing(scrapes, alert)
