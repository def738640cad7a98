"""What follows when a leg, a rank or a whole role fails, and who is blamed."""

import asyncio
import json

import pytest

from tests.support.routers import COMPLETIONS, configuration, ids, load
from tests.support.slow import slow_but
from tests.support.split_pools import (
    SOON_FROZEN,
    answered,
    asking,
    await_active,
    body_for,
    each_protocol,
    in_turn,
    last_line,
    once,
    ranks_of,
    split,
)
from tests.support.stubs import never
from tests.support.topologies import FAILING_REPLIES, answering, await_states, hang_up, states, streaming
from tests.support.waiting import Clock, until
from tests.support.wire import connect, post_head

ROLE_EVENT = b'data: {"choices": [{"delta": {"role": "assistant"}}]}\n\n'
direct_or_not = pytest.mark.parametrize("sidecars", [None, "told"])


@each_protocol
@direct_or_not
@pytest.mark.parametrize("leg", ["prefill", "decode"])
async def test_a_client_that_leaves_ends_both_legs(protocol, sidecars, leg):
    async with split(protocol, sidecars=sidecars) as (router, sides):
        stuck = getattr(sides, leg)
        stuck.reply = never
        reply = asking(router)
        await until(lambda: stuck.active and (protocol != "sglang" or sides.prefill.active == sides.decode.active))
        reply.cancel()
        await until(sides.is_quiet)
        assert (stuck.cancelled, (await last_line(router))["status"]) == (1, 499)


@each_protocol
@pytest.mark.parametrize("leg", ["prefill", "decode"])
@pytest.mark.parametrize("fault", ["429", "500", "503", "hangs up", "error event", "dies after a head of JSON"])
async def test_one_failure_costs_no_request_with_one_rank_of_each_role(protocol, leg, fault):
    """SGLang has no other rank to turn to, so it is retried only where the same ranks are worth another try."""
    async with split(protocol) as (router, sides):
        once(getattr(sides, leg), FAILING_REPLIES[fault])
        if protocol == "sglang" and fault in ("429", "503"):
            assert (await router.complete("rivers", stream=True)).status == int(fault)
        else:
            await answered(router, stream=True)
        await answered(router)


@in_turn
async def test_after_two_failed_transfers_one_rank_serves_alone(protocol):
    async with split(protocol) as (router, sides):
        sides.prefill.is_cut_off = True
        assert ranks_of(await answered(router)) == (None, "d0/0")
        line = await last_line(router)
        assert (line["attempts"], line["unpaired"], line["cached_tokens"]) == (3, "transfer_failed", 0)


async def test_sglang_passes_on_the_error_of_transfers_that_all_fail():
    async with split("sglang") as (router, sides):
        sides.decode.is_cut_off = True
        assert (await router.complete("rivers")).status == 500
        assert len(sides.decode.seen) == 3


@pytest.mark.parametrize("reply", [{"choices": [{"finish_reason": "abort"}]}, {"error": {}}, "no JSON"], ids=str)
async def test_a_prefill_that_answers_200_without_its_transfer_ends_the_decode_leg(reply):
    async with split("sglang") as (router, sides):
        sides.prefill.reply = reply
        assert (await router.complete("rivers")).error_code == "transfer_failed"


async def test_a_prefill_that_fails_after_the_client_has_its_first_event_cuts_the_stream():
    clock = Clock()
    async with split("sglang", clock=clock) as (router, sides):
        sides.decode.reply, sides.prefill.reply = streaming(ROLE_EVENT, then=never), answering(500)
        sides.prefill.gate.clear()
        body = json.dumps(body_for(COMPLETIONS, stream=True)).encode()
        async with connect(router.url) as (reader, writer):
            writer.write(post_head(len(body)) + body)
            opening = asyncio.create_task(reader.readuntil(ROLE_EVENT))

            def has_opened():
                clock.now_s += 0.1
                return opening.done()

            await until(has_opened)
            sides.prefill.gate.set()
            assert b"stream_cut" in await reader.read()
        assert (await last_line(router))["ended_by"] == "upstream"


async def test_a_prefill_that_fails_after_its_transfer_is_released_and_the_stream_goes_on():
    async with split("sglang") as (router, sides):
        has_begun = asyncio.Event()

        async def lose_the_reply(request):
            await sides.prefill.serve(request)
            await has_begun.wait()
            return await hang_up(request)

        sides.prefill.reply = lose_the_reply
        sides.decode.decoding.clear()
        async with router.session.post(router.url + COMPLETIONS, json=body_for(COMPLETIONS, stream=True)) as reply:
            has_begun.set()
            await await_active(router, 0, 1)
            sides.decode.decoding.set()
            assert (await reply.read()).endswith(b"data: [DONE]\n\n")


@each_protocol
@direct_or_not
@pytest.mark.parametrize("leg", ["prefill", "decode"])
async def test_a_stale_connection_costs_a_new_pair_and_no_attempt(protocol, sidecars, leg):
    settings = {"clock": Clock(), "retry": {"attempts": 1}, "health": {"eject_after": 1}}
    async with split(protocol, sidecars=sidecars, **settings) as (router, sides):
        await answered(router)
        once(server := getattr(sides, leg), hang_up)
        assert ranks_of(await answered(router)) == ("p0/0", "d0/0")
        assert len({seen.headers["x-request-id"] for seen in server.seen}) == len(server.seen) == 3
        assert await router.metric("adp_retries_total", reason="stale_connection") == 1


async def test_a_stale_connection_to_mooncakes_directory_is_no_failure():
    async with split("mooncake", clock=Clock()) as (router, sides):

        async def close_once(request):
            sides.prefill.routes["/query"] = sides.prefill.directory
            return await hang_up(request)

        await answered(router)
        sides.prefill.routes["/query"] = close_once
        assert ranks_of(await answered(router)) == ("p0/0", "d0/0")


@pytest.mark.parametrize("page", [answering(404), {"7": {}, "8": {}}, "no JSON"], ids=["404", "other ranks", "text"])
async def test_mooncake_without_its_directory_begins_no_transfer(page):
    async with split("mooncake") as (router, sides):
        sides.prefill.routes["/query"] = page
        assert ranks_of(await answered(router)) == (None, "d0/0")
        assert not sides.prefill.seen


@in_turn
@pytest.mark.parametrize("reply", ["no JSON", [1], answering(204)], ids=["text", "list", "204"])
async def test_a_prefills_reply_that_makes_no_sense_never_reaches_the_client(protocol, reply):
    async with split(protocol) as (router, sides):
        sides.prefill.reply = reply
        assert ranks_of(await answered(router)) == (None, "d0/0")


@in_turn
async def test_a_sidecar_does_not_pass_on_parameters_whose_lease_has_run_out_there(protocol, monkeypatch):
    clock = Clock()
    async with split(protocol, sidecars="told", clock=clock, pool={"transfer": {"lease": "9s"}}) as (router, sides):
        scheduler, delays_s = router.sidecars[1].router.scheduler, [0, 9]
        place = scheduler.place

        async def late(key, request):
            clock.now_s += delays_s.pop()
            return await place(key, request)

        monkeypatch.setattr(scheduler, "place", late)
        await answered(router)
        assert (len(sides.prefill.seen), len(sides.decode.seen)) == (2, 1)


@in_turn
@direct_or_not
async def test_a_stream_that_decode_has_not_opened_within_the_lease_is_taken_back(protocol, sidecars):
    clock = Clock()
    async with split(protocol, sidecars=sidecars, clock=clock, pool={"transfer": {"lease": "9s"}}) as (router, sides):
        sides.decode.reply = never
        reply = asking(router, stream=True)
        await until(lambda: sides.decode.active)
        clock.now_s += 9
        assert ranks_of(await reply) == (None, "p0/0")
        assert sides.decode.cancelled == 1


@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
@pytest.mark.parametrize(("leg", "other"), [("prefill", ("p1/0", "d0/0")), ("decode", ("p0/0", "d1/0"))])
async def test_a_frozen_rank_loses_its_leg_to_a_new_pair(protocol, leg, other):
    counts = {f"{leg}s": 2}
    async with split(protocol, **counts, health=SOON_FROZEN, trust_client_pins=True) as (router, sides):
        frozen = getattr(sides, leg)
        frozen.reply = never
        reply = asking(router, headers={"x-data-parallel-rank": f"{leg[0]}0/0"})
        await until(lambda: frozen.active)
        frozen.routes["/health"] = never
        assert ranks_of(await reply) == other


@pytest.mark.parametrize(("stream", "waits"), [(True, never), (False, never), (True, streaming(then=never))])
@pytest.mark.parametrize("protocol", ["mooncake", "trtllm"])
async def test_a_decode_leg_does_not_wait_for_the_blocks_of_a_rank_that_has_died(protocol, stream, waits):
    async with split(protocol, clock=Clock()) as (router, sides):
        once(sides.decode, waits)
        reply = asking(router, stream=stream)
        await until(lambda: sides.decode.active)
        await sides.prefill.close()
        assert ranks_of(await reply) == (None, "d0/0")


@pytest.mark.parametrize(
    ("protocol", "stream", "age_s"),
    [("mooncake", True, 0), ("mooncake", False, 60), ("nixl", False, 0), ("sglang", False, 0)],
)
async def test_a_decode_leg_outlives_its_prefill_rank(protocol, stream, age_s):
    """It has its blocks by all signs, or with SGLang has nowhere else to go."""
    async with split(protocol, clock=(clock := Clock())) as (router, sides):
        sides.decode.decoding.clear()
        reply = asking(router, stream=stream)
        await until(lambda: sides.decode.fetched)
        await await_active(router, 0, 1)
        clock.now_s += age_s
        await sides.prefill.close()
        await await_states(router, "down", "up")
        await router.router.http_worker.relay.review()
        sides.decode.decoding.set()
        assert ranks_of(await reply) == ("p0/0", "d0/0")


@each_protocol
@pytest.mark.parametrize(("leg", "left"), [("prefill", "d0/0"), ("decode", "p0/0")])
async def test_one_role_goes_down_and_comes_back(protocol, leg, left):
    async with split(protocol) as (router, sides):
        await getattr(sides, leg).close()
        await await_states(router, *("down" if one == leg else "up" for one in ("prefill", "decode")))
        if protocol == "sglang":
            reply = await router.complete("rivers")
            assert (reply.status, reply.error_code) == (503, "no_healthy_rank")
            assert not any(server.seen for server in sides.servers)
        else:
            assert ranks_of(await answered(router)) == (None, left)
            assert (await last_line(router))["unpaired"] == f"no_{leg}"
        await getattr(sides, leg).start()
        await until(router.is_healthy)
        assert ranks_of(await answered(router)) == ("p0/0", "d0/0")


@in_turn
async def test_the_last_decode_rank_goes_down_during_the_prefill(protocol):
    async with split(protocol) as (router, sides):
        sides.prefill.gate.clear()
        reply = asking(router)
        await until(lambda: sides.prefill.active)
        await sides.decode.close()
        await await_states(router, "up", "down")
        sides.prefill.gate.set()
        assert ranks_of(await reply) == (None, "p0/0")


@each_protocol
async def test_ranks_with_both_roles_stand_in_for_a_side_that_is_down(protocol):
    async with split(protocol, both=1) as (router, sides):
        for _ in range(4):
            assert ranks_of(await answered(router))[0] == "p0/0"
        await sides.prefill.close()
        await sides.decode.close()
        await await_states(router, "down", "down", "up")
        assert ranks_of(await answered(router)) == (None, "b0/0")


@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
@pytest.mark.parametrize("stream", slow_but([True], [False, True]))
@pytest.mark.parametrize("at_once", [1, 12])
@pytest.mark.parametrize(
    ("broken", "prefills", "decodes"), [("p0", 2, 1), ("p0", 2, 2), ("p0", 3, 2), ("d0", 1, 2), ("d0", 2, 2)]
)
async def test_only_the_rank_whose_transfers_fail_is_set_aside(protocol, stream, at_once, broken, prefills, decodes):
    settings = {"clock": (clock := Clock()), "health": {"eject_for": "1h"}, "pool": {"policy": "round-robin"}}
    async with split(protocol, prefills, decodes, **settings) as (router, sides):
        sides.named[broken].is_cut_off = True
        for _ in range(48 // at_once):
            clock.now_s += 2
            await asyncio.gather(*(answered(router, stream=stream) for _ in range(at_once)))
        assert await states(router, "substate") == ["ejected" if name == broken else "serving" for name in sides.named]


async def test_the_only_prefill_rank_is_set_aside_and_its_decode_ranks_serve_alone():
    async with split("nixl", decodes=2, clock=(clock := Clock()), health={"eject_for": "1h"}) as (router, sides):
        sides.prefill.is_cut_off = True
        for start in range(8):
            clock.now_s += 2
            await answered(router, ids(40, start))
        assert await states(router, "substate") == ["ejected", "serving", "serving"]
        assert (await last_line(router, 8))["attempts"] == 1


@pytest.mark.parametrize(("witness", "state"), [("p0/0", "serving"), ("p1/0", "ejected")])
async def test_a_busy_prefill_rank_is_silent_only_beside_another_prefill_rank_that_answers(witness, state):
    async with split("nixl", 2, clock=(clock := Clock()), trust_client_pins=True) as (router, sides):
        sides.prefill.reply = never
        replies = [asking(router, headers={"x-data-parallel-rank": "p0/0"}, stream=True) for _ in range(6)]
        await until(lambda: sides.prefill.active == 6)
        server = sides.named[witness[:2]]

        async def answer_in_a_while(request):
            clock.now_s += 0.1
            return await server.serve(request)

        server.reply = answer_in_a_while
        await answered(router, headers={"x-data-parallel-rank": witness}, stream=True)
        clock.now_s += 10
        router.router.scheduler.pools[0].review_health()
        assert await states(router, "substate") == [state, "serving", "serving"]
        for reply in replies:
            reply.cancel()
        await asyncio.gather(*replies, return_exceptions=True)


async def test_a_request_that_fails_on_every_pair_sets_no_rank_aside():
    async with split("nixl", 2, 2) as (router, sides):
        for decode in sides.decodes:

            async def choke(request, decode=decode):
                is_poison = json.loads(request["body"])["prompt"] == "poison"
                return await (answering(500) if is_poison else decode.serve)(request)

            decode.reply = choke
        for _ in range(12):
            assert (await router.complete("poison")).status == 500
            await answered(router)
        assert await states(router, "substate") == ["serving"] * 4


@each_protocol
@pytest.mark.parametrize("leg", ["prefill", "decode"])
@pytest.mark.parametrize("change", ["other servers", "no roles", "no pool"])
async def test_a_reload_during_a_leg_leaves_nothing_behind(protocol, leg, change):
    async with split(protocol, 2, 2, trust_client_pins=True) as (router, sides):
        held, [old] = getattr(sides, leg), router.router.scheduler.pools
        held.gate.clear()
        reply = asyncio.create_task(router.complete("rivers", {"x-data-parallel-rank": f"{leg[0]}0/0"}))
        await until(lambda: held.active)
        data = {
            "other servers": configuration(*sides.endpoints()[1::2], pool=sides.pool()),
            "no roles": configuration(*sides.endpoints(with_roles=False), pool={"model": "emulated"}),
            "no pool": configuration(*sides.endpoints(), pool=sides.pool(model="other")),
        }
        await router.router.reload(load(data[change]))
        await until(router.is_healthy)
        held.gate.set()
        is_lost = change == "no pool" and leg == "prefill" and protocol != "sglang"
        assert (await reply).status == (502 if is_lost else 200)
        assert is_lost or (await reply).json["choices"][0]["text"] == "On rivers"
        await until(lambda: not old.dispatcher.leased)


@each_protocol
@pytest.mark.parametrize("leg", ["prefill", "decode"])
async def test_a_drain_lets_a_pair_finish_and_its_deadline_ends_both_legs(protocol, leg):
    async with split(protocol) as (router, sides):
        held, listener = getattr(sides, leg), router.router.http_worker.listener
        once(held, never)
        stuck = asyncio.create_task(router.complete("islands"))
        await until(lambda: held.active)
        held.gate.clear()
        slow = asking(router)
        await until(lambda: held.active == 2)
        listener.drain()
        held.gate.set()
        await slow
        listener.end_all()
        assert (await stuck).error_code == "shutting_down"
