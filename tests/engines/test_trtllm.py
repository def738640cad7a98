"""`trtllm-serve`, as a mock that is written from a description of its source."""

from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.mirrors import matches, outcomes, until_matches, until_ranks
from tests.support.publishers import BLOCK, hashes
from tests.support.routers import ids, running
from tests.support.stubs import Stub

HOT, LAST = ids(49), ids(49, start=2)
CREATED = {"type": "created", "num_blocks_per_cache_level": [100]}


class Server(Stub):
    def __init__(self):
        super().__init__(routes={"/server_info": {"tokens_per_block": BLOCK}, "/kv_cache_events": self._drain})
        self.pending, self.next_ids, self.reads = [], Counter(), 0

    def emit(self, *events, **envelope):
        rank = envelope.get("attention_dp_rank", 0)
        for data in events:
            self.pending.append({"event_id": self.next_ids[rank], "window_size": 4096, "data": data, **envelope})
            self.next_ids[rank] += 1

    async def _drain(self, request):
        self.reads += 1
        events, self.pending = self.pending, []
        return web.json_response(events)


def stored(tokens, salt=None, name=int):
    """The last block is stored in part."""
    blocks = [
        {
            "type": "stored_block",
            "block_hash": name(block_hash),
            "tokens": [{"token_id": token, "token_extra_id": 0} for token in tokens[at * BLOCK : (at + 1) * BLOCK]],
            "cache_salt": salt,
        }
        for at, block_hash in enumerate([*hashes(tokens, salt), 7])
    ]
    return {"type": "stored", "parent_hash": None, "blocks": blocks}


def removed(tokens, name=int):
    return {"type": "removed", "block_hashes": [name(block_hash) for block_hash in hashes(tokens)[1:]]}


@asynccontextmanager
async def polling():
    async with (
        Server() as server,
        running({"url": server.url, "engine": "trtllm", "cache": {"source": "events"}}) as router,
    ):
        server.emit(CREATED)
        yield server, router


@pytest.mark.parametrize("name", [int, hex])
async def test_polled_events_are_mirrored_by_salt(name):
    async with polling() as (server, router):
        server.emit(stored(HOT, name=name), stored(LAST, "red", name), {"type": "updated", "block_hash": 1})
        server.pending.append("nonsense")
        server.emit(removed(HOT, name))
        await until_matches(router, HOT, [16])
        assert [await matches(router, LAST, cache_salt=salt) for salt in ("red", None)] == [[48], [0]]
        assert [await outcomes(router, outcome) for outcome in ("unreadable", "gap")] == [1, 0]


async def test_a_block_stays_while_any_inner_rank_has_it():
    async with polling() as (server, router):
        server.emit(stored(HOT), attention_dp_rank=0)
        server.emit(stored(HOT), removed(HOT), stored(LAST), attention_dp_rank=1)
        await until_matches(router, LAST, [48])
        assert await matches(router, HOT) == [48]


@pytest.mark.parametrize(("next_id", "is_partial"), [(50, True), (0, False)])
async def test_a_gap_or_a_restart_forgets_the_server(next_id, is_partial):
    async with polling() as (server, router):
        server.emit(stored(HOT))
        await until_matches(router, HOT, [48])
        server.next_ids[0] = next_id
        server.emit(stored(LAST))
        await until_matches(router, LAST, [48])
        assert await matches(router, HOT) == [0]
        await until_ranks(router, "partial", [is_partial])


async def test_a_sibling_rank_hides_no_gap():
    async with polling() as (server, router):
        server.emit(stored(HOT))
        server.emit(CREATED, stored(LAST), removed(LAST), attention_dp_rank=1)
        await until_matches(router, LAST, [16])
        assert (await matches(router, HOT), await outcomes(router, "gap")) == ([48], 0)
        server.next_ids[0] += 1
        server.emit(stored(LAST))
        await until_matches(router, LAST, [48])
        assert (await matches(router, HOT), await outcomes(router, "gap")) == ([0], 1)


@pytest.mark.parametrize("windows", [(128, 8192), (8192, 128), (8192, 8192)])
async def test_the_group_of_layers_with_the_largest_window_is_followed_whatever_its_number(windows):
    whole = windows.index(8192)
    async with polling() as (server, router):
        for group, window in enumerate(windows):
            server.emit(stored(HOT), layer_group_id=group, window_size=window)
        server.emit(removed(HOT), layer_group_id=1 - whole, window_size=windows[1 - whole])
        server.emit(stored(LAST), layer_group_id=whole, window_size=8192)
        await until_matches(router, LAST, [48])
        assert await matches(router, HOT) == [48]
        server.emit(removed(HOT), layer_group_id=whole, window_size=8192)
        await until_matches(router, HOT, [16])
        await until_ranks(router, "partial", [False])


async def test_a_token_that_is_an_images_digest_keeps_the_text_before_it():
    event = stored(HOT)
    event["blocks"][1]["tokens"][3]["token_id"] = "9f" * 32
    async with polling() as (server, router):
        server.emit(event)
        await until_matches(router, HOT, [16])
        assert await matches(router, [*HOT[:19], 0, *HOT[20:]]) == [16]
        assert await outcomes(router, "unreadable") == 0


async def test_by_default_no_event_is_taken_and_a_chat_gets_one_id_and_no_pin():
    opening = [{"role": "user", "content": "Hello"}]
    later = [*opening, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "So?"}]
    async with Server() as server, running({"url": server.url, "engine": "trtllm"}) as router:
        for messages in (opening, later, later[2:]):
            await router.post({"messages": messages})
        await router.post({"messages": opening}, headers={"x-session-id": "mine"})
    first, second, other, own = (seen.headers["x-session-id"] for seen in server.seen)
    assert first == second != other
    assert (own, server.reads, {seen.pin for seen in server.seen}) == ("mine", 0, {None})
