"""LMCache's two protocols, over sockets."""

import asyncio
import io
import json
import tracemalloc

import aiohttp
import pytest
from xxhash import xxh3_128_hexdigest

from adp_router.cache.keys import Scope
from adp_router.lmcache import listener, placements
from adp_router.lmcache.fingerprints import MAX_MODELS, Fingerprints
from adp_router.lmcache.placements import Placements
from adp_router.reuse.chunk_calls import RankChunks
from adp_router.reuse.chunks import ChunkDirectory
from tests.lmcache.serving import coordinator
from tests.support.arrays import b64, u32
from tests.support.waiting import PATIENCE_S

PROMPT = [9, 4, 5, 6, 7, 9, 0, 1, 2, 3]
RED = Scope("m", None, "red")
REGISTRATION = {"instance_id": "a", "ip": "127.0.0.1", "http_port": 8000}


@pytest.fixture
async def served():
    async with coordinator(4) as served, aiohttp.ClientSession(served.url) as session:

        async def call(method, path, body=None, status=200):
            data = body if isinstance(body, bytes | io.BytesIO | None) else json.dumps(body)
            async with session.request(method, path, data=data) as reply:
                assert reply.status == status, await reply.text()
                return None if status == 204 else await reply.json()

        served.call = call
        yield served


def stored_range(**changes):
    return {"model_scope": "m", "tokens": [*range(9)], "object_keys": ["k0", "k1"], "old_st_base": 40} | changes


def entry(chunk, key=(), **changes):
    fields = {"chunk_hash_hex": f"{chunk:064x}", "model_name": "m", "kv_rank": 1 << 24, "cache_salt": "red"}
    tokens = [*range(4 * chunk, 4 * chunk + 4)]
    return {"key": fields | dict(key), "size_bytes": 1, "token_ids": tokens, "token_offset": 4 * chunk} | changes


def batch(seq, *entries, **changes):
    fields = {"instance_id": "a", "incarnation": 1, "seq": seq, "event_type": "store", "tier": "l1", "backend": "dram"}
    return fields | {"entries": entries} | changes


async def send(served, *batches):
    return await served.call("POST", "/events", {"batches": batches})


async def matched(served, model="m"):
    reply = await served.call("POST", "/blend/match", {"model_scope": model, "tokens_b64": b64(PROMPT)})
    return [(match["object_key"], match["old_st"], match["cur_st"]) for match in reply["matches"]]


async def looked_up(served, **changes):
    body = {"tokens_b64": b64(PROMPT), "model_name": "m", "cache_salt": "red"} | changes
    reply = await served.call("POST", "/directory/blend-lookup", body)
    return [(int(match["chunk_hash"], 16), match["old_st"], match["cur_st"]) for match in reply["matches"]]


async def test_fingerprints_are_found_at_any_offset_until_removed(served):
    ranges = [stored_range(), stored_range(object_keys=["late", "later"]), stored_range(model_scope="n")]
    ranges.append(stored_range(model_scope="miscounted", object_keys=["k0"]))
    assert await served.call("POST", "/blend/fingerprints", {"ranges": ranges}) == {"inserted": 4}
    assert await matched(served) == [("k1", 44, 1), ("k0", 40, 6)]
    assert await matched(served, "miscounted") == []
    assert await served.call("DELETE", "/blend/fingerprints", {"object_keys": ["k1", "unknown"]}) == {"removed": 2}
    assert await matched(served) == await matched(served, "n") == [("k0", 40, 6)]


async def test_the_protocols_do_not_see_each_other_and_the_older_earns_no_credit(served):
    await served.call("POST", "/blend/fingerprints", {"ranges": [stored_range(tokens=[0, 1, 2, 3] * 2)]})
    assert served.covered(Scope("m"), PROMPT) == [0, 0, 0]
    await send(served, batch(1, entry(1, {"cache_salt": ""})))
    assert await matched(served) == [("k0", 40, 6)]
    assert await looked_up(served, cache_salt="") == [(1, 4, 1)]
    assert served.covered(Scope("m"), PROMPT) == [4, 4, 0]


async def test_an_event_without_tokens_takes_them_from_no_other_protocol_or_world_size(served):
    await served.call("POST", "/blend/fingerprints", {"ranges": [stored_range(object_keys=["00", "01"])]})
    RankChunks(served.directory).add("b/0", RED, u32(range(4)))
    await send(served, batch(1, entry(1, {"kv_rank": 2 << 24}), instance_id="other"))
    ranks_name = xxh3_128_hexdigest(u32(range(4)).tobytes())
    keys = [{"chunk_hash_hex": "00", "cache_salt": ""}, {"chunk_hash_hex": ranks_name}, {}]
    keys.append({"chunk_hash_hex": ranks_name, "kv_rank": 0})
    await send(served, batch(1, *(entry(1, key, token_ids=[]) for key in keys)))
    assert await looked_up(served) == await looked_up(served, cache_salt="") == []
    assert served.covered(RED, PROMPT) == [0, 0, 4]


async def test_the_bodies_that_are_held_have_a_bound_together(monkeypatch):
    monkeypatch.setattr(listener, "_MAX_HELD_BYTES", 100)
    async with coordinator(4) as served, aiohttp.ClientSession(served.url) as session:

        async def status():
            async with session.post("/events", data=b"{}".ljust(60)) as reply:
                return reply.status

        async with served.listener._in_order:
            calls = [asyncio.ensure_future(status()) for _ in range(2)]
            await asyncio.wait(calls, timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
        assert sorted(await asyncio.gather(*calls)) == [200, 503]
        assert await status() == 200


async def test_events_are_found_only_under_their_model_salt_and_world_size(served):
    await send(served, batch(1, entry(0), entry(1)), batch(1, entry(0), instance_id="b"))
    assert await looked_up(served) == [(1, 4, 1), (0, 0, 6)]
    for other in ({"model_name": "n"}, {"cache_salt": ""}, {"cache_salt": "blue"}, {"world_size": 2}):
        assert await looked_up(served, **other) == []
    assert (served.covered(RED, PROMPT), served.covered(Scope("m"), PROMPT)) == ([8, 8, 4], [0, 0, 0])
    await send(served, batch(2, entry(0), event_type="delete"))
    assert served.covered(RED, PROMPT) == [4, 4, 4]


async def test_a_restart_loses_memory_but_not_storage_and_old_batches_are_dropped(served):
    without_tokens = entry(1, token_ids=[], token_offset=-1)
    await send(served, batch(1, entry(0), entry(1)), batch(2, without_tokens, tier="l2", backend="fs"))
    restart = batch(1, incarnation=2, event_type="config")
    assert await send(served, restart, restart, batch(3, entry(0))) == {"applied": 1, "duplicates": 1, "stale": 1}
    assert (await looked_up(served), served.covered(RED, PROMPT)) == ([(1, 4, 1)], [4, 4, 0])


async def test_shared_storage_is_found_but_favours_no_rank(served):
    pool = {"tier": "l2", "backend": "s3", "shared": True}
    await send(served, batch(1, entry(0), **pool))
    assert (await looked_up(served), served.covered(RED, PROMPT)) == ([(0, 0, 6)], [0, 0, 0])
    await send(served, batch(1, entry(0), instance_id="b", event_type="delete", **pool))
    assert await looked_up(served) == []


async def test_an_instance_that_falls_silent_loses_its_memory_until_it_registers_again(served):
    assert await served.call("POST", "/instances", REGISTRATION) == {"instance_id": "a", "re_registered": False}
    await send(served, batch(1, entry(0)))
    served.now_s = 20
    assert await served.call("PUT", "/instances/a/heartbeat") == {"instance_id": "a"}
    for served.now_s, expected in [(45, [4, 4, 0]), (51, [0, 0, 0])]:
        await served.listener.sweep()
        assert served.covered(RED, PROMPT) == expected
    await served.call("PUT", "/instances/a/heartbeat", status=404)
    assert (await send(served, batch(2, entry(0))))["stale"] == 1
    await served.call("POST", "/instances", REGISTRATION)
    assert (await send(served, batch(3, entry(0))))["applied"] == 1


async def test_instances_are_named_listed_and_removed(served):
    name = (await served.call("POST", "/instances", REGISTRATION | {"instance_id": " "}))["instance_id"]
    assert (await served.call("POST", "/instances", REGISTRATION | {"instance_id": name}))["re_registered"]
    [listed] = (await served.call("GET", "/instances"))["instances"]
    assert (listed["instance_id"], listed["http_port"], name[:3], len(name)) == (name, 8000, "mp-", 35)
    for _ in range(2):
        await served.call("DELETE", f"/instances/{name}", status=204)
    assert await served.call("GET", "/instances") == {"instances": []}


async def test_other_chunk_sizes_routes_and_methods_are_refused(served, monkeypatch):
    assert await served.call("GET", "/healthz") == {"status": "healthy"}
    assert await served.call("PUT", "/config/chunk-size", {"chunk_size": 4}) == {"chunk_size": 4}
    await served.call("PUT", "/config/chunk-size", {"chunk_size": 8}, 409)
    await served.call("POST", "/instances", REGISTRATION | {"chunk_size": 8}, 409)
    await served.call("GET", "/events", status=405)
    await served.call("GET", "/instances/a", status=405)
    await served.call("GET", "/quota", status=404)
    monkeypatch.setattr(listener, "MAX_BODY_BYTES", 10)
    await served.call("POST", "/events", {"batches": []}, 413)


def after_a_good_range(**changes):
    return "/blend/fingerprints", {"ranges": [stored_range(), stored_range(**changes)]}


def after_a_good_batch(*entries, **changes):
    return "/events", {"batches": [batch(1, entry(0)), batch(2, *entries) | changes]}


MALFORMED = [
    after_a_good_range(old_st_base=-1),
    after_a_good_range(tokens=[2**32]),
    after_a_good_range(tokens=[1.5]),
    after_a_good_range(tokens=7),
    after_a_good_range(tokens=[[1] * 100_000]),
    after_a_good_range(object_keys=["k" * 65]),
    after_a_good_range(model_scope=None),
    ("/blend/fingerprints", {"ranges": [stored_range(model_scope=str(at)) for at in range(MAX_MODELS + 1)]}),
    after_a_good_batch(seq=0),
    after_a_good_batch(tier="all"),
    after_a_good_batch(backend=""),
    after_a_good_batch(entry(1), event_type="config"),
    after_a_good_batch(entry(1, {"chunk_hash_hex": "abc"})),
    after_a_good_batch(entry(1, token_ids=[-1])),
    after_a_good_batch(entry(1, token_offset=-2)),
    ("/events", b"{"),
    ("/events", b'{"batches": [' + b"[" * 100_000),
    ("/blend/match", {"tokens_b64": ""}),
    ("/blend/match", {"model_scope": "m", "tokens_b64": "AQA="}),
    ("/blend/match", {"model_scope": "m", "tokens_b64": "?"}),
    ("/directory/blend-lookup", {"tokens_b64": b64([1])}),
    ("/instances", REGISTRATION | {"ip": " "}),
    ("/instances", REGISTRATION | {"http_port": 0}),
]


async def test_malformed_bodies_get_422_and_change_nothing(served):
    for path, body in MALFORMED:
        assert (await served.call("POST", path, body, 422))["detail"][0]["msg"]
    assert (len(served.directory), await served.call("GET", "/instances")) == (0, {"instances": []})
    assert (await send(served, batch(1)))["applied"] == 1


@pytest.mark.parametrize(
    ("path", "template", "item", "complaint"),
    [
        ("/events", b'{"batches": [%b0]}', b"0,", "Expected `object`"),
        ("/events", b'{"batches": [%b{}]}', b"{},", "send them in parts"),
        ("/blend/fingerprints", b'{"ranges": [%b0]}', b"[],", "Expected `object`"),
        (
            "/blend/fingerprints",
            b'{"ranges": [{"model_scope": "", "old_st_base": 0, "object_keys": [%b0]}]}',
            b'"k",',
            "in parts",
        ),
        ("/instances", b'{"metadata": {%b"": 0}}', b'"":"",', "longer than"),
    ],
)
async def test_a_huge_list_is_refused_before_its_items_are_made(served, path, template, item, complaint):
    body = template % (item * 300_000)
    tracemalloc.start()
    try:
        reply = await served.call("POST", path, io.BytesIO(body), 422)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert complaint in reply["detail"][0]["msg"]
    assert peak_bytes < 8 * len(body)


async def test_the_instances_and_backends_that_are_remembered_are_bounded(served, monkeypatch):
    monkeypatch.setattr(placements, "MAX_INSTANCES", 2)
    monkeypatch.setattr(placements, "_MAX_PLACES", 4)
    await send(served, *(batch(1, entry(at), instance_id=str(at)) for at in range(10)))
    assert len(served.directory) == 2
    await send(served, *(batch(at, entry(at), tier="l2", backend=str(at)) for at in range(1, 10)))
    assert len(served.directory) == 4


@pytest.mark.parametrize("protocol", ["older", "newer"])
async def test_a_large_publication_lets_other_work_run(protocol):
    directory, count, sizes = ChunkDirectory(2**22, 256), 1024, set()
    tokens = [list(range(at, at + 256)) for at in range(count)]
    if protocol == "older":
        whole = stored_range(tokens=[t for chunk in tokens for t in chunk], object_keys=[*map(str, range(count))])
        work = Fingerprints(directory).publish(json.dumps({"ranges": [whole]}).encode())
    else:
        entries = [entry(at, token_ids=chunk) for at, chunk in enumerate(tokens)]
        work = Placements(directory, lambda _: ()).apply(json.dumps({"batches": [batch(1, *entries)]}).encode())
    task = asyncio.ensure_future(work)
    while not task.done():
        sizes.add(len(directory))
        await asyncio.sleep(0)
    await task
    assert len(directory) == count
    assert sizes >= {256, 512, 768}
    scope, label = (Scope("m"), -1) if protocol == "older" else (RED, 1)
    assert [moved.found_at for moved in directory.find(scope, u32(range(count + 255)), label)] == [*range(count)]
