"""Each kind of reuse changes a decision, over sockets."""

import json
import math
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest
from aiohttp import web

from adp_router.probe import frames
from adp_router.proxy.worker import SetupError
from adp_router.reuse.chunks import ChunkDirectory
from adp_router.sim.emulator import Emulator
from adp_router.sim.model import ReuseSpec
from tests.support.arrays import b64
from tests.support.mirrors import until_ranks
from tests.support.publishers import Publisher, hashes, removed, stored
from tests.support.routers import configuration, ids, load, running, through
from tests.support.stubs import Stub, usage
from tests.support.waiting import until

PROMPT = ids(9000)
LAYERS = {"model": "emulated", "layers": {"total": 32}}
FIRST, SECOND = [*range(1000, 2024)], [*range(5000, 6024)]
SWAPPED = [7, 7, 7, *SECOND, *FIRST, 8]


def attention(tokens):
    return stored(tokens, group_idx=0, kv_cache_spec_kind="full_attention")


def states(*ends):
    names = [hashes(PROMPT[:end])[-1] for end in ends]
    return stored([], block_hashes=names, group_idx=1, kv_cache_spec_kind="mamba")


def offloaded(tokens, medium):
    return stored([], block_hashes=hashes(tokens), block_size=0, medium=medium)


async def seen(router, field, prompt=PROMPT, route="/v1/explain", **fields):
    ranks = (await router.admin(route, {"model": "emulated", "prompt": prompt, **fields})).json["ranks"]
    return [rank.get(field, 0) for rank in ranks]


async def shows(router, field, wanted, prompt=PROMPT):
    async def does():
        return await seen(router, field, prompt) == wanted

    await until(does)


@asynccontextmanager
async def mirrored(**settings):
    """A router with the endpoints a and b, whose events the test publishes."""
    async with Stub() as engine, Publisher() as a, Publisher() as b:
        endpoints = ({"url": engine.url, "cache": events.cache} for events in (a, b))
        async with running(*endpoints, **{"pool": {"model": "emulated"}} | settings) as router:
            await a.subscribed()
            await b.subscribed()
            yield router, a, b


def emulated(ranks=2, **options):
    return Emulator(ranks=ranks, speed=math.inf, **options)


def pinned(rank):
    return {"X-data-parallel-rank": str(rank)}


async def test_a_short_match_with_a_state_is_chosen_over_a_long_one_without():
    async with mirrored() as (router, a, b):
        await a.publish(attention(PROMPT[:8192]))
        await b.publish(attention(PROMPT[:4096]))
        await shows(router, "matched_tokens", [8192, 4096])
        assert (await router.complete(PROMPT)).rank == "a/0"
        await a.publish(states())
        await b.publish(states(4096))
        await shows(router, "matched_tokens", [0, 4096])
        reply = await router.complete(PROMPT)
        decision = (await router.admin(f"/v1/decisions/{reply.headers['x-request-id']}")).json
    assert (reply.rank, reply.matched) == ("b/0", 4096)
    assert [rank["branch_tokens"] for rank in decision["ranks"]] == [8192, 0]


async def test_a_pool_counts_popularity_in_full_again_when_its_hybrid_ranks_are_replaced():
    async with mirrored() as (router, a, _), Stub() as plain:
        popularity = router.router.scheduler.pools[0].dispatcher._popularity
        await a.publish(attention(PROMPT[:64]), states(32))
        await shows(router, "matched_tokens", [32, 0])
        await router.complete(PROMPT)
        assert popularity.is_hybrid
        await router.router.reload(load(configuration(plain.url, pool={"model": "emulated"})))
        assert (await router.complete(PROMPT)).status == 200
        assert not popularity.is_hybrid


async def test_a_window_counts_until_one_of_its_own_blocks_goes():
    window = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 128}
    async with mirrored() as (router, a, b):
        for events, length in ((a, 1024), (b, 512)):
            await events.publish(attention(PROMPT[:length]), stored(PROMPT[:length], **window))
        await a.publish(removed(PROMPT[:896], group_idx=1))
        await until(lambda: router.metric("adp_kv_events_total", rank="a/0"))
        await shows(router, "matched_tokens", [1024, 512])
        await a.publish(removed(PROMPT[:912], skip=56, group_idx=1))
        await shows(router, "matched_tokens", [0, 512])
        assert (await router.complete(PROMPT)).rank == "b/0"


async def test_a_snapshot_is_kept_of_neither_a_hybrid_rank_nor_one_that_has_gone(tmp_path):
    snapshots = {"folder": str(tmp_path), "interval": "20ms"}
    async with mirrored(snapshots=snapshots) as (router, a, b):
        await a.publish(attention(PROMPT[:64]), states(32))
        await shows(router, "matched_tokens", [32, 0])
        await b.publish(attention(PROMPT[:64]))
        saved = await until(lambda: list(tmp_path.glob("*.mirror")))
        assert [path.name[0] for path in saved] == ["b"]
        kept = {"url": router.router.config.pools[0].endpoints[0].url, "cache": a.cache}
        await router.router.reload(load(configuration(kept, pool={"model": "emulated"}, snapshots=snapshots)))
        await until(lambda: not list(tmp_path.glob("*.mirror")))


async def test_an_emptied_cache_loses_its_states_but_not_what_it_offloaded():
    cleared = {"type": "AllBlocksCleared"}
    async with mirrored() as (router, a, b):
        await until_ranks(router, "connected", [True, True])  # a replayed flush takes the other tiers with it
        await a.publish(attention(PROMPT[:64]), states(64), cleared, attention(PROMPT[:64]), states(32))
        await b.publish(attention(PROMPT[:64]), offloaded(PROMPT[:64], "CPU"), cleared)
        await shows(router, "matched_tokens", [32, 0])
        await shows(router, "cpu_tokens", [0, 64])
        await b.close()
        await b.start()
        await b.subscribed()
        await b.publish(attention(ids(16, 2)))
        await shows(router, "cpu_tokens", [0, 0])


@pytest.mark.parametrize("source", ["events", "probe", "learned"])
async def test_the_hits_of_emulated_hybrid_ranks_are_predicted(source):
    opening = ids(2000)
    prompts = [[*opening, *ids(200, number)] for number in (2, 3, 4)] + [[*opening[:1000], *ids(50, 5)]]
    async with emulated(1, reuse=ReuseSpec(states=16), events_port=0, replay_port=0) as engine:
        cache = {
            "events": {"address": engine.events_address, "replay": engine.replay_address},
            "probe": {"source": "probe"},
            "learned": {"source": "learned", "states": {"align_tokens": 16}},
        }[source]
        async with running({"url": engine.url, "cache": cache}, pool={"model": "emulated"}) as router:
            await until(lambda: source != "events" or engine.subscribers[0])
            replies = []
            for prompt in prompts:
                replies.append(await router.complete(prompt))
                await shows(router, "matched_tokens", [(len(prompt) - 1) // 16 * 16], prompt)
    assert [(reply.matched, reply.cached) for reply in replies] == [(0, 0), (0, 0), (2000, 2000), (0, 0)]


async def test_a_predicted_state_that_the_engine_lacks_is_dropped():
    async with emulated(1, reuse=ReuseSpec(states=16)) as engine:
        cache = {"source": "learned", "states": {"align_tokens": 16, "interval_tokens": 512}}
        async with running({"url": engine.url, "cache": cache}, pool={"model": "emulated"}) as router:
            await router.complete(PROMPT[:2000])
            wrong = await router.complete([*PROMPT[:1100], *ids(20, 2)])
            await until(router.is_idle)
            assert (wrong.matched, wrong.cached) == (1024, 0)
            assert await seen(router, "matched_tokens", [*PROMPT[:1100], *ids(20, 3)]) == [1088]


@pytest.mark.parametrize(
    ("medium", "field", "rates", "chosen"),
    [
        ("CPU", "cpu_tokens", {}, "b/0"),
        ("STORAGE", "disk_tokens", {}, "b/0"),
        ("STORAGE", "disk_tokens", {"disk_tokens_per_s": 1000}, "a/0"),
    ],
)
async def test_an_offloaded_prefix_is_chosen_if_loading_it_is_faster(medium, field, rates, chosen):
    held = PROMPT[:8192]
    async with mirrored(pool={"model": "emulated", "tiers": rates}) as (router, a, b):
        await a.publish(attention(PROMPT[:2048]))
        await b.publish(attention(held), offloaded(held, medium), removed(held, group_idx=0))
        await shows(router, field, [0, 8192])
        await shows(router, "matched_tokens", [2048, 0])
        assert await seen(router, field, cache_salt="other") == [0, 0]
        assert (await router.complete(PROMPT)).rank == chosen
        await b.publish(removed(held, skip=16, medium=medium))
        await shows(router, field, [0, 256])


async def test_larger_offloaded_blocks_are_named_by_their_last_and_remote_ones_do_not_count():
    held = PROMPT[:256]
    async with Stub() as engine, Publisher() as events:
        endpoint = {"url": engine.url, "cache": events.cache | {"offload_block_size": 64}}
        async with running(endpoint, pool={"model": "emulated"}) as router:
            await events.subscribed()
            near = offloaded(held, "CPU") | {"block_hashes": hashes(held)[3:12:4]}
            far = offloaded(held, "STORAGE") | {"locality": "REMOTE"}
            await events.publish(attention(held), near, far, removed(held, skip=1, group_idx=0))
            await shows(router, "cpu_tokens", [192 - 16])
            assert await seen(router, "disk_tokens") == [0]


@pytest.mark.parametrize("path", ["events", "probe", "sidecar"])
async def test_emulated_ranks_load_what_they_evicted_and_the_audit_takes_no_offence(path):
    prompts = [ids(1000, number) for number in range(40)]
    async with emulated(cache_blocks=64, reuse=ReuseSpec(cpu_blocks=4096), events_port=0, replay_port=0) as engine:
        cache = {"source": "probe"} if path == "probe" else {"address": engine.events_address}
        endpoint, pool = {"url": engine.url, "ranks": 2, "cache": cache}, {"model": "emulated", "policy": "lmetric"}
        pool["tiers"] = {"cpu_tokens_per_s": 1e12}  # these ranks take no time to prefill either
        async with running(endpoint, pool=pool) as near:
            endpoint = through(near)
            async with running(endpoint, pool=pool) as front:
                router = front if path == "sidecar" else near
                await until(lambda: path == "probe" or all(engine.subscribers))
                first = [await router.complete(prompt) for prompt in prompts]
                await shows(
                    router, "cpu_tokens", [992 * (rank == first[0].rank) for rank in ("a/0", "a/1")], prompts[0]
                )
                again = [await router.complete(prompt) for prompt in prompts[:24][::-1]]
                assert (await front.ranks())["a/0"]["connected"] == (path != "probe")
                assert await router.metric("adp_predictions_total", outcome="under") == 0
                assert await router.metric("adp_audit_drift") == 0
    assert [reply.rank for reply in again] == [reply.rank for reply in first[:24][::-1]]
    assert {reply.cached for reply in again} == {992}


async def test_a_probe_cannot_claim_more_than_the_prompt_or_speak_for_other_ranks():
    def probing(*ranks):
        return Stub(routes={"/v1/probe": {"ranks": [{"matched_tokens": 0, **rank} for rank in ranks]}})

    async with (
        probing({"rank": 0, "cpu_tokens": 2**40, "moved_tokens": 2**40}, {"rank": 1, "cpu_tokens": 5}) as a,
        probing({"rank": 0, "layer_tokens": None}) as b,
        probing({"rank": 0, "disk_tokens": -1}) as c,
        running(*({"url": one.url, "ranks": 1, "cache": {"source": "probe"}} for one in (a, b, c))) as router,
    ):
        assert await seen(router, "cpu_tokens") == [9000, 0, 0]
        assert await seen(router, "credited_tokens") == [8999, 0, 0]
        assert await router.metric("adp_probe_failures_total", endpoint="c", reason="bad_reply")


def test_a_frame_of_reuse_may_have_later_fields_but_not_fewer():
    def read(fields):
        ((_, payload),) = frames.Splitter().feed(frames.write_reuse(7, np.arange(2 * fields).reshape(fields, 2)))
        ticket, reuse = frames.read_reuse(payload)
        return ticket, reuse[:, 1].tolist()

    assert read(5) == read(6) == (7, [1, 3, 5, 7, 9])
    with pytest.raises(frames.FrameError):
        read(4)


def checkpoint(rank, layers, tokens=PROMPT[:8000], **fields):
    return {"rank": rank, "model": "emulated", "layers": layers, "tokens_b64": b64(tokens), **fields}


def chunks(rank, tokens=(*FIRST, *SECOND), **fields):
    return {"rank": rank, "model": "emulated", "tokens_b64": b64(tokens), **fields}


async def test_a_layer_checkpoint_draws_the_request_until_it_is_withdrawn_or_invalid():
    async with emulated() as engine:
        endpoint = {"url": engine.url, "ranks": 2, "cache": {"source": "probe"}}
        async with running(endpoint, pool=LAYERS, trust_client_pins=True) as router:
            await router.complete(PROMPT[:1025], pinned(0))
            for body in (checkpoint("a/1", 2), checkpoint("a/1", 16), checkpoint("a/0", 30, arch_version=1)):
                assert (await router.admin("/v1/layers", body)).json == {"published": 1}
            query = {"model": "emulated", "total_layers": 32, "tokens_b64": b64(PROMPT)}
            found = (await router.admin("/v1/layers/lookup", query)).json
            assert found == {"checkpoints": [{"rank": "a/1", "layers": 16, "tokens": 8000}]}
            assert await router.metric("adp_published_entries", kind="layers") == 3
            assert await seen(router, "credited_tokens") == [0, 4000]
            assert (await router.admin("/v1/layers/withdraw", checkpoint("a/1", 16))).json == {"removed": 1}
            assert (await router.admin("/v1/explain", {"prompt": PROMPT})).json["chosen"] == "a/0"
            await router.admin("/v1/layers", checkpoint("a/1", 16))
            assert (await router.complete(PROMPT)).rank == "a/1"
            assert (await router.admin("/v1/layers/invalidate", {"model": "emulated"})).json == {"removed": 3}


async def test_a_checkpoint_that_is_used_outlives_a_newer_one():
    async with Stub() as engine, running(engine.url, pool=LAYERS, limits={"layer_checkpoints": 2}) as router:
        prompts = [ids(100, number) for number in range(3)]
        for prompt in prompts[:2]:
            await router.admin("/v1/layers", checkpoint("a/0", 16, prompt[:64]))
        await router.complete(prompts[0])
        await router.admin("/v1/layers", checkpoint("a/0", 16, prompts[2][:64]))
        assert await seen(router, "layer_tokens", prompts[1]) == [0]
        assert await router.metric("adp_published_evictions_total", kind="layers") == 1


@pytest.mark.parametrize(("blends", "chosen"), [(True, "b/0"), (False, "a/0")])
async def test_swapped_documents_draw_a_request_only_to_an_endpoint_that_blends(blends, chosen):
    key = {"model_name": "/models/m", "kv_rank": 1 << 24}
    tokens = [*FIRST, *SECOND]
    entries = [
        {"key": key | {"chunk_hash_hex": f"{at:08x}"}, "token_ids": tokens[at : at + 256], "token_offset": at}
        for at in range(0, 2048, 256)
    ]
    event = {"instance_id": "b", "incarnation": 1, "seq": 1, "event_type": "store", "tier": "l1", "backend": "dram"}
    async with emulated(1) as a, emulated(1) as b:
        probed = {"cache": {"source": "probe"}}
        endpoints = {"url": a.url, "blend": True, **probed}, {"url": b.url, "blend": blends, **probed}
        settings = {"pool": {"model": "emulated", "lmcache_model": "/models/m"}, "lmcache": {"listen": "127.0.0.1:0"}}
        async with running(*endpoints, **settings) as router:
            await router.call("POST", a.url + "/v1/completions", {"prompt": SWAPPED[:200]})
            body = {"batches": [event | {"entries": entries}]}
            assert (await router.call("POST", router.router.lmcache_url + "/events", body)).json["applied"] == 1
            assert await seen(router, "moved_tokens", SWAPPED) == [0, 2048 * blends]
            assert await seen(router, "moved_tokens", SWAPPED, cache_salt="red") == [0, 0]
            assert (await router.complete(SWAPPED)).rank == chosen


@pytest.mark.parametrize(
    ("spec", "second", "field", "tokens"),
    [
        (ReuseSpec(blend_blocks=1024), SWAPPED, "moved_tokens", 2048),
        (ReuseSpec(layer_blocks=1024), [*FIRST, *SECOND, 8], "layer_tokens", 1024),
    ],
)
async def test_emulated_ranks_report_and_reuse_their_chunks_and_layers(spec, second, field, tokens):
    async with emulated(cache_blocks=140, reuse=spec) as engine:
        endpoint = {"url": engine.url, "ranks": 2, "cache": {"source": "probe"}}
        async with running(endpoint, trust_client_pins=True) as router:
            for prompt, rank in (([*FIRST, *SECOND, 9], 1), (ids(2240), 1), (second[:100], 0)):
                await router.complete(prompt, pinned(rank))
            assert (await seen(router, field, second))[1] == tokens
            assert await seen(router, field, second, cache_salt="red") == [0, 0]
            reply = await router.complete(second)
    assert (reply.rank, reply.matched) == ("a/1", 0)
    assert tokens * 0.8 < reply.cached <= tokens


async def test_chunks_are_searched_for_once_and_while_the_probe_is_out(monkeypatch):
    async def probe(request):
        await until(lambda: searches)
        return web.json_response({"ranks": [{"rank": 0, "matched_tokens": 1024}]})

    searches, search = [], ChunkDirectory.search
    monkeypatch.setattr(ChunkDirectory, "search", lambda *given: searches.append(given) or search(*given))
    async with Stub(routes={"/v1/probe": probe}) as engine:
        async with running({"url": engine.url, "blend": True, "cache": {"source": "probe"}}) as router:
            await router.admin("/v1/chunks", chunks("a/0"))
            assert await seen(router, "moved_tokens", SWAPPED) == [1024]
    assert len(searches) == 1


async def test_what_ranks_publish_to_a_sidecar_reaches_its_front_by_stream_and_by_json():
    async with Stub() as engine, running({"url": engine.url, "ranks": 2, "blend": True}, pool=LAYERS) as sidecar:
        await sidecar.admin("/v1/chunks", chunks("a/1"))
        await sidecar.admin("/v1/layers", checkpoint("a/0", 8, SWAPPED[:400]))
        answer = (await sidecar.admin("/v1/probe", {"model": "emulated", "tokens_b64": b64(SWAPPED)})).json
        assert [(rank["layer_tokens"], rank["moved_tokens"]) for rank in answer["ranks"]] == [(100, 0), (0, 2048)]
        endpoint = through(sidecar)
        async with running(engine.url, endpoint, pool={"model": "emulated"}) as front:
            assert (await front.ranks())["b/0"]["connected"]
            assert await seen(front, "layer_tokens", SWAPPED) == [0, 100, 0]
            assert await seen(front, "moved_tokens", SWAPPED) == [0, 0, 2048]
            assert (await front.complete(SWAPPED)).rank == "b/1"
            assert (await sidecar.admin("/v1/chunks/withdraw", chunks("a/1"))).json == {"removed": 8}


async def test_no_credit_crosses_tenants():
    tenants = {"secret": "s" * 32, "keys": [{"name": name, "api_key": name} for name in ("red", "blue")]}
    async with Stub() as engine:
        async with running({"url": engine.url, "ranks": 2, "blend": True}, pool=LAYERS, tenants=tenants) as router:
            await router.complete(ids(20), {"authorization": "Bearer red"})
            salt = engine.seen[-1].json["cache_salt"]
            for rank, scope in (("a/0", {}), ("a/1", {"cache_salt": salt})):
                await router.admin("/v1/chunks", chunks(rank, **scope))
                await router.admin("/v1/layers", checkpoint(rank, 16, SWAPPED[:400], **scope))
            for field, tokens in (("moved_tokens", 2048), ("layer_tokens", 200)):
                assert await seen(router, field, SWAPPED, "/v1/explain?tenant=red") == [0, tokens]
                assert await seen(router, field, SWAPPED, "/v1/explain?tenant=blue") == [0, 0]
                assert await seen(router, field, SWAPPED, "/v1/explain?tenant=blue", cache_salt=salt) == [0, 0]


async def test_bad_publications_are_refused_and_change_nothing():
    tokens = {"peer": ["peer"], "read": ["reader"], "admin": ["root"]}
    async with Stub() as engine:
        endpoints = {"url": engine.url, "blend": True}, engine.url
        pool = LAYERS | {"adapters": ["tuned"]}
        async with running(*endpoints, pool=pool, admin={"tokens": tokens}, limits={"layer_memory": "8KiB"}) as router:
            for route, body in [
                ("/v1/layers", checkpoint("a/0", 8)),
                ("/v1/layers", checkpoint("z/0", 8, [1])),
                ("/v1/layers", checkpoint("a/0", 8, [1], model="tuned")),
                ("/v1/layers/lookup", b"{"),
                ("/v1/layers/invalidate", {}),
                ("/v1/chunks", chunks("b/0")),
                ("/v1/chunks", chunks("a/0", model="other")),
                ("/v1/chunks/withdraw", chunks("a/0", salt="misspelt")),
            ]:
                reply = await router.admin(route, body, {"authorization": "Bearer peer"})
                assert (reply.status, reply.error_code) == (422, "invalid_body"), body
            assert (await router.admin("/v1/chunks", chunks("a/0"), {"authorization": "Bearer reader"})).status == 403
            assert await router.metric("adp_published_entries") == 0


async def test_what_a_rank_published_goes_down_with_it_and_stays_in_its_own_pool():
    async with emulated(1) as engine, Stub() as other:
        pools = [
            {"model": model, "layers": {"total": 32}, "endpoints": [{"name": "a", "url": url, "blend": True}]}
            for model, url in (("emulated", engine.url), ("other", other.url))
        ]
        async with running(pools=pools) as router:
            await until(lambda: all(pool.fleet.is_ready for pool in router.router.scheduler.pools))
            for model in ("emulated", "other"):
                await router.admin("/v1/chunks", chunks("a/0", FIRST[:256], model=model))
                await router.admin("/v1/layers", checkpoint("a/0", 8, model=model))
            await engine.close()
            await shows(router, "layer_tokens", [0])
            assert await router.metric("adp_published_entries") == 2
            assert await seen(router, "moved_tokens", SWAPPED, model="other") == [256]


async def test_a_reload_turns_the_kinds_on_and_off_but_cannot_resize_them():
    async with Stub() as engine, running(engine.url, pool={"model": "emulated"}) as router:
        for route in ("/v1/layers", "/v1/chunks"):
            assert (await router.admin(route, {})).error_code == "not_configured"
        await router.router.reload(load(configuration({"url": engine.url, "blend": True}, pool=LAYERS)))
        await router.admin("/v1/chunks", chunks("a/0"))
        assert await seen(router, "moved_tokens", SWAPPED) == [2048]
        with pytest.raises(SetupError):
            await router.router.reload(load(configuration(engine.url, chunks={"tokens": 128})))
        await router.router.reload(load(configuration(engine.url, pool={"model": "emulated"})))
        assert router.router.scheduler.pools[0].fleet.reuse is None


def test_a_plain_router_loads_neither_the_directory_nor_the_layer_index():
    script = """
import asyncio, sys
from adp_router.config.schema import Config
from adp_router.server import Router

async def main():
    here = "127.0.0.1:0"
    config = {"listen": here, "admin": {"listen": here}, "pools": [{"endpoints": [sys.argv[1]]}]}
    async with Router(Config.model_validate(config)) as router:
        print(router.scheduler.pools[0].fleet.reuse, *sys.modules)

asyncio.run(main())
"""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        words = subprocess.run(
            [sys.executable, "-c", script, url], capture_output=True, check=True, text=True
        ).stdout.split()
    assert words[0] == "None"
    assert [
        name
        for name in words
        if name.startswith(("adp_router.lmcache", "adp_router.reuse.chunk", "adp_router.reuse.layer"))
    ] == []


async def test_states_that_were_saved_while_decoding_are_no_drift():
    async def reply(request):
        length = len(json.loads(request["body"])["prompt"])
        return web.json_response({"usage": usage(length, length - 128)})

    async with Stub(reply) as engine, Publisher() as events:
        cache = events.cache | {"states": {"align_tokens": 1, "at_branch": "never"}}
        async with running({"url": engine.url, "cache": cache}, pool={"model": "emulated"}) as router:
            await events.subscribed()
            fleet = router.router.scheduler.pools[0].fleet
            for held in range(0, 20 * 256, 256):
                await until(lambda held=held: fleet.table.size(fleet.ranks[0].mirror.lane) == held // 16)
                await router.complete(PROMPT[: held + 128])
                await events.publish(stored(PROMPT[: held + 256], skip=held // 16))
            assert await router.metric("adp_predictions_total", outcome="under") >= 16
            assert not await router.metric("adp_audit_drift")


@pytest.mark.parametrize("has_front", [False, True])
@pytest.mark.parametrize(("engine", "medium", "tail"), [("vllm", "CPU", 16), ("sglang", "CPU_PINNED", 0)])
async def test_only_vllm_loads_the_block_that_ends_with_the_prompt(engine, medium, tail, has_front):
    prompt, pool = PROMPT[:48], {"model": "emulated", "probe_timeout": "10s"}
    async with AsyncExitStack() as stack:
        stub, rank = await stack.enter_async_context(Stub()), await stack.enter_async_context(Publisher())
        router = await stack.enter_async_context(
            running({"url": stub.url, "engine": engine, "cache": rank.cache}, pool=pool)
        )
        if has_front:
            router = await stack.enter_async_context(running(through(router), pool=pool))
        await rank.subscribed()
        await rank.publish(stored(prompt), offloaded(prompt, medium))
        await shows(router, "matched_tokens", [32], prompt)
        await shows(router, "cpu_tokens", [tail], prompt)
        assert await seen(router, "cpu_tokens", [*prompt[:-1], 7]) == [0]
        await rank.publish(removed(prompt))
        await shows(router, "cpu_tokens", [32 + tail], prompt)
