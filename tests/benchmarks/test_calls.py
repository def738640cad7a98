"""What a request costs, as a count of calls of the router's own functions, which no noisy machine can change.

`scripts/bench` shows that CPU time follows this count. If a change needs more calls, take others away.
"""

import asyncio
import math
import sys
from collections import Counter
from contextlib import AsyncExitStack, contextmanager
from itertools import count
from pathlib import Path

import pytest
from aiohttp import web

from adp_router.observe import decisions
from tests.support.paths import ROOT
from tests.support.routers import CHAT, running, through
from tests.support.stubs import SSE, Stub, usage
from tests.support.topologies import DONE, TOKEN_EVENT
from tests.support.waiting import until

SOURCES = str(ROOT / "router"), str(ROOT / "policies")
UNUSED_FEATURES = [
    *("experiments/*", "extproc/*", "transfer/*", "reuse/*", "lmcache/*", "control/*", "workers/*", "proxy/pair.py"),
    *("request/spans.py", "request/tenants.py", "request/isolation.py", "request/splitting.py", "request/turns.py"),
    *("dispatch/pair*.py", "dispatch/split_binding.py", "dispatch/working_set.py", "dispatch/sharing.py"),
    *("dispatch/waiting.py", "dispatch/credit.py", "observe/legs.py", "observe/recording.py", "scheduler/trials.py"),
    *("adp_policies/split*.py", "adp_policies/waves.py", "fleet/reusing.py", "fleet/shortlist.py"),
]
_serials = count()


@pytest.fixture(autouse=True)
def _inputs_are_read_once(monkeypatch):
    monkeypatch.setattr(decisions, "INPUTS_LAST_S", math.inf)


@contextmanager
def counting():
    """By file. A coroutine counts again each time that it resumes."""
    calls = Counter()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCES):
            calls[frame.f_code.co_filename] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


async def fewest_calls(router, send):
    """Timers add to some requests, so the cheapest of many is the one that nothing disturbed."""
    counts = []
    for _ in range(40):
        lines = len(router.lines)
        with counting() as calls:
            await send()
            await until(lambda lines=lines: len(router.lines) > lines)
        counts.append(calls)
    return min(counts[8:], key=Counter.total)


def chat(turns=3, **fields):
    """Only its last message is new."""
    history = [{"role": ("user", "assistant")[at % 2], "content": f"message {at} " * 20} for at in range(turns)]
    return {"model": "emulated", "messages": [*history, {"role": "user", "content": f"{next(_serials)}?"}], **fields}


async def start(stack, tokenizer, reply=None, *, ranks=8, has_sidecar=False):
    engine = await stack.enter_async_context(Stub(reply or {"choices": [], "usage": usage()}))
    endpoint = {"url": engine.url, "ranks": ranks, "lockstep": False}
    settings = {"health": {"interval": "1h", "load_interval": "1h"}}
    if has_sidecar:
        endpoint = through(await stack.enter_async_context(running(endpoint, pool={"model": "emulated"}, **settings)))
    pool = {"model": "emulated", "tokenizer": tokenizer}
    return await stack.enter_async_context(running(endpoint, pool=pool, **settings))


async def calls_of_a_chat(tokenizer, turns=3, **layout):
    async with AsyncExitStack() as stack:
        router = await start(stack, tokenizer, **layout)

        async def send():
            assert (await router.post(chat(turns))).status == 200

        return await fewest_calls(router, send)


@pytest.mark.parametrize(("has_sidecar", "most"), [(False, 310), (True, 640)], ids=["alone", "with a sidecar"])
async def test_a_chat_takes_few_calls_and_none_for_features_that_are_not_used(emulated_tokenizer, has_sidecar, most):
    calls = await calls_of_a_chat(emulated_tokenizer, has_sidecar=has_sidecar)
    assert [name for name in calls if any(map(Path(name).match, UNUSED_FEATURES))] == []
    assert 0.8 * most < calls.total() <= most, calls.most_common()


def test_the_unused_features_are_where_they_are_looked_for():
    files = [path for source in SOURCES for path in Path(source).rglob("*.py")]
    assert [pattern for pattern in UNUSED_FEATURES if not any(path.match(pattern) for path in files)] == []


@pytest.mark.parametrize(("turns", "ranks", "more"), [(3, 256, 0), (43, 8, 40)], ids=["ranks", "messages"])
async def test_a_rank_takes_no_call_and_a_message_one(emulated_tokenizer, turns, ranks, more):
    few, many = await calls_of_a_chat(emulated_tokenizer), await calls_of_a_chat(emulated_tokenizer, turns, ranks=ranks)
    assert many.total() <= few.total() + more + 5, many - few


async def test_an_event_takes_one_call_and_a_little(emulated_tokenizer):
    events, taken = 256, asyncio.Queue()

    async def reply(request):
        """Each event in a read of its own."""
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for event in [TOKEN_EVENT] * (2 * events) + [DONE]:
            await response.write(event)
            await taken.get()
        return response

    async with AsyncExitStack() as stack:
        router = await start(stack, emulated_tokenizer, reply)
        stream = await stack.enter_async_context(router.session.post(router.url + CHAT, json=chat(stream=True)))
        counts = []
        for _ in range(2 * events // 32):
            with counting() as calls:
                for _ in range(32):
                    assert await stream.content.readuntil(b"\n\n") == TOKEN_EVENT
                    taken.put_nowait(None)
            counts.append(calls.total())
        assert 32 <= min(counts[1:]) <= 40
