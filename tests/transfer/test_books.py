"""What the audit, the recorder and experiments make of a pair."""

import json
import math
from contextlib import asynccontextmanager

import pytest

from adp_router.sim.emulator import Emulator
from tests.support.routers import ids, running
from tests.support.split_pools import answered, each_protocol, last_line, ranks_of, split


@asynccontextmanager
async def emulated_pair():
    async with (
        Emulator(role="prefill", ranks=2, speed=math.inf) as prefill,
        Emulator(role="decode", ranks=2, speed=math.inf) as decode,
    ):
        endpoints = [
            {"name": one.role, "url": one.url, "role": one.role, "cache": {"source": "probe"}}
            for one in (prefill, decode)
        ]
        async with running(*endpoints, pool={"transfer": {"conditional": False}}) as router:
            yield router, prefill


async def test_the_audit_judges_the_prefill_rank_by_its_own_count_and_never_a_decode_rank():
    async with emulated_pair() as (router, prefill):
        cold, warm = [await router.complete(ids(length), max_tokens=8) for length in (200, 260)]
        await router.call("POST", prefill.url + "/reset_prefix_cache")
        reset = await router.complete(ids(260), max_tokens=8)
        assert [(reply.matched, reply.cached) for reply in (cold, warm, reset)] == [(0, 0), (192, 192), (0, 0)]
        alone = await router.call("POST", prefill.url + "/v1/completions", {"prompt": ids(260), "max_tokens": 8})
        assert warm.json["choices"] == reset.json["choices"] == alone.json["choices"]
        await last_line(router, 3)
        on_prefill = [
            await router.metric("adp_predictions_total", rank=f"prefill/{at}", outcome="exact") for at in (0, 1)
        ]
        assert sum(on_prefill) == await router.metric("adp_predictions_total") == 3
        assert await router.metric("adp_prompt_tokens_total") == 720


@each_protocol
@pytest.mark.parametrize("sidecars", [None, "told"])
async def test_each_router_audits_a_pair_once(protocol, sidecars):
    async with split(protocol, sidecars=sidecars) as (router, _):
        await answered(router, ids(40))
        await last_line(router)
        assert await router.metric("adp_cached_tokens_total") == 16
        assert await router.metric("adp_cached_tokens_total", rank="p0/0") == 16
        for of_decode in router.sidecars[1:]:
            await last_line(of_decode)
            assert await of_decode.metric("adp_cached_tokens_total") == 0


@each_protocol
async def test_the_recorder_writes_one_line_for_a_pair(protocol, tmp_path):
    async with split(protocol, record={"file": str(tmp_path / "trace.jsonl")}) as (router, _):
        await answered(router, ids(40))
        await answered(router, ids(50), stream=True, stream_options={"include_usage": True})
    _, *lines = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())
    assert [(line["input_length"], line["output_length"]) for line in lines] == [(40, 2), (50, 2)]


@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
@pytest.mark.parametrize("canaries", [["p1"], ["d1"], ["p1", "d1"], ["b0"]], ids=" and ".join)
async def test_an_arm_serves_the_legs_for_which_it_has_ranks(protocol, canaries):
    arms = [{"name": "canary", "share": 0.5, "endpoints": canaries}]
    async with split(protocol, 2, 2, both=canaries.count("b0"), pool={"arms": arms}) as (router, _):
        for count in range(1, 33):
            reply = await answered(router, headers={"x-session-id": f"chat-{count}"})
            used = {rank[:2] for rank in ranks_of(reply) if rank}
            is_canary = (await last_line(router, count))["arm"] == "canary"
            assert used & set(canaries) == (set(canaries) if is_canary else set())
        assert {line["arm"] for line in router.lines} == {"canary", "control"}
        assert await router.metric("adp_arm_requests_total", outcome="served") == 32


async def test_a_pair_is_diverted_if_either_leg_leaves_its_arm():
    arms = [{"name": "canary", "share": 0.5, "endpoints": ["p1", "d1"]}]
    async with split("nixl", 2, 2, pool={"arms": arms}) as (router, _):
        await router.admin("/v1/ranks/p1/0/drain", {})
        for count in range(32):
            await answered(router, headers={"x-session-id": f"chat-{count}"})
        await last_line(router, 32)
        assert await router.metric("adp_arm_requests_total", arm="canary", outcome="diverted") > 0
        assert await router.metric("adp_arm_requests_total", arm="canary", outcome="served") == 0
