"""What a mirror gives up when the budget is spent, and what the router says of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adp_router.cache.kernels import ALIAS, PARENT
from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable
from adp_router.fleet.budget import shortfall
from adp_router.reuse.tiers import LowerTiers, Offloaded, Tier
from tests.reuse.common import path_keys
from tests.support.arrays import u64
from tests.support.mirrors import Mirrored, matches, outcomes, until_matches, until_ranks
from tests.support.publishers import Publisher, batch, stored
from tests.support.routers import ids, running
from tests.support.stubs import Stub
from tests.support.tables import grow
from tests.support.waiting import until

SYSTEM = list(range(1000, 1500))


def tokenwise(tokens, skip=0):
    """SGLang's event at a page size of 1."""
    names = [0]
    for token in tokens:
        names.append(hash((names[-1], token)))
    parent = names[skip] if skip else None
    return stored([], block_hashes=names[skip + 1 :], parent_block_hash=parent, token_ids=tokens[skip:], block_size=1)


def chat(number, length=500):
    return [*SYSTEM, *ids(length, start=number + 1)]


def held(table, lane):
    return {row[ALIAS]: row[PARENT] for part in table.export(lane, 100) for row in part.tolist()}


def test_a_system_prompt_that_is_only_ever_hit_outlasts_chats_and_other_prompts():
    rank = Mirrored(10_000 * BYTES_PER_BLOCK)
    rank.take(batch(tokenwise(SYSTEM)))
    for number in range(100):
        rank.take(batch(tokenwise(chat(number), skip=500), tokenwise(ids(500, start=5000 + number))))
        assert rank.match([*SYSTEM, 0]) == 500
    assert [rank.match([*chat(number), 0]) for number in (0, 80, 95, 99)] == [500, 500, 1000, 1000]
    assert not rank.mirror.partial, "nothing was orphaned"


def test_a_chat_that_goes_on_keeps_its_first_turns_and_one_that_has_ended_goes_whole():
    rank, long = Mirrored(1000 * BYTES_PER_BLOCK), ids(400, start=7)
    rank.take(batch(tokenwise(SYSTEM[:100])))
    for at in range(400):
        rank.take(batch(tokenwise(long[: at + 1], skip=at), tokenwise(ids(10, start=5000 + at))))
    assert (rank.match([*long, 0]), rank.match(SYSTEM)) == (400, 0)


def test_a_prompt_longer_than_the_budget_keeps_its_head():
    rank = Mirrored(100 * BYTES_PER_BLOCK)
    rank.take(batch(tokenwise(SYSTEM)))
    assert (rank.match(SYSTEM), rank.table.evicted_blocks) == (100, 400)


def test_a_lower_tier_keeps_its_system_prompt_too():
    table = BlockTable(40 * BYTES_PER_BLOCK)
    gpu = table.open_lane()
    tiers = LowerTiers(table, gpu)
    grow(table, gpu, None, u64([1, 2]), u64([1, 2]))
    tiers.apply(Offloaded(Tier.CPU, u64([1, 2])))
    for start in range(10, 200, 2):
        grow(table, gpu, 2, own := u64([start, start + 1]), own)
        tiers.apply(Offloaded(Tier.CPU, own))
        table.remove(gpu, own)
    assert {1, 2, 198, 199} <= held(table, tiers.lanes[Tier.CPU]).keys()
    assert table.evicted_blocks


paths = st.lists(st.integers(1, 3), min_size=1, max_size=6)
steps = st.lists(st.tuples(st.sampled_from(["grow"] * 6 + ["remove", "touch", "clear"]), st.integers(0, 1), paths))


@given(st.sampled_from([1, 3, 8, 20]), steps, st.booleans())
def test_the_budget_never_takes_a_block_that_another_follows(capacity, steps, removes_leaves):
    table = BlockTable(capacity * BYTES_PER_BLOCK)
    lanes, learned = [table.open_lane(), table.open_lane()], table.open_lane()
    for step, which, path in steps:
        lane, keys = lanes[which], u64(path_keys(path))
        if step == "grow":
            grow(table, lane, None, keys, keys)
        elif step == "touch":
            table.touch(learned, keys)
        elif step == "clear":
            table.clear(lane)
        elif not (removes_leaves and any(key // 10 == keys[-1] for key in held(table, lane))):
            table.remove(lane, keys[-1:])
        for lane in lanes:
            blocks = held(table, lane)
            assert len(blocks) == table.size(lane)
            if removes_leaves:
                assert all(parent == (key // 10 or key) for key, parent in blocks.items())
        assert table.used_bytes <= capacity * BYTES_PER_BLOCK


def test_a_lookup_changes_nothing():
    rank = Mirrored()
    rank.take(batch(tokenwise(SYSTEM), tokenwise(ids(100))))

    def memory():
        return [array.tobytes() for array in vars(rank.table).values() if isinstance(array, np.ndarray)]

    before = memory()
    assert (rank.match(SYSTEM), memory()) == (499, before)


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_router_keeps_the_system_prompt_and_says_that_its_mirror_is_full(tmp_path, caplog, restarts):
    settings = {"limits": {"mirror_memory": "128KiB"}, "snapshots": {"folder": str(tmp_path)}}
    async with Publisher(kept=1) as rank, Stub() as engine:
        await rank.publish(tokenwise(SYSTEM), tokenwise(chat(0), skip=500), lost=True)
        endpoint = {"url": engine.url, "cache": rank.cache}
        if restarts:
            async with running(endpoint, **settings) as router:
                await rank.subscribed()
                await until_matches(router, SYSTEM, [499])
        async with running(endpoint, **settings) as router:
            await rank.subscribed()
            await until_ranks(router, "connected", [True])
            await until_ranks(router, "partial", [False])
            for number in range(1, 20):
                await rank.publish(tokenwise(chat(number), skip=500))
            await until_matches(router, chat(19), [999])
            assert (await matches(router, chat(1)), await outcomes(router, "orphaned")) == ([500], 0)
            await until_ranks(router, "partial", [True])
            await until(lambda: "The mirror of a/0 is full" in caplog.text)


async def test_a_router_warns_of_caches_that_cannot_fit_before_they_fill(caplog):
    info = {"dp_size": 1, "page_size": 1, "max_total_num_tokens": 8_000_000}
    async with Publisher() as rank, Stub(routes={"/server_info": info}) as engine:
        async with running({"url": engine.url, "engine": "sglang", "cache": rank.cache}):
            await until(lambda: "8,000,000 blocks" in caplog.text)
    assert "set it to 470MiB, or start SGLang with a larger --page-size" in caplog.text


def test_caches_that_fit_need_no_advice():
    assert shortfall([(8_000_000, 64)] * 32, 256 * 2**20) is None
    assert "page-size" not in shortfall([(8_000_000, 16)] * 32, 256 * 2**20)[1]
