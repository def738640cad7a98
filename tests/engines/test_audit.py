"""Predictions are set against what emulated ranks report. Wrong ones are named, set aside, and taken up again."""

import asyncio
import math
from contextlib import asynccontextmanager
from itertools import count

import pytest

from adp_router.sim.emulator import Emulator
from tests.support.hops import hop, in_blocks_of, without
from tests.support.mirrors import outcomes, until_ranks
from tests.support.publishers import free_address
from tests.support.routers import ids, running
from tests.support.stubs import Stub, usage
from tests.support.waiting import Clock, until

_starts = count()


@pytest.fixture
async def engine():
    async with Emulator(ranks=2, speed=math.inf, events_port=0, replay_port=0) as engine:
        yield engine


@asynccontextmanager
async def probing(engine, pool=None, **faults):
    pool = {"model": "emulated", **(pool or {})}
    async with (
        hop(engine.url, **faults) as faulty,
        running({"url": faulty.url, "cache": {"url": engine.url}}, pool=pool) as router,
    ):
        yield router


async def repeat_prompts(router, pairs):
    """Gives the replies to the repeats."""
    prompts = [ids(120, next(_starts)) for _ in range(pairs)]
    return [[await router.complete(prompt) for _ in range(2)][1] for prompt in prompts]


async def has_applied(router, events):
    return await outcomes(router, "applied") == events


def drift_warnings(caplog):
    return [record.getMessage() for record in caplog.records if "drift" in record.getMessage()]


async def test_right_predictions_raise_nothing(engine, caplog):
    async with probing(engine) as router:
        await repeat_prompts(router, 40)
        assert await router.metric("adp_predictions_total", outcome="exact") == 80
        assert await router.metric("adp_prediction_error_tokens_total") == await router.metric("adp_audit_drift") == 0
    assert not drift_warnings(caplog)


async def test_a_wrong_template_is_named_once_and_chats_still_find_their_rank(
    engine, emulated_tokenizer, tmp_path, caplog
):
    (template := tmp_path / "wrong.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    async with probing(engine, {"tokenizer": emulated_tokenizer, "chat_template": str(template)}) as router:
        for number in range(30):
            chat = {"model": "emulated", "messages": [{"role": "user", "content": f"{number} and so on, " * 30}]}
            first, *repeats = [await router.post(chat | {"max_tokens": 1}) for _ in range(3)]
            assert {reply.rank for reply in repeats} == {first.rank}
        assert await router.metric("adp_audit_drift") == 1
    (warning,) = drift_warnings(caplog)
    assert "tokenizer and chat template" in warning


async def test_a_wrong_block_size_is_named_and_trust_returns_when_it_is_put_right(engine, caplog):
    size = 64
    async with probing(engine, reply=lambda reply: in_blocks_of(size)(reply)) as router:
        await repeat_prompts(router, 30)
        assert await router.metric("adp_audit_drift") == 1
        assert await router.metric("adp_predictions_total", outcome="over") >= 16
        assert await router.metric("adp_prediction_error_tokens_total") >= 16 * 48
        size = 16
        replies = await repeat_prompts(router, 30)
        assert await router.metric("adp_audit_drift") == 0
    assert replies[-1].matched == replies[-1].cached == 112
    (warning,) = drift_warnings(caplog)
    assert "block size" in warning


async def test_prefixes_that_are_evicted_behind_other_prefills_are_no_drift():
    probe = {"/v1/probe": {"ranks": [{"rank": 0, "matched_tokens": 112}]}}
    async with (
        Stub({"usage": usage(120, 0)}, probe) as stub,
        running({"url": stub.url, "cache": {"url": stub.url}}, clock=Clock()) as router,
    ):
        stub.gate.clear()
        replies = asyncio.gather(*(router.complete(ids(120, at)) for at in range(20)))
        await until(lambda: stub.active == 20)
        stub.gate.set()
        await replies
        await until(lambda: len(router.lines) == 20)
        assert await router.metric("adp_predictions_total", outcome="over") == 20
        assert await router.metric("adp_audit_drift") == 0
        await repeat_prompts(router, 10)
        assert await router.metric("adp_audit_drift") == 1


async def test_a_salt_that_the_engine_drops_is_named(engine, caplog):
    async with probing(engine, body=without("cache_salt"), pool={"policy": "round-robin"}) as router:
        for _ in range(4):
            await router.complete(ids(120))
        for number in range(20):
            await router.complete(ids(120), cache_salt=f"salt-{number}")
    (warning,) = drift_warnings(caplog)
    assert "across salts" in warning


async def test_events_that_never_come_are_named_and_the_cache_is_learned(engine, caplog):
    async with running({"url": engine.url, "cache": {"address": free_address(), "bind": True}, "ranks": 1}) as router:
        replies = await repeat_prompts(router, 20)
    assert replies[-1].matched == replies[-1].cached == 112
    (warning,) = drift_warnings(caplog)
    assert "no KV events arrive" in warning


@pytest.mark.parametrize(("is_obeyed", "joined_late"), [(True, False), (True, True), (False, False), (False, True)])
async def test_blocks_that_turn_up_on_another_rank_show_an_ignored_pin(engine, caplog, is_obeyed, joined_late):
    clock = Clock()
    if joined_late:  # and with no replay, so that the mirrors are partial
        async with running(
            {"url": engine.url, "cache": {"source": "learned"}}, pool={"policy": "round-robin"}
        ) as router:
            await repeat_prompts(router, 1)
    async with hop(engine.url, pin=lambda given: given if is_obeyed else 1) as faulty:
        endpoint = {"url": faulty.url, "cache": {"address": engine.events_address}}
        async with running(endpoint, clock=clock, pool={"policy": "round-robin"}) as router:
            await until_ranks(router, "connected", [True, True])
            await until(lambda: all(engine.subscribers))
            for _ in range(12):
                await router.complete(ids(40, next(_starts)))
            await until(lambda: has_applied(router, 12))
            clock.now_s += 1
            router.router.scheduler.pools[0].audit.tick(clock())
            assert await router.metric("adp_audit_pin_ignored") == (not is_obeyed)
    assert caplog.text.count("ignores the rank pin") == (not is_obeyed)


@pytest.mark.slow
async def test_endpoints_that_obey_the_pin_do_not_hide_one_that_ignores_it(engine, caplog):
    clock = Clock()
    async with (
        Emulator(ranks=14, speed=math.inf, events_port=0) as obedient,
        hop(engine.url, pin=lambda _: 1) as faulty,
        running(
            {"url": obedient.url, "cache": {"address": obedient.events_address}},
            {"url": faulty.url, "cache": {"address": engine.events_address}},
            clock=clock,
            pool={"policy": "round-robin"},
        ) as router,
    ):
        await until_ranks(router, "connected", [True] * 16)
        await until(lambda: all(engine.subscribers) and all(obedient.subscribers))
        for _ in range(64):
            await router.complete(ids(40, next(_starts)))
        await until(lambda: has_applied(router, 64))
        clock.now_s += 1
        router.router.scheduler.pools[0].audit.tick(clock())
        assert await router.metric("adp_audit_pin_ignored") == 1
    assert caplog.text.count("Blocks turn up on other ranks of b") == 1
