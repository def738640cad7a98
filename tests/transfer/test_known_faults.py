"""One test for each fault that other routers of split pools are known to have had."""

import asyncio
import json

import pytest

from tests.support.routers import CHAT, COMPLETIONS
from tests.support.split_engines import CACHED, answer_to, limit_of
from tests.support.split_pools import (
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
    streamed_or_not,
    text_of,
)
from tests.support.split_replies import MESSAGES, RESPONSES, ROUTES
from tests.support.stubs import never
from tests.support.topologies import answering, hang_up
from tests.support.waiting import Clock, until


@each_protocol
@streamed_or_not
@pytest.mark.parametrize(("fault", "status"), [(answering(400), 400), (hang_up, 502)], ids=["400", "dies"])
async def test_prefill_answers_400_or_dies_and_decode_does_not_wait(protocol, stream, fault, status):
    async with split(protocol, retry={"attempts": 1}) as (router, sides):
        is_concurrent = protocol == "sglang"

        async def fail(request):
            await until(lambda: sides.decode.active == is_concurrent)
            return await fault(request)

        sides.prefill.reply = fail
        assert (await router.complete("rivers", stream=stream)).status == status
        await until(sides.is_quiet)
        assert len(sides.decode.seen) == sides.decode.cancelled == len(sides.prefill.seen) * is_concurrent


@each_protocol
async def test_decode_is_unreachable_and_prefill_does_not_wait(protocol):
    async with split(protocol, decodes=2, health={"down_after": 1000}, trust_client_pins=True) as (router, sides):
        await sides.decode.close()
        reply = await answered(router, headers={"x-data-parallel-rank": "d0/0"})
        assert (ranks_of(reply), (await last_line(router))["attempts"]) == (("p0/0", "d1/0"), 2)
        assert sides.decodes[1].fetched == 1


@each_protocol
async def test_a_retry_has_a_fresh_id_on_both_legs(protocol):
    async with split(protocol) as (router, sides):

        async def fail_after_the_prefill(request):
            await until(lambda: sides.prefill.seen)
            return await answering(500)(request)

        once(sides.decode, fail_after_the_prefill)
        await answered(router, headers={"x-request-id": "mine"})
        first, second = ([seen.headers["x-request-id"] for seen in side.seen] for side in sides.servers)
        assert first == second
        assert len(set(first)) == len({seen.body for seen in sides.decode.seen}) == 2
        assert sides.decode.fetched == 1


@pytest.mark.parametrize("protocol", ["nixl", "mooncake"])
async def test_prefill_restarts_and_its_old_engine_id_is_forgotten(protocol):
    async with split(protocol, ranks=2, health={"down_after": 1000}) as (router, sides):
        await answered(router)
        await sides.prefill.close()
        await sides.prefill.start()
        await answered(router)
        assert (sides.decode.fetched, len(sides.decode.seen)) == (2, 2)


@pytest.mark.parametrize("protocol", ["nixl", "mooncake"])
@pytest.mark.parametrize(
    ("route", "limits"),
    [
        (CHAT, {"max_completion_tokens": 9}),
        (CHAT, {"max_tokens": 7, "max_completion_tokens": 9, "min_tokens": 5}),
        (COMPLETIONS, {"min_tokens": 5}),
        (RESPONSES, {"max_output_tokens": 9}),
        (MESSAGES, {"max_tokens": 9}),
    ],
)
async def test_every_limit_is_capped_on_prefill_only(protocol, route, limits):
    async with split(protocol) as (router, sides):
        assert (await router.post(body_for(route, **limits), route)).status == 200
        [first], [second] = sides.prefill.seen, sides.decode.seen
        assert limit_of(first.json) == 1
        assert {key: value for key, value in second.json.items() if key.endswith("_tokens")} == limits


@each_protocol
async def test_params_are_not_dropped_and_no_route_is_missed(protocol):
    routes = [route for route in ROUTES if (protocol, route) != ("trtllm", MESSAGES)]
    async with split(protocol) as (router, sides):
        for route in routes:
            for stream in (False, True):
                assert answer_to("rivers").encode() in (await router.post(body_for(route, stream=stream), route)).body
        assert (sides.decode.fetched, sides.decode.computed) == (2 * len(routes), 0)


async def test_params_that_prefill_drops_are_counted_as_a_fallback():
    async with split("nixl") as (router, sides):
        sides.prefill.hands_over = False
        await answered(router)
        assert (await last_line(router))["unpaired"] == "no_transfer"
        assert await router.metric("adp_pairs_total", outcome="no_transfer") == sides.decode.computed == 1


@each_protocol
async def test_clients_do_not_see_everything_as_cached(protocol):
    async with split(protocol) as (router, _):
        whole = await answered(router)
        stream = await answered(router, stream=True, stream_options={"include_usage": True})
        counts = json.loads(stream.body.split(b"\n\n")[-3][6:])["usage"]
        assert whole.cached == counts["prompt_tokens_details"]["cached_tokens"] == CACHED


@each_protocol
@streamed_or_not
async def test_prefill_does_not_stay_charged_until_decoding_ends(protocol, stream):
    async with split(protocol) as (router, sides):
        sides.decode.decoding.clear()
        reply = asking(router, stream=stream)
        await until(lambda: sides.decode.fetched)
        await await_active(router, 0, 1)
        sides.decode.decoding.set()
        await reply


@in_turn
async def test_the_kv_lease_expires_and_its_params_are_not_sent(protocol, monkeypatch):
    clock = Clock()
    async with split(protocol, clock=clock, pool={"transfer": {"lease": "9s"}}) as (router, sides):
        scheduler, delays_s = router.router.scheduler, [0, 9]
        place_decode = scheduler.place_decode

        async def late(key, **options):
            clock.now_s += delays_s.pop()
            return await place_decode(key, **options)

        monkeypatch.setattr(scheduler, "place_decode", late)
        await answered(router)
        assert (len(sides.prefill.seen), len(sides.decode.seen), len(sides.network.held)) == (2, 1, 1)


@in_turn
async def test_the_kv_lease_does_not_run_while_a_request_queues(protocol):
    policy = {"preset": "least-load", "max_active": 1}
    async with split(protocol, pool={"policy": policy}) as (router, sides):
        sides.decode.decoding.clear()
        replies = asyncio.gather(asking(router), asking(router, "islands"))
        await until(lambda: sides.decode.fetched)
        await until(lambda: router.metric("adp_waiting_requests"))
        assert len(sides.prefill.seen) == 1
        sides.decode.decoding.set()
        await replies


@in_turn
@pytest.mark.parametrize("status", [429, 503])
async def test_decode_refuses_and_its_params_are_never_sent_again(protocol, status):
    async with split(protocol, decodes=2, trust_client_pins=True) as (router, sides):
        once(sides.decode, answering(status))
        await answered(router, headers={"x-data-parallel-rank": "d0/0"})
        [refused], [served] = (decode.seen for decode in sides.decodes)
        assert refused.body != served.body
        assert len(sides.prefill.seen) == 2


@in_turn
@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": -1},
        {"max_tokens": "many"},
        {"max_tokens": 2, "min_tokens": 3},
        {"stream_options": {"include_usage": True}},
        {"stream": True, "stream_options": "all"},
    ],
    ids=str,
)
async def test_decode_refuses_nothing_that_the_prefill_leg_would_hide(protocol, fields):
    async with split(protocol) as (router, sides):
        assert (await router.complete("rivers", **fields)).status == 400
        assert not sides.network.held


@each_protocol
@streamed_or_not
async def test_prefill_ends_on_eos_and_the_client_gets_its_answer(protocol, stream):
    async with split(protocol) as (router, sides):
        sides.prefill.stops_at_once = True
        reply = await answered(router, stream=stream)
        assert reply.body.endswith(b"data: [DONE]\n\n") == stream
        assert b"disaggregated_params" not in reply.body
        assert len(sides.decode.seen) == (protocol != "trtllm")
        assert (await router.post(body_for(RESPONSES, stream=stream), RESPONSES)).status == 200


async def test_sglang_would_replay_a_retracted_request_on_its_pinned_rank():
    async with split("sglang", ranks=3, trust_client_pins=True) as (router, sides):
        for rank in [0, 1, 2] * 4:
            await answered(router, headers={"x-data-parallel-rank": f"p0/{rank}"})
        rooms = [seen.json["bootstrap_room"] for seen in sides.prefill.seen]
        assert [room % 3 for room in rooms] == [int(seen.pin) for seen in sides.prefill.seen] == [0, 1, 2] * 4
        assert max(rooms) < 2**63


async def test_push_is_never_begun_before_the_prefill_has_answered():
    """So an abort during the prefill leaves no blocks registered on a decode rank."""
    async with split("nixl") as (router, sides):
        sides.prefill.reply = never
        reply = asking(router, stream=True)
        await until(lambda: sides.prefill.active)
        reply.cancel()
        await until(lambda: sides.prefill.cancelled)
        assert not sides.decode.seen
        assert "transfer_mode" not in sides.prefill.seen[0].json["kv_transfer_params"]


async def test_push_that_never_arrives_ends_at_the_routers_own_deadline():
    clock = Clock()
    async with split("nixl", clock=clock, timeouts={"first_byte": "60s"}, retry={"attempts": 1}) as (router, sides):
        sides.decode.reply = never
        reply = asyncio.create_task(router.complete("rivers"))
        await until(lambda: sides.decode.active)

        def has_ended():
            clock.now_s += 10
            return sides.decode.cancelled

        await until(has_ended)
        assert (await reply).error_code == "upstream_timeout"


@each_protocol
async def test_a_clients_own_transfer_fields_reach_no_engine(protocol):
    forged = {
        "kv_transfer_params": {"do_remote_prefill": True, "remote_request_id": "forged"},
        "disaggregated_params": {"request_type": "generation_only", "encoded_opaque_state": "forged"},
        **dict.fromkeys(("bootstrap_host", "bootstrap_port", "bootstrap_room"), "forged"),
        **dict.fromkeys(("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"), "forged"),
    }
    async with split(protocol) as (router, sides):
        assert text_of(await router.complete("rivers", **forged)) == answer_to("rivers")
        assert [b"forged" in seen.body for side in sides.servers for seen in side.seen] == [False, False]
