"""A backlog of events waits outside the router, and none of it is lost for that."""

import asyncio

import pytest
import zmq

from adp_router.engines import client, zmq_feed, zmq_replay
from adp_router.engines.zmq_replay import MAX_QUEUED_BATCHES, open_socket, receive
from tests.engines import test_trtllm as trtllm
from tests.engines.test_feeds import HOT, following, is_partial
from tests.support.mirrors import matches, outcomes, until_matches, until_ranks
from tests.support.publishers import Publisher, removed, stored
from tests.support.routers import ids


def test_a_replay_socket_that_is_not_read_takes_in_only_a_few_batches():
    """In one process ZMQ has no kernel buffer between the two queues, so what is received was all that they held."""
    with zmq.Context() as context, open_socket(context, zmq.DEALER, "") as ours:
        with context.socket(zmq.DEALER) as engine:
            engine.sndhwm, engine.linger = 1, 0
            engine.bind("inproc://events")
            ours.connect("inproc://events")
            for _ in range(1000):
                if engine.poll(0, zmq.POLLOUT):
                    engine.send(b"batch")
            assert len(list(iter(lambda: receive(ours), None))) == MAX_QUEUED_BATCHES + 1 < 20


@pytest.mark.parametrize("kept", [slice(0), slice(-1, None), slice(8, None)], ids=["no end", "only the end", "a hole"])
async def test_a_replay_that_overflows_the_engines_socket_is_asked_for_again(monkeypatch, kept):
    monkeypatch.setattr(zmq_feed, "_SURE_BATCHES", 3)
    monkeypatch.setattr(zmq_replay, "_REPLAY_PAUSE_S", 0.01)

    class Overflowing(Publisher):
        async def answer_replay(self, first):
            messages = await super().answer_replay(first)
            return messages if len(messages) <= 5 else messages[:5] + messages[5:][kept]

    prompts = [ids(17, start) for start in range(10, 30)]
    async with Overflowing() as rank:
        for prompt in prompts:
            await rank.publish(stored(prompt))
        await rank.publish(removed(prompts[0]))
        async with following(rank) as router:
            assert [await matches(router, prompt) for prompt in prompts] == [[0]] + [[16]] * 19
            assert [await outcomes(router, outcome) for outcome in ("replayed", "gap")] == [21, 0]
            assert not await is_partial(router)


async def test_a_mirror_is_not_trusted_after_a_break_that_replay_does_not_answer_for(monkeypatch):
    async with Publisher() as rank, following(rank) as router:
        await rank.publish(stored(HOT))
        await until_matches(router, HOT, [48])
        monkeypatch.setattr(zmq_replay, "_REPLAY_TIMEOUT_S", 0.01)
        rank.answer_replay = lambda first: asyncio.sleep(0, [])
        await rank.close()
        await rank.start()
        await until_matches(router, HOT, [0])
        assert await is_partial(router)


@pytest.mark.parametrize("reply", ["[" + "1," * 2**16 + "1]", "[{"], ids=["too long", "garbled"])
async def test_a_poll_that_cannot_be_taken_in_is_a_gap(monkeypatch, reply):
    monkeypatch.setattr(client, "_MAX_REPLY_BYTES", 2**16)
    async with trtllm.polling() as (server, router):
        server.emit(trtllm.stored(HOT))
        await until_matches(router, HOT, [48])
        server.routes["/kv_cache_events"] = reply
        await until_ranks(router, "partial", [True])
        assert await matches(router, HOT) == [0]
