"""Where the picker sends a request, and what it makes of it."""

import asyncio
import gzip
import json
import zlib

import pytest

from adp_policies.loads import REQUESTS
from tests.support.gateway import BUFFERED, DESTINATION, DUPLEX, address_of, completion, header_map, picking
from tests.support.routers import ids, running, through
from tests.support.split_pools import await_active, last_line
from tests.support.stubs import SSE, usage
from tests.support.topologies import TOKEN_EVENT
from tests.support.waiting import Clock, until

each_mode = pytest.mark.parametrize("mode", [DUPLEX, BUFFERED])


@each_mode
async def test_a_later_turn_is_pinned_to_the_rank_that_served_the_first(engine, mode):
    async with picking({"url": engine.url, "ranks": 4}) as (router, gateway):
        picks, replies = [], []
        for prompt in (ids(200), ids(200, 2), ids(260)):
            stream = gateway.stream(mode)
            picks.append(await stream.ask(completion(prompt)))
            assert sum(await router.active()) == 1
            replies.append(await stream.reply({"usage": usage(len(prompt), 192 * (len(prompt) > 200))}))
        line = await last_line(router, 3)
        assert await router.is_idle()
    assert {pick.destination for pick in picks} == {address_of(engine)}
    assert [reply.rank for reply in replies] == [f"a/{pick.pin}" for pick in picks]
    assert picks[2].pin == picks[0].pin
    assert picks[2].json == completion(ids(260))
    assert replies[2].matched == line["matched_tokens"] == line["cached_tokens"] == 192
    assert (line["status"], line["ended_by"], line["request_id"]) == (
        200,
        "complete",
        replies[2].headers["x-request-id"],
    )
    assert not engine.seen


@each_mode
async def test_a_client_can_set_neither_the_destination_nor_the_rank_nor_a_fronts_headers(engine, mode):
    sent = {DESTINATION: "127.0.0.1:1", "x-data-parallel-rank": "7", "x-adp-rank": "3", "accept-encoding": "gzip"}
    async with picking(engine.url) as (_, gateway):
        pick = await gateway.stream(mode).ask(completion(), sent | {"x-mine": "kept"})
    assert pick.destination == address_of(engine)
    assert pick.headers.keys() & sent.keys() == {DESTINATION}
    assert pick.headers["x-mine"] == "kept"


async def test_in_buffered_mode_a_clients_destination_goes_before_the_body_is_read(engine):
    async with picking(engine.url) as (_, gateway):
        stream = gateway.stream(BUFFERED)
        await stream.open({DESTINATION: "127.0.0.1:1"})
        assert DESTINATION in (await stream.read()).request_headers.response.header_mutation.remove_headers


async def test_an_endpoints_key_path_and_address_are_used_and_an_alias_is_renamed(engine):
    engine.routes["/base/health"] = ""
    endpoint = {"url": f"http://localhost:{engine.port}/base", "api_key": "engine-key"}
    async with picking(endpoint, pool={"model": "emulated", "aliases": ["prod"]}) as (_, gateway):
        sent = {"authorization": "Bearer mine", "x-api-key": "mine"}
        pick = await gateway.stream(BUFFERED).ask(completion(model="prod"), sent, "/v1/completions?x=1")
    assert (pick.destination, pick.headers[":path"]) == (address_of(engine), "/base/v1/completions?x=1")
    assert (pick.headers["authorization"], pick.headers.get("x-api-key")) == ("Bearer engine-key", None)
    assert pick.json["model"] == "emulated"


async def test_ranks_may_be_one_port_each(engine, other):
    endpoints = [{"url": one.url, "replica": "pod", "first_rank": 0} for one in (engine, other)]
    async with picking(*endpoints, pool={"policy": "round-robin"}) as (_, gateway):
        picks = [await gateway.ask(completion()) for _ in range(2)]
    assert {(pick.destination, pick.pin) for pick in picks} == {(address_of(engine), None), (address_of(other), None)}


@pytest.mark.parametrize("ending", ["end_of_stream", "empty piece", "trailers"])
async def test_a_body_in_pieces_comes_back_whole_and_ends_as_it_came(engine, ending):
    body = json.dumps(completion("x" * 200_000)).encode()
    async with picking(engine.url) as (_, gateway):
        stream = gateway.stream()
        await stream.open()
        await stream.send(request_body={"body": body[:70_000]})
        await stream.send(request_body={"body": body[70_000:], "end_of_stream": ending == "end_of_stream"})
        if ending == "empty piece":
            await stream.send(request_body={"end_of_stream": True})
        if ending != "trailers":
            assert (await stream.picked(body)).body == body
            return
        await stream.send(request_trailers={"trailers": header_map({"x-data-parallel-rank": 1})})
        first, *pieces, last = [await stream.read() for _ in range(6)]
    chunks = [piece.request_body.response.body_mutation.streamed_response for piece in pieces]
    assert first.HasField("request_headers")
    assert b"".join(chunk.body for chunk in chunks) == body
    assert not any(chunk.end_of_stream for chunk in chunks)
    assert last.request_trailers.header_mutation.remove_headers == ["x-data-parallel-rank"]


async def test_a_gateway_that_tells_no_modes_is_taken_for_full_duplex(engine):
    async with picking(engine.url) as (_, gateway):
        stream = gateway.stream()
        stream.headers = {":method": "POST", ":path": "/v1/completions"}
        older = {"headers": [{"key": name, "value": value} for name, value in stream.headers.items()]}
        await stream.send(request_headers={"headers": older})
        await stream.send(request_body={"body": b"{}", "end_of_stream": True})
        assert (await stream.picked(b"{}")).destination == address_of(engine)


@each_mode
@pytest.mark.parametrize(("encoding", "encode"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_body_goes_on_plain(engine, mode, encoding, encode):
    async with picking(engine.url) as (_, gateway):
        pick = await gateway.stream(mode).ask(encode(json.dumps(completion()).encode()), {"content-encoding": encoding})
    assert (pick.json, pick.headers.get("content-encoding")) == (completion(), None)


@pytest.mark.parametrize("form", ["list", "text", "among others"])
async def test_the_subset_counts_for_more_than_the_cache(engine, other, form):
    only = address_of(other)
    subset = {"list": [only], "text": f"10.0.0.1:80, {only}", "among others": ["10.0.0.1", only]}[form]
    async with picking(engine.url, other.url) as (_, gateway):
        warming = gateway.stream()
        assert (await warming.ask(completion(ids(900)), subset=[address_of(engine)])).destination == address_of(engine)
        await warming.reply({"usage": usage(900)})
        assert (await gateway.ask(completion(ids(900)), subset=["127.0.0.1"])).destination == address_of(engine)
        assert (await gateway.ask(completion(ids(900)), subset=subset)).destination == only
        for _ in range(4):
            assert (await gateway.ask({"prompt": "x"}, route="/tokenize", subset=subset)).destination == only


@pytest.mark.parametrize("subset", [[], "", ["10.0.0.1:8000"], 7, [None]])
@pytest.mark.parametrize("route", ["/v1/completions", "/tokenize"])
async def test_a_subset_that_leaves_nothing_gives_503(engine, subset, route):
    async with picking(engine.url) as (_, gateway):
        reply = await gateway.ask(completion(), route=route, subset=subset)
    assert (reply.status, reply.error_code) == (503, "no_healthy_rank")


async def test_neither_a_pin_nor_an_outage_leads_out_of_the_subset(engine, other):
    pinned = {"x-data-parallel-rank": "a/0"}
    async with picking(engine.url, other.url, trust_client_pins=True) as (router, gateway):
        subset = [address_of(other)]
        assert (await gateway.ask(completion(), pinned, subset=subset)).destination == subset[0]
        assert (
            await gateway.ask(completion(), pinned | {"x-data-parallel-strict": "true"}, subset=subset)
        ).status == 503
        await other.close()
        await until(lambda: not router.router.scheduler.pools[0].fleet.available.all())
        assert (await gateway.ask(completion(), subset=subset)).status == 503


async def test_the_lease_moves_to_the_endpoint_that_served_even_if_that_is_full(engine, other):
    endpoints = [{"url": one.url, "ranks": 2} for one in (engine, other)]
    pool = {"policy": {"preset": "default", "max_active": 1}}
    async with picking(*endpoints, pool=pool) as (router, gateway):
        for _ in range(2):
            await gateway.ask(completion(), subset=[address_of(other)])
        stream = gateway.stream()
        pick = await stream.ask(completion(ids(300), stream=True))
        assert pick.destination == address_of(engine)
        headers = await stream.head(200, SSE, served=address_of(other))
        assert headers["x-adp-rank"] == f"b/{pick.pin}"
        assert await router.active() == [0, 0, 1 + (pick.pin == "0"), 1 + (pick.pin == "1")]
        await stream.piece(TOKEN_EVENT, is_last=True)
        await await_active(router, 0, 0, 1, 1)
        assert (await last_line(router))["rank"] == f"b/{pick.pin}"
        for held in gateway.streams:
            held.close()
        await until(router.is_idle)
        again = await gateway.ask(completion(ids(300)))
        assert (again.destination, again.pin) == (address_of(other), pick.pin)


async def test_an_endpoint_outside_the_pool_ends_the_lease_and_the_reply_goes_on(engine):
    async with picking(engine.url) as (router, gateway):
        stream = gateway.stream()
        await stream.ask(completion(stream=True))
        headers = await stream.head(200, SSE, served="10.0.0.1:8000")
        assert await router.is_idle()
        assert await stream.piece(TOKEN_EVENT, is_last=True) == TOKEN_EVENT
        line = await last_line(router)
    assert (headers["x-adp-rank"], line["rank"], line["ended_by"]) == ("", None, "complete")


async def test_requests_wait_in_the_proxys_queue_and_are_shed_with_429(engine):
    pool = {"policy": {"preset": "default", "max_active": 1}}
    async with picking(engine.url, pool=pool, limits={"queue": 1}) as (router, gateway):
        first = gateway.stream()
        await first.ask(completion())
        waiting = asyncio.create_task(gateway.ask(completion()))
        await until(lambda: router.metric("adp_waiting_requests"))
        shed = await gateway.ask(completion())
        assert (shed.status, shed.error_code, shed.headers["retry-after"]) == (429, "queue_full", "1")
        assert not waiting.done()
        await first.reply({})
        assert (await waiting).destination == address_of(engine)


async def test_picks_are_held_for_a_wave_and_given_together(engine):
    endpoint = {"url": engine.url, "ranks": 4, "lockstep": True}
    async with picking(endpoint, clock=(clock := Clock()), health={"load_interval": "1h"}) as (router, gateway):
        first = gateway.stream()
        await first.ask(completion(ids(8000)))
        await first.reply({})
        dispatcher = router.router.scheduler.pools[0].dispatcher
        dispatcher.fleet.foreign[:, REQUESTS] = 30
        asking = [asyncio.create_task(gateway.ask(completion(ids(8000, start)))) for start in (2, 3, 4)]
        await until(lambda: [job.held_for for job in dispatcher.waiting] == ["wave"] * 3)
        clock.now_s += 2
        assert len({pick.pin for pick in await asyncio.gather(*asking)}) == 3


async def test_a_client_that_leaves_the_queue_is_never_placed(engine):
    async with picking(engine.url, pool={"policy": {"preset": "default", "max_active": 1}}) as (router, gateway):
        first, second = gateway.stream(), gateway.stream()
        await first.ask(completion())
        await second.open()
        await second.send(request_body={"body": b"{}", "end_of_stream": True})
        await until(lambda: router.metric("adp_waiting_requests"))
        second.close()
        assert (await last_line(router))["status"] == 499
        await first.reply({})
        assert await router.is_idle()


async def test_the_routers_own_routes_are_answered_as_the_proxy_answers_them(engine):
    async with picking(engine.url) as (router, gateway):
        calls = [("GET", "/v1/models"), ("GET", "/health"), ("GET", "/v1/completions"), ("GET", "/reset_prefix_cache")]
        for method, route in calls:
            ours, proxys = await gateway.ask(None, None, route, method), await router.call(method, router.url + route)
            assert (ours.status, ours.body) == (proxys.status, proxys.body)
            assert not ours.body or ours.headers["content-type"] == "application/json"
    assert proxys.status == 404


@each_mode
async def test_a_route_that_takes_no_body_passes_none_on(engine, mode):
    async with picking(engine.url) as (_, gateway):
        plain = await gateway.stream(mode).ask(None, None, "/v1/responses/resp_1", "GET")
        stuffed = await gateway.stream(mode).ask(b"stuffing", None, "/v1/responses/resp_1/cancel")
    assert plain.destination == stuffed.destination == address_of(engine)
    assert plain.body == stuffed.body == b""


async def test_a_sidecar_obeys_the_pick(engine):
    async with running({"url": engine.url, "ranks": 3}) as sidecar, picking(through(sidecar)) as (router, gateway):
        await until(lambda: len(router.router.scheduler.pools[0].fleet.ranks) == 3)
        picks = [await gateway.ask(completion(ids(50, at))) for at in range(3)]
        for pick in picks:
            headers = {name: value for name, value in pick.headers.items() if name[0] != ":"}
            assert pick.destination == address_of(sidecar)
            assert (await sidecar.post(pick.body, headers=headers)).status == 200
    assert [seen.pin for seen in engine.seen] == [pick.pin for pick in picks]
    assert len({pick.pin for pick in picks}) == 3
