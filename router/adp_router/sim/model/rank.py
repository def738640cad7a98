"""One rank's scheduler: first come, first served, with continuous batching and chunked prefill.

Decoding jobs are never visited one by one. The rank keeps the sum of their contexts, and a heap of the steps at
which they end.
"""

import heapq
import itertools
import sys
from collections import deque
from collections.abc import Sequence

from adp_router.sim.model.blocks import PrefixCache
from adp_router.sim.model.jobs import Change, Cleared, Evicted, Job, Load, Reusable, StepReport, Stored, Windows
from adp_router.sim.model.spec import FleetSpec


class Rank:
    def __init__(self, index: int, spec: FleetSpec) -> None:
        self.index = index
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, None] = {}  # oldest first
        self.prefilling: Job | None = None
        """The job whose prefill has begun and has chunks left."""
        self.decoding: list[tuple[int, int, Job]] = []
        self.preemptions = 0
        self.chunk_tokens = 0
        """Those of the prefills that were last scheduled."""
        self._spec = spec
        self.cache = self._new_cache()
        self.set_speed(spec.speeds[index % len(spec.speeds)])
        self._capacity_tokens = spec.cache_blocks * spec.block_size
        self._max_running = spec.max_running or sys.maxsize
        self._step = 0
        self._order = itertools.count()
        self._last_chunks: list[Job] = []
        self._aborted: list[Job] = []
        self._changes: list[Change] = []
        self._out_of_room = False
        self._context_tokens = 0  # of the decoding jobs
        self._private_tokens = 0  # of the running jobs, outside the blocks that they hold
        self._active_tokens = 0

    def set_speed(self, speed: float) -> None:
        self.speed = speed
        self.idle_pace = self._spec.costs.step / speed, 0.0

    def enqueue(self, job: Job) -> None:
        self.waiting.append(job)
        self._active_tokens += job.prompt_tokens

    def abort(self, job: Job) -> None:
        """A running job stays to the end of the step."""
        if job in self.running:
            self._aborted.append(job)
        elif job in self.waiting:
            self.waiting.remove(job)
            self._active_tokens -= job.prompt_tokens - (job.cached_tokens or 0)
            self._out_of_room = False

    def reset_cache(self) -> bool:
        if self.running:
            return False
        self.cache = self._new_cache()
        self._changes = [Cleared()]
        return True

    def match(self, keys: Sequence[int], tokens: int) -> int:
        """How many of the first `tokens` tokens the cache holds."""
        size = self._spec.block_size
        return self.cache.match(keys, 0, min(len(keys), tokens // size)) * size

    def reusable(self, keys: Sequence[int], windows: Windows, tokens: int) -> Reusable:
        return Reusable()

    def generated(self, job: Job) -> int:
        return job.generated if job.last_step is None else job.output_tokens - (job.last_step - self._step)

    def load(self) -> Load:
        queued = sum(
            job.prompt_tokens + job.generated for job in self.waiting if job.preemptions or not job.is_transferred
        )
        if job := self.prefilling:
            queued += job.prompt_tokens + job.generated - job.computed
        usage = self.kv_usage()
        return Load(len(self.running), len(self.waiting), self._active_tokens, queued, self._context_tokens, usage)

    def kv_usage(self) -> float:
        return min(1.0, self._used_tokens() / self._capacity_tokens)

    def make_room(self) -> None:
        """Preempt the newest jobs until each that decodes can grow by a token. They start again from the cache."""
        while len(self.running) > 1 and self._used_tokens() + len(self.decoding) > self._capacity_tokens:
            job = next(reversed(self.running))
            self._stop(job)
            self.waiting.appendleft(job)
            job.preemptions += 1
            self.preemptions += 1

    def can_admit(self) -> bool:
        """Whether the first waiting job could start. One that is larger than the whole cache runs alone."""
        spec = self._spec
        if not self.waiting or self._out_of_room:
            return False
        if len(self.running) >= self._max_running or len(self.decoding) >= spec.step_tokens:
            return False
        if spec.pin_running and self.running:
            job = self.waiting[0]
            length = job.prompt_tokens + job.generated
            shared = sum(key in self.cache.pins for key in job.keys[: (length - 1) // spec.block_size])
            needed = length + 1 - shared * spec.block_size + len(self.decoding)
            self._out_of_room = self._used_tokens() + needed > self._capacity_tokens
        return not self._out_of_room

    def schedule_prefills(self) -> float:
        """Fill the coming step with chunks, and give their seconds. Later jobs of the step reuse their blocks."""
        costs = self._spec.costs
        budget = self._spec.step_tokens - len(self.decoding)
        seconds, self.chunk_tokens = 0.0, 0
        while budget > 0 and (self.prefilling or self.can_admit()):
            if (job := self.prefilling) is None:
                job = self._admit()
                if job.is_transferred and not job.preemptions:
                    job.computed = job.prompt_tokens - 1
                seconds += costs.prompt + costs.prompt_token * (job.prompt_tokens + job.generated)
            left = job.prompt_tokens + job.generated - job.computed
            chunk = min(left, budget)
            seconds += chunk * (costs.prefill_token + costs.prefill_context_token * (job.computed + chunk / 2))
            budget -= chunk
            self.chunk_tokens += chunk
            job.computed += chunk
            self._hold(job, job.computed)
            self.prefilling = job if chunk < left else None
            if chunk == left:
                self._last_chunks.append(job)
        return seconds / self.speed

    def decode_pace(self) -> tuple[float, float]:
        """The seconds of the coming step without its prefills, and how much longer each further one takes."""
        costs, jobs = self._spec.costs, len(self.decoding)
        seconds = costs.step + costs.decode_request * jobs + costs.decode_context_token * self._context_tokens
        return seconds / self.speed, costs.decode_context_token * jobs / self.speed

    def quiet_steps(self) -> int:
        """For how many steps the batch stays as it is, if nothing is admitted. The rank must be decoding."""
        steps = self.decoding[0][0] - self._step
        if self._spec.pin_running and len(self.running) > 1:
            return min(steps, (self._capacity_tokens - self._used_tokens()) // len(self.decoding))
        return steps

    def decode(self, steps: int) -> None:
        self._step += steps
        tokens = steps * len(self.decoding)
        self._context_tokens += tokens
        self._private_tokens += tokens
        if self._spec.pin_running:
            self._evict()

    def end_step(self, now: float, *, always_report: bool) -> StepReport | None:
        ends_a_job = self.decoding and self.decoding[0][0] == self._step
        if not (ends_a_job or self._last_chunks or self._changes or self._aborted or always_report):
            return None
        first_tokens = [job for job in self._last_chunks if not job.generated]
        for job in first_tokens:
            job.first_token_at = now
        for job in self._last_chunks:
            self._start_decoding(job)
        self._last_chunks.clear()
        finished = []
        while self.decoding and self.decoding[0][0] == self._step:
            job = self.decoding[0][2]
            job.finished_at = now
            finished.append(job)
            self._retire(job)
        for job in self._aborted:
            if job in self.running:
                self._retire(job)
        self._aborted.clear()
        self._evict()
        changes, self._changes = self._changes, []
        return StepReport(now, self.index, first_tokens, finished, changes)

    def _new_cache(self) -> PrefixCache:
        return PrefixCache()

    def _used_tokens(self) -> int:
        return len(self.cache.pins) * self._spec.block_size + self._private_tokens

    def _admit(self) -> Job:
        job = self.waiting.popleft()
        length = job.prompt_tokens + job.generated
        job.computed = self.match(job.keys, length - 1)  # the last token is always computed
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
            self._active_tokens -= job.computed
        self.running[job] = None
        self._private_tokens += length + 1
        return job

    def _start_decoding(self, job: Job) -> None:
        job.generated += 1
        job.last_step = self._step + job.output_tokens - job.generated
        heapq.heappush(self.decoding, (job.last_step, next(self._order), job))
        self._context_tokens += job.prompt_tokens + job.generated
        if not self._spec.pin_running:
            self._release(job)

    def _retire(self, job: Job) -> None:
        self._stop(job)
        self._active_tokens -= job.prompt_tokens - (job.cached_tokens or 0)

    def _stop(self, job: Job) -> None:
        """Take a job out of the batch, leaving what it computed in the cache."""
        if job.last_step is None:
            self.prefilling = None
            length = job.prompt_tokens + job.generated + 1
        else:
            if self.decoding[0][2] is job:
                heapq.heappop(self.decoding)
            else:
                self.decoding = sorted(entry for entry in self.decoding if entry[2] is not job)
            job.generated, job.last_step = self.generated(job), None
            length = job.prompt_tokens + job.generated
            self._context_tokens -= length
            if self._whole_blocks(job, length - 1) > self._whole_blocks(job, job.computed):
                self._hold(job, length - 1)
        self._release(job)
        self._private_tokens -= length
        del self.running[job]
        self._out_of_room = False

    def _whole_blocks(self, job: Job, tokens: int) -> int:
        return min(tokens // self._spec.block_size, len(job.keys), self._spec.cache_blocks)

    def _hold(self, job: Job, tokens: int) -> None:
        """Put the blocks of the job's first `tokens` tokens in the cache, and keep them there."""
        first, end = job.held_blocks, self._whole_blocks(job, tokens)
        missing = self.cache.match(job.keys, first, end)
        self.cache.hold(job.keys, first, end)
        job.held_blocks = end
        self._private_tokens -= (end - first) * self._spec.block_size
        self._evict()
        if missing < end:
            self._changes.append(Stored(job, missing, end))

    def _release(self, job: Job) -> None:
        self.cache.release(job.keys[: job.held_blocks])
        self._private_tokens += job.held_blocks * self._spec.block_size
        job.held_blocks = 0

    def _evict(self) -> None:
        tokens = self._capacity_tokens - (self._private_tokens if self._spec.pin_running else 0)
        blocks = tokens // self._spec.block_size
        if len(self.cache) > blocks and (keys := self.cache.shrink(blocks)):
            self._changes.append(Evicted(keys))
