"""Where a hybrid model can resume: at a saved recurrent state, or behind a whole sliding window.

The attention blocks that a rank holds are only an upper bound. `SparseGroups` cuts it back by the engine's events,
and `PredictedStates` by the engine's rule where events say nothing. Both keep their blocks in the block table.

vLLM's events for states and windows leave out blocks without saying which. A prefix has the same hash in every cache
group, so the hashes of the attention group place them. A window with smaller blocks than that group's is checked only
where attention blocks end. A pending prompt counts in full, though it may leave no state at the fork.
"""

from dataclasses import dataclass
from math import lcm
from typing import Literal, NamedTuple

import numpy as np

from adp_router.cache.kernels import Keys
from adp_router.cache.table import BlockTable

MAX_GROUPS = 64
_LONGEST = 2**31


class Resume(NamedTuple):
    usable_tokens: int
    branch_tokens: int
    """Where the prompt leaves the attention blocks that the rank holds, if that is beyond the usable ones; else 0."""

    @classmethod
    def at(cls, usable_tokens: int, held_tokens: int) -> "Resume":
        return cls(usable_tokens, held_tokens if held_tokens > usable_tokens else 0)


@dataclass(frozen=True, slots=True)
class GroupStored:
    """Blocks of a cache group that keeps states or a window. Even with none, it shows that the group exists."""

    group: int
    aliases: Keys
    block_size: int
    window_tokens: int | None
    """None for recurrent states."""


@dataclass(frozen=True, slots=True)
class GroupRemoved:
    group: int
    aliases: Keys


@dataclass(slots=True)
class _Group:
    lane: int
    block_size: int = 1
    window_tokens: int | None = None

    def need(self, block_size: int) -> tuple[int, int, int]:
        """A window of finer blocks is seen only where attention blocks end, as nothing else can be named."""
        if self.window_tokens is None:
            return self.lane, 1, 1
        step_tokens = lcm(self.block_size, block_size)
        return self.lane, step_tokens // block_size, max(-(-(self.window_tokens - 1) // step_tokens), 1)


class SparseGroups:
    """The state and window groups of one rank.

    vLLM does not say which blocks such an event skips, but a prefix has the same hash in every group. So a group is
    kept as bare hashes, and a lookup takes the prompt's hashes from the attention lane. The groups' events may
    therefore come in any order.
    """

    def __init__(self, table: BlockTable, attention_lane: int) -> None:
        self._table = table
        self._attention_lane = attention_lane
        self._groups: dict[int, _Group] = {}
        self._needs = np.zeros((0, 3), np.int64)
        self._needs_block_size = 0

    def apply(self, event: GroupStored | GroupRemoved) -> bool:
        """False if no engine could have such a group, or so many."""
        group = self._groups.get(event.group)
        if isinstance(event, GroupRemoved):
            if group is not None:
                self._table.remove(group.lane, event.aliases)
            return True
        window = event.window_tokens
        if not 0 < event.block_size < _LONGEST or not (window is None or 0 < window < _LONGEST):
            return False
        if group is None:
            if len(self._groups) == MAX_GROUPS:
                return False
            group = self._groups[event.group] = _Group(self._table.open_lane(), 0)
        if event.block_size > group.block_size or window != group.window_tokens:  # parts of blocks are announced too
            group.block_size, group.window_tokens = max(event.block_size, group.block_size), window
            self._needs_block_size = 0
        self._table.store(group.lane, event.aliases, event.aliases)
        return True

    def resume(self, keys: Keys, block_size: int, held_tokens: int) -> Resume:
        """For a prompt of which the attention lane holds `held_tokens`, in blocks of that size. Changes nothing."""
        if not self._groups or not held_tokens:
            return Resume(held_tokens, 0)
        if block_size != self._needs_block_size:
            self._needs = np.array([group.need(block_size) for group in self._groups.values()], np.int64)
            self._needs_block_size = block_size
        blocks = self._table.resume_block(self._needs, keys[: held_tokens // block_size], self._attention_lane)
        return Resume.at(blocks * block_size, held_tokens)

    def forget(self) -> None:
        """Give the lanes back. The next events show the groups again."""
        for group in self._groups.values():
            self._table.close_lane(group.lane)
        self._groups.clear()


@dataclass(frozen=True, slots=True)
class StateRule:
    """Where an engine saves a state while it prefills: near the prompt's end, and as these fields say."""

    align_tokens: int
    """States lie at multiples of this."""
    interval_tokens: int | None = None
    """One more at each multiple of this: vLLM's retention interval, or SGLang's prefill chunk."""
    at_branch: Literal["also", "instead", "never"] = "also"
    """vLLM also saves one at the branching point. SGLang's `extra_buffer` mode does so instead of saving the next."""

    def positions(self, resume: Resume, prompt_tokens: int) -> list[int]:
        """The states that a prefill adds, ascending. None covers the last token, which is always computed."""
        start, last = resume.usable_tokens, prompt_tokens - 1
        ends = [last]
        if interval := self.interval_tokens:
            ends[:0] = range(start - start % interval + interval, last, interval)
        saved = sorted({end - end % self.align_tokens for end in ends})
        branch = resume.branch_tokens - resume.branch_tokens % self.align_tokens
        if self.at_branch != "never" and start < branch <= last and branch not in saved:
            following = next(at for at, end in enumerate(saved) if end > branch)
            saved[following : following + (self.at_branch == "instead")] = [branch]
        return [end for end in saved if end > start]


class PredictedStates:
    """The states that one rank is taken to hold, until its `cached_tokens` say otherwise.

    A state inside a block is noted at the block's start. All calls take the keys of the whole prompt.
    """

    def __init__(self, table: BlockTable, rule: StateRule, capacity_states: int | None = None) -> None:
        self._table = table
        self._rule = rule
        self.lane = table.open_lane()
        table.limit(self.lane, capacity_states)
        self.epoch = 0
        """Of the mirror, if any, whose blocks these states belong to."""
        self._needs = np.array([(self.lane, 1, 1)], np.int64)

    def forget(self, epoch: int) -> None:
        """The rank's cache is empty. Its blocks may come back, but these states would not come with them."""
        self._table.clear(self.lane)
        self.epoch = epoch

    def resume(self, keys: Keys, block_size: int, held_tokens: int) -> Resume:
        """For a prompt of which the rank holds `held_tokens` in attention blocks. Changes nothing."""
        blocks = self._table.resume_block(self._needs, keys[: held_tokens // block_size])
        return Resume.at(blocks * block_size, held_tokens)

    def learn(self, keys: Keys, block_size: int, resume: Resume, prompt_tokens: int) -> None:
        """The rank has prefilled the prompt. The state that it used ages first, and then the shallow ones."""
        ends = [resume.usable_tokens, *self._rule.positions(resume, prompt_tokens)]
        blocks = [end // block_size - 1 for end in reversed(ends) if 0 < end // block_size <= len(keys)]
        self._table.touch(self.lane, keys[blocks])

    def correct(self, keys: Keys, block_size: int, predicted: Resume, prompt_tokens: int, cached_tokens: int) -> None:
        """An engine resumes from its deepest state. So it had one at `cached_tokens`, and none that is deeper."""
        used = cached_tokens // block_size
        if used == predicted.usable_tokens // block_size:
            return
        self._table.remove(self.lane, keys[used : predicted.usable_tokens // block_size])
        self.learn(keys, block_size, Resume.at(cached_tokens, max(predicted)), prompt_tokens)
