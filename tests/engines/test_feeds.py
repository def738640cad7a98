"""A running router follows ZMQ events through gaps and restarts, its own and the engine's."""

import asyncio
from base64 import b64decode
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

from adp_router.engines import zmq_feed
from adp_router.fleet import feeds, snapshots
from tests.support.mirrors import matches, outcomes, recorded, recorded_steps, until_matches, until_ranks
from tests.support.publishers import Publisher, batch, hashes, removed, stored
from tests.support.routers import ids, running, through
from tests.support.stubs import Stub, usage
from tests.support.waiting import until

HOT, COLD, LAST = ids(49), ids(49, start=2), ids(49, start=3)
KEPT = 4


@asynccontextmanager
async def following(*publishers, engine=None, **settings):
    """Each publisher is the one rank of an endpoint."""
    async with (
        engine or Stub() as engine,
        running(*({"url": engine.url, "cache": one.cache} for one in publishers), **settings) as router,
    ):
        for publisher in publishers:
            await publisher.subscribed()
        await until_ranks(router, "connected", [True] * len(publishers))
        yield router


async def is_partial(router):
    return (await router.ranks())["a/0"]["partial"]


@pytest.mark.parametrize("connect", [False, True])
async def test_recorded_events_of_a_salted_adapter_request_make_its_repeat_a_full_match(connect):
    step = next(step for step in recorded_steps() if step["step"] == "lora-and-salt")
    async with Publisher(connect=connect) as rank, following(rank, pool={"model": "smol"}) as router:
        await rank.publish(payload=step["batches"][0])
        await until(lambda: outcomes(router, "applied"))
        scopes = [("adapter-a", "salt-A"), ("smol", "salt-A"), ("adapter-a", None)]
        replies = [await router.complete(step["prompt"], model=model, cache_salt=salt) for model, salt in scopes]
    assert [reply.matched for reply in replies] == [128, 0, 0]


async def test_a_recorded_replay_is_read():
    exchange, step = recorded("vllm-0.32.0-replay.jsonl")[0], recorded_steps()[-1]

    class Recorded(Publisher):
        async def answer_replay(self, first):
            return [list(map(b64decode, frames)) for frames in exchange["received_b64"]]

    async with Recorded() as rank, following(rank) as router:
        assert await matches(router, step["prompt"]) == [672]
        assert await outcomes(router, "replayed") == 2
        assert await is_partial(router)  # it began at batch 16


@pytest.mark.parametrize("topic_in_replay", [True, False])
async def test_a_lost_removal_is_replayed_once_and_in_order(topic_in_replay):
    async with Publisher(topic_in_replay=topic_in_replay) as rank, following(rank) as router:
        await rank.publish(stored(HOT))
        await rank.publish(stored(COLD))
        await rank.publish(removed(HOT), removed(COLD, skip=1), lost=True)
        await rank.publish(stored(COLD, skip=1))
        await until(lambda: outcomes(router, "replayed"))
        await rank.publish(removed(COLD, skip=2), stored(LAST))  # it would stay, had it been stored twice
        await until_matches(router, LAST, [48])
        assert [await matches(router, prompt) for prompt in (HOT, COLD)] == [[0], [32]]
        assert rank.replays == [0, 1]
        assert not await is_partial(router)


@pytest.mark.parametrize("options", [{"replay": False}, {"kept": 1}])
async def test_a_gap_that_cannot_be_replayed_is_distrusted_and_reported(options):
    async with Publisher(**options) as rank, following(rank) as router:
        await rank.publish(stored(HOT))
        await until_matches(router, HOT, [48])
        await rank.publish(removed(HOT), lost=True)
        await rank.publish(stored(LAST))
        await until_matches(router, LAST, [48])
        assert await matches(router, HOT) == [0]
        assert await outcomes(router, "gap") == await router.metric("adp_rank_partial") == 1
        await rank.publish({"type": "AllBlocksCleared"})
        await until_ranks(router, "partial", [False])


@pytest.mark.parametrize("how", ["clear", "count from 0", "restart", "restart with no replay", "overtaking restart"])
async def test_a_restart_or_a_clear_forgets_that_rank_alone(how):
    first = Publisher(replay=how != "restart with no replay")
    async with first, Publisher() as second, following(first, second) as router:
        for rank in (first, second, first):
            await rank.publish(stored(HOT))
        await until_matches(router, HOT, [48, 48])
        if how == "clear":
            await first.publish({"type": "AllBlocksCleared"})
        elif how == "count from 0":
            first.seq = 0
            await first.publish(stored(COLD))
        else:
            await first.close()
            await first.start()
            for _ in range(5 * (how == "overtaking restart")):  # its count passes the old one unseen
                await first.publish(stored(COLD), lost=True)
            await first.subscribed()
        await until_matches(router, HOT, [0, 48])
        await first.publish(stored(LAST))
        await until_matches(router, LAST, [48, 0])
        assert not await is_partial(router)


async def test_unreadable_messages_are_counted_and_skipped():
    async with Publisher() as rank, following(rank) as router:
        await rank.publish(stored(HOT))
        for frames in ([b"alone"], [b"kv", b"short", b""], [b"kv", b"\xff" * 8, b""]):
            await rank.send_frames(frames)
        await rank.publish(payload=b"\xc1")
        await rank.publish(["BlockStored"], stored(LAST))
        await until_matches(router, LAST, [48])
        assert (await matches(router, HOT), await outcomes(router, "unreadable")) == ([48], 5)


@pytest.mark.slow
async def test_the_loop_turns_amid_a_batch_and_every_event_is_counted(monkeypatch):
    monkeypatch.setattr(zmq_feed, "_TURN_S", -1)
    long = ids(16 * 300 + 1)
    evictions = [removed(long, block_hashes=[block_hash]) for block_hash in hashes(long)[:0:-1]]
    async with Publisher() as rank, following(rank) as router:
        (feed,) = router.router.scheduler.pools[0].feeds.of_rank.values()
        await rank.publish(stored(long), *evictions, stored(LAST))
        async with asyncio.timeout(10):
            while not feed.is_amid_batch:  # noqa: ASYNC110 - it looks at each turn of the loop
                await asyncio.sleep(0)
        await until_matches(router, LAST, [48])
        assert (await matches(router, long), await outcomes(router, "applied")) == ([16], 301)


async def test_a_port_check_on_the_event_socket_is_not_the_engine_leaving():
    async with Publisher(connect=True, replay=False) as rank, following(rank) as router:
        await rank.publish(stored(HOT))
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(rank.address).port)
        writer.write_eof()
        await reader.read()
        writer.close()
        for prompt in (COLD, LAST):
            await rank.publish(stored(prompt))
            await until_matches(router, prompt, [48])
        assert await matches(router, HOT) == [48]
        assert (await router.ranks())["a/0"]["connected"]


async def test_a_second_router_learns_while_the_first_has_the_event_port(caplog):
    async with Publisher(connect=True) as rank, Stub() as engine:
        endpoint = {"url": engine.url, "cache": rank.cache}
        first = running(endpoint)
        await first.__aenter__()
        async with running(endpoint) as second:
            source = (await second.ranks())["a/0"]["source"]
            await first.__aexit__(None, None, None)
            await until_ranks(second, "source", ["events"])
    assert source == "learned"
    assert caplog.text.count("cannot be read, so its cache is learned") == 1


async def wrap(rank):
    for start in range(10, 10 + 2 * KEPT):
        await rank.publish(stored(ids(17, start)))


async def test_a_late_router_reports_partial_knowledge_and_learns_the_hot_prompt():
    async with Publisher(kept=KEPT) as rank:
        await rank.publish(stored(HOT))
        await wrap(rank)
        async with following(rank, engine=Stub({"usage": usage(49, 48)})) as router:
            await rank.publish(stored(HOT + COLD, skip=3))
            await until(lambda: outcomes(router, "orphaned"))
            assert await is_partial(router)
            assert [(await router.complete(HOT)).matched for _ in range(2)] == [0, 48]
            assert (await router.complete(HOT, cache_salt="other")).matched == 0


@pytest.mark.parametrize("before_the_router", [True, False])
async def test_a_backlog_that_is_older_than_the_replay_is_no_restart(before_the_router):
    """A publisher that connects keeps its batches while no router listens. A slow router falls behind as well."""
    payloads = [batch(stored(ids(17, start))) for start in range(10, 10 + 3 * KEPT)]

    async def queue():
        for payload in payloads:
            await rank.publish(payload=payload, lost=True)

    async with Publisher(connect=True, kept=KEPT) as rank:
        if before_the_router:
            await queue()
        async with following(rank) as router:
            if not before_the_router:
                await queue()
            for seq, payload in enumerate(payloads[1:], 1):
                await rank.send_frames([b"kv", seq.to_bytes(8, "big"), payload])
            await rank.publish(stored(HOT))
            await until_matches(router, HOT, [48])
            assert not await outcomes(router, "restart")
            assert len(rank.replays) == (1 if before_the_router else 2)


async def test_a_late_sidecar_learns_the_hot_prompt_for_every_front():
    async with Publisher(kept=KEPT) as rank:
        await rank.publish(stored(HOT))
        await wrap(rank)
        async with following(rank, engine=Stub({"usage": usage(49, 48)})) as sidecar:
            endpoint = through(sidecar)
            async with running(endpoint) as front, running(endpoint) as other_front:
                assert [(await router.complete(HOT)).matched for router in (front, other_front)] == [0, 48]


@asynccontextmanager
async def after_a_first_router(folder):
    """It saw the hot prompt, which has since left the replay buffer."""
    async with Publisher(kept=KEPT) as rank:
        async with following(rank, snapshots={"folder": str(folder)}) as router:
            await rank.publish(stored(HOT, salt="a-secret-salt"), stored(COLD), stored(COLD, skip=2))
            await until_matches(router, COLD, [48])
            for start in range(10, 10 + 2 * KEPT):
                await rank.publish(stored(ids(17, start)))
                await until_matches(router, ids(17, start), [16])
        yield rank


async def test_a_snapshot_brings_back_what_the_buffer_has_lost(tmp_path):
    async with after_a_first_router(tmp_path) as rank:
        await rank.publish(removed(COLD, skip=2), stored(LAST))
        async with following(rank, snapshots={"folder": str(tmp_path)}) as router:
            assert await matches(router, HOT, cache_salt="a-secret-salt") == [48]
            assert [await matches(router, prompt) for prompt in (HOT, COLD, LAST)] == [[0], [48], [48]]
            assert not await is_partial(router)
            await rank.publish(removed(COLD, skip=2))
            await until_matches(router, COLD, [32])
    (snapshot,) = tmp_path.iterdir()
    assert b"a-secret-salt" not in snapshot.read_bytes()
    assert snapshot.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("change", ["engine restarted", "buffer wrapped", "damaged", "cut short", "newer format"])
async def test_a_snapshot_that_cannot_be_vouched_for_is_not_used(tmp_path, caplog, change):
    async with after_a_first_router(tmp_path) as rank:
        (snapshot,) = tmp_path.iterdir()
        whole = snapshot.read_bytes()
        edits = {
            "damaged": whole[:-1] + b"\x07",
            "cut short": whole[:20],
            "newer format": whole.replace(b'"version":2', b'"version":99'),
        }
        snapshot.write_bytes(edits.get(change, whole))
        if change == "engine restarted":
            await rank.close()
            await rank.start()
        elif change == "buffer wrapped":
            await wrap(rank)
        async with following(rank, snapshots={"folder": str(tmp_path)}) as router:
            assert await matches(router, COLD) == [0]
            assert await is_partial(router) == (change != "engine restarted")
    assert ("is not used" in caplog.text) == (change in edits)


@pytest.mark.slow
async def test_events_that_come_while_a_snapshot_is_taken_wait_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(feeds, "_BLOCKS_A_TURN", 1)
    long = ids(16 * 5000 + 1)
    async with Publisher() as rank, following(rank, snapshots={"folder": str(tmp_path)}) as router:
        await rank.publish(stored(long))
        await until_ranks(router, "known_blocks", [5000])
        saving = asyncio.create_task(router.router.scheduler.pools[0].feeds.save())
        await asyncio.sleep(0)
        await rank.publish(removed(long, skip=1))
        await saving
        (path,) = tmp_path.iterdir()
        state, blocks = snapshots.read(path)
        assert (state.seq, blocks[::-1, 1].tolist()) == (0, hashes(long))
        await until_ranks(router, "known_blocks", [1])


async def test_a_snapshot_that_cannot_be_written_stops_nothing(tmp_path, caplog):
    (tmp_path / "file").touch()
    settings = {"folder": str(tmp_path / "file" / "folder"), "interval": "20ms"}
    async with Publisher() as rank, following(rank, snapshots=settings) as router:
        await rank.publish(stored(HOT))
        await until(lambda: "cannot be written" in caplog.text)
        assert (await router.complete(HOT)).matched == 48
