"""The replica model as calibration's target, on a clock that jumps from event to event."""

import asyncio
import math
from random import Random

from ruamel.yaml import YAML

from adp_router.calibration.fleet_file import compose
from adp_router.calibration.plan import Plan
from adp_router.calibration.target import Progress, RefusalError, Told
from adp_router.sim.model import FleetSpec, Job, Replica

_TURNS_TO_REACT = 8
_DRIFT_S = 5.0


class Modelled:
    def __init__(
        self, spec, *, context_tokens=32_768, tells=True, reports_reuse=True, others=0, stall_s=0.0, drift=0.0, seed=0
    ):
        """With `stall_s`, the engine stands still for that long about once in three seconds.

        With `drift`, its speed wanders by about that part, and takes some seconds to change.
        """
        facts = (spec.block_size, spec.cache_blocks * spec.block_size, context_tokens) if tells else ()
        self.told = Told(spec.ranks, 1, *facts)
        self.calls = []
        self.refused = 0
        self._replica = Replica(spec, every_step=True)
        self._context_tokens, self._reports_reuse, self._others = context_tokens, reports_reuse, others
        self._stall_s, self._stalled_s, self._rng = stall_s, 0.0, Random(seed)
        self._drift, self._log_slowness = drift, 0.0
        self._streams = {}
        self._sleepers = {}

    def now(self):
        return self._replica.now + self._stalled_s

    async def sleep(self, seconds):
        self._sleepers[woken := asyncio.Event()] = self._replica.now + seconds
        await woken.wait()

    async def active_requests(self):
        return self._others + sum(self._replica.load(rank).running for rank in range(self.told.ranks))

    async def generate(self, call):
        self.calls.append(call)
        words, size, keys = call.prompt.split(), self._replica.spec.block_size, [0]
        if len(words) + call.output_tokens > self._context_tokens:
            self.refused += 1
            raise RefusalError("too long")
        for end in range(size, len(words) + 1, size):
            keys.append(hash((keys[-1], *words[end - size : end])))
        job = Job(keys[1:], len(words), call.output_tokens)
        self._replica.submit(job, call.rank, self._replica.now)
        self._streams[job] = stepped = asyncio.Event()
        try:
            while job.finished_at is None:
                await stepped.wait()
                stepped.clear()
                cached = job.cached_tokens if self._reports_reuse else None
                yield Progress(self._replica.generated(job), len(words), cached)
        finally:
            del self._streams[job]
            self._replica.abort(job)

    async def drive(self, work):
        task = asyncio.create_task(work)
        while True:
            for _ in range(_TURNS_TO_REACT):
                await asyncio.sleep(0)
            if task.done():
                return task.result()
            due_s = min([self._replica.next_event_time, *self._sleepers.values()])
            if due_s == math.inf:
                continue
            self._disturb(due_s - self._replica.now)
            ranks = {report.rank for report in self._replica.advance(due_s)}
            for job, stepped in self._streams.items():
                if job.rank in ranks:
                    stepped.set()
            for woken in [woken for woken, at_s in self._sleepers.items() if at_s <= due_s]:
                del self._sleepers[woken]
                woken.set()

    def _disturb(self, seconds):
        self._stalled_s += self._stall_s * (self._rng.random() < seconds / 3)
        if self._drift:
            kept = math.exp(-seconds / _DRIFT_S)
            self._log_slowness = kept * self._log_slowness + self._rng.gauss(0, self._drift * math.sqrt(1 - kept**2))
            self._stalled_s += seconds * math.expm1(self._log_slowness)


async def calibrated(target, budget=600):
    """The fleet that is found, and its file."""
    samples = await target.drive(Plan(target, budget, Random(0), lambda news: None).run())
    file = compose("A model", target.told, samples)
    return FleetSpec.model_validate(YAML(typ="safe").load(file.text)), file
