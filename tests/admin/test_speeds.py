"""Each rank's time to the first token and its slowness, and what the page makes of a p99 that rises."""

import asyncio

import pytest
from aiohttp import web

from tests.support.pages import page_data, step, step_after, taking
from tests.support.routers import configuration, ids, load, running, through
from tests.support.split_stubs import split_pool
from tests.support.stubs import SSE, Stub, never
from tests.support.waiting import Clock, until

pytestmark = pytest.mark.usefixtures("by_hand")


async def streams(router, count, length=65):
    sent = len(router.lines)
    for start in range(sent, sent + count):
        await router.complete(ids(length, start), stream=True)
    await until(lambda: len(router.lines) == sent + count)


async def test_a_slow_rank_shows_in_its_fields_and_metrics_and_its_times_last_a_minute():
    clock = Clock()
    async with Stub(taking(clock, [0.125, 1].__getitem__)) as stub:
        async with running({"url": stub.url, "ranks": 2}, pool={"policy": "round-robin"}, clock=clock) as router:
            await streams(router, 60)
            fast, slow = (await router.ranks()).values()
            times = [(rank["ttft_streams"], rank["ttft_median_s"], rank["ttft_p95_s"]) for rank in (fast, slow)]
            assert times == [(30, 0.125, 0.125), (30, 1, 1)]
            assert slow["prefill_slowness"] > 1.5 > fast["prefill_slowness"] == 1
            assert await router.metric("adp_rank_slowness", rank="a/1", phase="prefill") == slow["prefill_slowness"]
            clock.now_s += 61
            assert [rank["ttft_median_s"] for rank in (await router.ranks()).values()] == [None, None]
            assert [await router.metric(f"adp_rank_ttft_seconds_{part}", rank="a/0") for part in ("count", "sum")] == [
                30,
                3.75,
            ]
            (standout,) = (await page_data(router))["pools"][0]["standouts"]
            assert (standout["rank"], "as of 62 s ago" in standout["sentence"]) == ("a/1", True)


async def test_a_ranks_time_counts_while_the_stream_runs_and_the_times_of_a_rank_that_is_gone_are_dropped():
    async def begin(request):
        await (response := web.StreamResponse(headers=SSE)).prepare(request)
        await response.write(b'data: {"choices": [{"text": "ok"}]}\n\n')
        await never(request)

    async with Stub(begin) as stub, running(stub.url) as router:
        (rank,) = router.router.scheduler.pools[0].fleet.ranks
        first_tokens = router.router.scheduler.telemetry.history.first_tokens
        reply = asyncio.create_task(router.complete(ids(20), stream=True))
        await until(lambda: router.metric("adp_rank_ttft_seconds_count"))
        reply.cancel()
        await router.router.reload(load(configuration({"name": "new", "url": stub.url})))
        assert first_tokens.totals(rank)[0] == 1
        step(router)
        assert first_tokens.totals(rank)[0] == 0


async def test_each_leg_of_a_pair_is_timed_on_its_own_rank_and_is_compared_within_its_role():
    clock = Clock()
    async with split_pool(ranks=1, clock=clock) as (router, prefill, _):
        handed = prefill.reply

        async def slowly(request):
            clock.now_s += 1
            return web.json_response(handed)

        prefill.reply = slowly
        await streams(router, 6)
        assert [rank["ttft_median_s"] for rank in (await router.ranks()).values()] == [1, 0]
        standouts = (await page_data(router))["pools"][0]["standouts"]
    assert not any("first tokens" in one["sentence"] for one in standouts)


@pytest.mark.parametrize(("arms", "named"), [([], ["a/0"]), ([{"name": "new", "share": 0.1, "endpoints": ["b"]}], [])])
async def test_a_rank_is_not_overloaded_against_those_of_another_arm(arms, named):
    async with Stub() as stub, running(stub.url, stub.url, pool={"arms": arms}, trust_client_pins=True) as router:
        stub.gate.clear()
        replies = asyncio.gather(*(router.complete(ids(20), {"x-data-parallel-rank": "a/0"}) for _ in range(9)))
        await until(lambda: stub.active == 9)
        assert [one["rank"] for one in (await page_data(router))["pools"][0]["standouts"]] == named
        stub.gate.set()
        await replies


async def test_a_wait_in_the_router_is_named_as_the_cause_and_is_not_the_ranks():
    clock, policy = Clock(), {"preset": "round-robin", "max_active": 1}
    async with Stub(taking(clock, lambda rank: 0.125)) as stub:
        async with running(stub.url, pool={"policy": policy}, clock=clock) as router:
            await streams(router, 12)
            step(router, 20)
            stub.gate.clear()
            burst = asyncio.gather(*(router.complete(ids(65), stream=True) for _ in range(12)))
            await until(lambda: len(router.router.scheduler.pools[0].dispatcher.waiting) == 11)
            stub.gate.set()
            await burst
            await step_after(router, 24)
            (warning,) = (await page_data(router))["warnings"]
            assert (await router.ranks())["a/0"]["ttft_p95_s"] == 0.125
    assert "rose from 125 ms to 1.5 s. Requests wait in the router: the p99 of that rose from 0 ms to 1.4 s." in warning
    assert "ran on" not in warning


@pytest.mark.parametrize(
    ("seconds", "cached_tokens", "length", "cause"),
    [
        (1, 0, 65, "The hit rate fell from 98% to 0%."),
        (1, 640, 650, "The mean prompt grew from 65 to 650 tokens."),
        (0.2, 0, 65, None),
    ],
)
async def test_a_rise_on_all_ranks_is_put_down_to_what_has_changed(seconds, cached_tokens, length, cause):
    clock, now = Clock(), [0.125, 64]
    async with Stub(taking(clock, lambda rank: now[0], lambda: now[1])) as stub:
        async with running({"url": stub.url, "ranks": 2}, pool={"policy": "round-robin"}, clock=clock) as router:
            await streams(router, 12)
            step(router, 20)
            now[:] = seconds, cached_tokens
            await streams(router, 12, length)
            step(router)
            rises = [text for text in (await page_data(router))["warnings"] if "p99" in text]
    assert [f"rose from 125 ms to 1.0 s. {cause}" in text for text in rises] == ([True] if cause else [])


async def test_load_is_kept_fresh_on_a_stream_but_by_json_only_while_the_page_is_open():
    async def probe(request):
        calls.append(request)
        return web.json_response({"ranks": [{"rank": 0, "matched_tokens": 0, "active_requests": 4}]})

    async def have_ages(*wanted):
        return tuple(rank["load_age_s"] for rank in (await front.ranks()).values()) == wanted

    clock, calls = Clock(), []
    async with Stub(routes={"/v1/probe": probe}) as stub, running(stub.url) as sidecar:
        endpoints = through(sidecar), {"url": stub.url, "cache": {"source": "probe"}}
        async with running(*endpoints, pool={"model": "emulated"}, clock=clock) as front:
            await until(lambda: have_ages(0, None))
            clock.now_s += 10
            await until(lambda: have_ages(0, None))
            assert not calls
            await page_data(front)
            await until(lambda: have_ages(0, 0))
            assert await front.metric("adp_rank_other_requests") == 4
