"""Whether the mirrors fit in `limits.mirror_memory`, and what to tell the operator if they do not."""

import logging
from collections.abc import Iterable, Sequence

from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable
from adp_router.fleet.fleet import Fleet

_log = logging.getLogger(__name__)

_MIB = 2**20
_HEADROOM = 1.1  # for what is pending and learned
_WARN_AGAIN_AT = 1.5


def shortfall(caches: Iterable[tuple[int, int]], budget_bytes: int) -> tuple[str, str] | None:
    """The problem and its fix, unless caches of these (tokens, block size) fit."""
    caches = list(caches)
    needed_bytes = _needed_bytes(caches)
    if needed_bytes <= budget_bytes:
        return None
    problem = (
        f"the ranks' caches hold {needed_bytes // BYTES_PER_BLOCK:,} blocks, "
        f"but limits.mirror_memory has room for {budget_bytes // BYTES_PER_BLOCK:,}"
    )
    fix = f"set it to {int(needed_bytes * _HEADROOM) // _MIB + 1}MiB"
    if any(block_size == 1 for _, block_size in caches):
        fix += ", or start SGLang with a larger --page-size, such as 64"
    return problem, fix


def _needed_bytes(caches: Iterable[tuple[int, int]]) -> int:
    return sum(tokens // block_size for tokens, block_size in caches) * BYTES_PER_BLOCK


class BudgetWatch:
    def __init__(self, table: BlockTable) -> None:
        self._table = table
        self._evicted = 0
        self._warned_of_bytes = 0
        self._has_warned_of_losses = False

    def look(self, fleets: Sequence[Fleet]) -> None:
        caches = [
            (rank.capacity_tokens, rank.block_size)
            for fleet in fleets
            for rank in fleet.ranks
            if rank.mirror is not None and rank.capacity_tokens and rank.block_size
        ]
        needed_bytes, budget_bytes = _needed_bytes(caches), self._table.capacity * BYTES_PER_BLOCK
        if needed_bytes > self._warned_of_bytes * _WARN_AGAIN_AT and (advice := shortfall(caches, budget_bytes)):
            self._warned_of_bytes = needed_bytes
            _log.warning("The mirrors will forget their coldest prompts: %s; %s.", *advice)
        if self._evicted != self._table.evicted_blocks:
            self._evicted = self._table.evicted_blocks
            for fleet in fleets:
                self._mark_partial(fleet)

    def _mark_partial(self, fleet: Fleet) -> None:
        guessed = {rank for rank in fleet.ranks if rank.is_guessed}
        losers = [rank for rank in fleet.ranks if rank.mirror is not None and rank.mirror.note_evictions()]
        if not guessed.issuperset(losers):
            fleet.refresh()
        if losers and not self._has_warned_of_losses:
            self._has_warned_of_losses = True
            message = "The mirror of %s is full, and forgets its coldest prompts; raise limits.mirror_memory."
            _log.warning(message, losers[0].id)
