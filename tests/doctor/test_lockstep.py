"""Doctor times the stall, on ranks whose steps move the test's clock."""

import asyncio
from types import SimpleNamespace

import pytest

from adp_router.doctor.findings import Grade
from adp_router.doctor.stall import check_lockstep
from adp_router.engines.client import CallError
from tests.support.waiting import Clock

STEP_S, TOKEN_S = 0.02, 0.0005


class Ranks:
    """Stands in for the endpoint under examination. Its context is too short for the largest prefill."""

    ranks, pool, is_split, detours = 2, None, False, ()

    def __init__(self, stalls, told, key, steps=400):
        self.clock, self._stalls, self._steps, self._until_s = Clock(), stalls, steps, 0.0
        self.config = SimpleNamespace(lockstep=key)
        self.engine = SimpleNamespace(
            is_lockstep=lambda: asyncio.sleep(0, told), model_source=lambda: asyncio.sleep(0, None)
        )

    def new_ids(self, tokens=8):
        return {"prompt": [1] * tokens}

    async def stream(self, body):
        for _ in range(self._steps):
            self.clock.now_s = max(self.clock() + STEP_S, self._until_s * self._stalls)
            await asyncio.sleep(0)
            yield b"data: {}\n\n"

    async def send(self, body, rank):
        if len(body["prompt"]) > 2048:
            raise CallError("too long", 400)
        self._until_s = self.clock() + len(body["prompt"]) * TOKEN_S
        for _ in range(1000):
            await asyncio.sleep(0)
            if self.clock() >= self._until_s:
                return


@pytest.mark.parametrize(
    ("stalls", "told", "key", "fix"),
    [
        (True, True, None, None),
        (False, False, None, None),
        (False, None, None, None),
        (True, None, None, "lockstep: true"),
        (True, True, False, "lockstep: true"),
        (False, None, True, "lockstep: false"),
    ],
)
async def test_the_stall_is_measured_and_set_against_what_is_concluded(stalls, told, key, fix):
    ranks = Ranks(stalls, told, key)
    finding = await check_lockstep(ranks, ranks.clock)
    assert finding.grade is (Grade.WARNING if fix else Grade.OK)
    assert (finding.fix or "").endswith(fix or "")
    assert "a prefill of 2000 tokens took 1.0" in finding.verdict
    assert float(finding.verdict.split()[-2]) == pytest.approx(float(stalls), abs=0.05)


async def test_a_stream_that_ends_before_the_prefill_measures_nothing():
    ranks = Ranks(False, None, None, steps=30)
    finding = await check_lockstep(ranks, ranks.clock)
    assert finding.grade is Grade.SKIPPED
    assert "no stall could be timed" in finding.verdict
