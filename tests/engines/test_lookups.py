"""A mirror predicts the hits that the engines' own caches gave. tests/data/events has the recordings."""

import json
from base64 import b64decode
from collections import defaultdict
from contextlib import AsyncExitStack

import numpy as np
import pytest

from adp_router.cache.keys import Lookahead, Prompt, Scope
from adp_router.probe import frames, rounds
from tests.support.mirrors import Mirrored, until_ranks
from tests.support.paths import DATA
from tests.support.publishers import Publisher, batch, stored
from tests.support.routers import ids, running, through
from tests.support.stubs import Stub
from tests.support.waiting import until

LAYOUTS = defaultdict(list)
for path in sorted((DATA / "events").glob("*.jsonl")):
    for row in map(json.loads, path.read_text().splitlines()):
        LAYOUTS[row["layout"]].append(row | {"batches": list(map(b64decode, row["batches"]))})


@pytest.mark.parametrize(
    "layout", ["page 1", "pairs, page 1", "pairs, page 16", "eagle", "look-ahead 1", "look-ahead 3"]
)
def test_every_recorded_hit_is_predicted(layout):
    rank, predicted = Mirrored(), []
    rank.mirror.has_draft_model = layout != "page 1"
    for row in LAYOUTS[layout]:
        predicted.append(rank.match(row["tokens"], salt=row["salt"]))
        for payload in row["batches"]:
            rank.take(payload)
    assert predicted == [row["hit"] for row in LAYOUTS[layout]]
    assert np.count_nonzero(predicted) > 5
    assert (rank.unreadable, rank.mirror.partial) == (0, False)


async def predict_each(router, mirroring, rank, rows):
    feeds, predicted = mirroring.router.scheduler.pools[0].feeds, []
    for row in rows:
        body = {"model": "smol", "prompt": row["tokens"], "cache_salt": row["salt"]}
        predicted.append((await router.admin("/v1/explain", body)).json["ranks"][0]["matched_tokens"])
        await rank.publish(payload=row["batches"][0])
        (feed,) = feeds.of_rank.values()
        await until(lambda feed=feed: feed.position and feed.position.seq == rank.seq - 1 and not feed.is_amid_batch)
    return predicted


@pytest.mark.parametrize(
    ("layout", "front"),
    [
        ("pairs, page 1", "of today"),
        ("pairs, page 16", "of today"),
        ("pairs, page 16", "of the first release"),
        ("look-ahead 1", "of today"),
        ("eagle", "of today"),
    ],
)
async def test_a_sidecar_tells_its_front_the_same(layout, front, monkeypatch):
    if front == "of the first release":
        monkeypatch.setattr(rounds, "LOOKAHEAD_HASH_NAME", None)
    rows, pool = LAYOUTS[layout], {"model": "smol", "probe_timeout": "10s"}
    async with AsyncExitStack() as stack:
        rank, engine = await stack.enter_async_context(Publisher()), await stack.enter_async_context(Stub())
        endpoint = {"url": engine.url, "cache": rank.cache | {"eagle": layout == "eagle"}}
        sidecar = await stack.enter_async_context(running(endpoint, pool=pool))
        router = await stack.enter_async_context(running(through(sidecar), pool=pool))
        await rank.subscribed()
        await until_ranks(router, "connected", [True])
        assert await predict_each(router, sidecar, rank, rows) == [row["hit"] for row in rows]


async def test_keys_that_look_ahead_outlast_a_restart(tmp_path):
    rows, predicted = LAYOUTS["look-ahead 1"], []
    settings = {"pool": {"model": "smol"}, "snapshots": {"folder": str(tmp_path)}}
    async with Publisher(kept=1) as rank, Stub() as engine:
        for part in (rows[:20], rows[20:]):
            async with running({"url": engine.url, "cache": rank.cache}, **settings) as router:
                await rank.subscribed()
                await until_ranks(router, "connected", [True])
                predicted += await predict_each(router, router, rank, part)
    assert predicted == [row["hit"] for row in rows]


def test_a_match_that_a_front_has_found_does_not_lose_a_second_block():
    rank, tokens = Mirrored(), np.array([32])
    rank.mirror.has_draft_model = True
    rank.take(batch(stored(ids(49))))
    rank.mirror.rule.match(rank.table, np.array([rank.mirror.lane]), Prompt.unread(Scope("smol"), 49), "smol", tokens)
    assert tokens.tolist() == [rank.match(ids(49))] == [32]


def test_blocks_that_were_named_by_another_rule_are_given_up():
    rank, old, new = Mirrored(), ids(33), ids(33, start=2)
    rank.take(batch(stored(old)))
    rank.take(batch(stored(new, lookahead_token_ids=[new[16:17], new[32:]])))
    assert (rank.table.size(rank.mirror.lane), rank.mirror.partial, rank.match(new)) == (2, True, 32)


@pytest.mark.parametrize("beyond", [[[], []], [[1], ["x"]], [[1], 7]])
def test_look_ahead_tokens_that_are_none_make_the_event_unreadable(beyond):
    rank = Mirrored()
    rank.take(batch(stored(ids(33), lookahead_token_ids=beyond)))
    assert (rank.unreadable, rank.mirror.rule) == (1, None)


def test_key_sets_that_are_cut_short_or_too_many_are_refused():
    keys = np.arange(3, dtype=np.uint64)
    whole, many = (frames.write_key_sets(1, 16, {Lookahead(at): keys for at in range(count)})[5:] for count in (2, 6))
    assert frames.read_query(frames.KEY_SETS, whole, "smol")[1].keys(16, "smol", Lookahead(1)).tolist() == [0, 1, 2]
    for payload in (whole[:16], whole[:-1], whole + b"\0", many):
        with pytest.raises(frames.FrameError):
            frames.read_query(frames.KEY_SETS, payload, "smol")
