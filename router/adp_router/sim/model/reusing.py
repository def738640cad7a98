"""Ranks that reuse less than a cached prefix, being hybrid, or more, having other stores."""

from collections.abc import Callable, Sequence

from adp_router.reuse.hybrid import Resume, StateRule
from adp_router.sim.model.blocks import PrefixCache
from adp_router.sim.model.eviction import Lru
from adp_router.sim.model.hybrid_cache import HybridCache, Lost
from adp_router.sim.model.jobs import Beside, Evicted, Job, Reusable, Windows
from adp_router.sim.model.rank import Rank
from adp_router.sim.model.spec import FleetSpec

_BLEND_SAVES = 0.85


def new_rank(index: int, spec: FleetSpec) -> Rank:
    if spec.reuse is None:
        return Rank(index, spec)
    return HybridRank(index, spec) if spec.reuse.states else StoringRank(index, spec)


class _StatefulCache(PrefixCache):
    def __init__(self, capacity_states: int, on_loss: Callable[[Lost], None]) -> None:
        super().__init__()
        self.tree = HybridCache(capacity_states, self)
        self._on_loss = on_loss

    def hold(self, keys: Sequence[int], first: int, end: int) -> None:
        self.tree.hold(keys, first, end)

    def release(self, keys: Sequence[int]) -> None:
        self._on_loss(self.tree.release(keys))

    def shrink(self, blocks: int) -> list[int]:
        self._on_loss(self.tree.shrink(blocks))
        return []


class HybridRank(Rank):
    """It resumes only at a saved state. It saves one where a prompt branches, at its end, and at the reply's end."""

    def __init__(self, index: int, spec: FleetSpec) -> None:
        super().__init__(index, spec)
        self._rule = StateRule(spec.block_size)
        self._to_save: dict[Job, list[int]] = {}
        self._locked: dict[Job, Sequence[int]] = {}

    def match(self, keys: Sequence[int], tokens: int) -> int:
        return self._resume(keys, tokens).usable_tokens

    def reusable(self, keys: Sequence[int], windows: Windows, tokens: int) -> Reusable:
        return Reusable(branch_tokens=self._resume(keys, tokens).branch_tokens)

    def _new_cache(self) -> PrefixCache:
        assert self._spec.reuse is not None
        cache = _StatefulCache(self._spec.reuse.states, self._lose)
        self._tree = cache.tree
        return cache

    def _resume(self, keys: Sequence[int], tokens: int) -> Resume:
        size = self._spec.block_size
        usable, held = self._tree.match(keys, min(len(keys), tokens // size))
        return Resume.at(usable * size, held * size)

    def _admit(self) -> Job:
        job, size = super()._admit(), self._spec.block_size
        length = job.prompt_tokens + job.generated
        self._to_save[job] = [end // size for end in self._rule.positions(self._resume(job.keys, length - 1), length)]
        self._locked[job] = used = job.keys[: job.computed // size][-1:]
        self._tree.states.touch(used)
        self._tree.states.pin(used)
        return job

    def _hold(self, job: Job, tokens: int) -> None:
        super()._hold(job, tokens)
        due = [job.held_blocks] if tokens > job.computed else self._to_save[job]
        saved = []
        while due and due[0] <= job.held_blocks:
            key = job.keys[due.pop(0) - 1]
            is_new = key not in self._tree.states
            if (lost := self._tree.save(key)) is not None:
                saved += [key] * is_new
                self._changes.append(Beside("states", saved[-1:] * is_new, []))
                self._lose(lost)
        if not saved:  # the group shows itself with each store, as vLLM's does
            self._changes.append(Beside("states", [], []))

    def _release(self, job: Job) -> None:
        self._to_save.pop(job, None)
        self._tree.states.unpin(self._locked.pop(job, ()))
        super()._release(job)

    def _lose(self, lost: Lost) -> None:
        if lost.states:
            self._changes.append(Beside("states", [], lost.states))
        if lost.blocks:
            self._changes.append(Evicted(lost.blocks))


class StoringRank(Rank):
    """It copies what it has computed to its other stores. Loading from a tier takes a part of the step."""

    def __init__(self, index: int, spec: FleetSpec) -> None:
        super().__init__(index, spec)
        assert spec.reuse is not None
        self._sizes = spec.reuse
        self._cpu, self._disk, self._layers, self._chunks = Lru(), Lru(), Lru(), Lru()
        self._loading_s = 0.0

    def reusable(self, keys: Sequence[int], windows: Windows, tokens: int) -> Reusable:
        size = self._spec.block_size
        at, end = self.match(keys, tokens) // size, min(len(keys), tokens // size)
        cpu = disk = 0
        while at < end and (keys[at] in self._cpu or keys[at] in self._disk):
            cpu, disk = (cpu + size, disk) if keys[at] in self._cpu else (cpu, disk + size)
            at += 1
        layers = int((self._layers.match(keys, at, end) - at) * size * self._sizes.layer_share)
        reach, moved = at * size, 0
        for offset, content in windows:
            if reach <= offset <= tokens - size and content in self._chunks:
                reach, moved = offset + size, moved + size
        return Reusable(0, cpu, disk, layers, moved)

    def schedule_prefills(self) -> float:
        seconds = super().schedule_prefills() + self._loading_s
        self._loading_s = 0.0
        return seconds

    def _admit(self) -> Job:
        """The work that is saved counts as that many cached tokens."""
        is_new = self.waiting[0].cached_tokens is None
        job, costs = super()._admit(), self._spec.costs
        found = self.reusable(job.keys, job.windows, job.prompt_tokens + job.generated - 1)
        saved = found.cpu_tokens + found.disk_tokens + max(found.layer_tokens, int(found.moved_tokens * _BLEND_SAVES))
        self._loading_s += found.cpu_tokens * costs.cpu_load_token + found.disk_tokens * costs.disk_load_token
        job.computed += saved
        if is_new:
            job.cached_tokens = job.computed
            self._active_tokens -= saved
        return job

    def _release(self, job: Job) -> None:
        keys, sizes, size = job.keys[: job.held_blocks], self._sizes, self._spec.block_size
        for name, tier, capacity in (("cpu", self._cpu, sizes.cpu_blocks), ("disk", self._disk, sizes.disk_blocks)):
            added = [key for key in keys if key not in tier] if capacity else []
            if capacity and (evicted := tier.admit(keys, capacity)) is not None and added:
                self._changes.append(Beside(name, added, evicted))
        if sizes.layer_blocks:
            self._layers.admit(keys, sizes.layer_blocks)
        if sizes.blend_blocks:
            whole = [content for offset, content in job.windows if not offset % size and offset < len(keys) * size]
            self._chunks.admit(whole, sizes.blend_blocks)
        super()._release(job)
