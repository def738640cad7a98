"""The directory of moved chunks: who holds which runs of tokens, at whatever offset a prompt has them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from adp_router.cache.kernels import Keys
from adp_router.cache.keys import Scope, Tokens
from adp_router.reuse import chunk_kernels as kernels
from adp_router.reuse.chunk_kernels import FIRST_HOLDER, TOMBSTONES, Arrays, Ints

MAX_NAME_BYTES = 64
MAX_MATCHES = 16384
BYTES_PER_CHUNK = kernels.CLAIM.itemsize + kernels.CONTENT.itemsize + 3 * 4 + MAX_NAME_BYTES
_COMPACTION_STEP = 2048
_MAX_LAYOUTS = 64
_MAX_CLAIMS_READ = 2**19  # repeated text has a claim for each stored copy, and meets them all at each of its hits


class Moved(NamedTuple):
    name: bytes
    stored_at: int
    found_at: int


@dataclass(slots=True)
class Search:
    """Where a prompt has known chunks. The hits name the directory's entries, so they hold for one version of it."""

    root: int
    tokens: Tokens
    hits: Ints
    version: int


class ChunkDirectory:
    """Chunks belong to *holders*: a rank's own store, say, or one backend of a cache server.

    Within a holder and a scope, a chunk has a name: at most `MAX_NAME_BYTES` of text. The scope is part of every hash,
    so each has a table of its own, and all share the arrays. These are sized once and never rehashed: a call takes
    time in proportion to its arguments. When the budget is spent, the largest holder loses its oldest chunk.
    """

    def __init__(self, budget_bytes: int, chunk_tokens: int = 256, stride: int = 1) -> None:
        capacity = budget_bytes // BYTES_PER_CHUNK
        if not 0 < capacity < 2**31:  # the kernels check no bounds, and number entries in 32 bits
            raise ValueError(f"a budget of {budget_bytes} bytes is not between one chunk and 2**31 chunks")
        if chunk_tokens < 1 or stride < 1:
            raise ValueError("the chunk size and the stride must be at least one token")
        self.chunk_tokens = chunk_tokens
        self._stride = stride
        self._version = 0
        self._arrays = Arrays.empty(capacity)
        self._names = np.zeros(capacity + 1, f"S{MAX_NAME_BYTES}")
        self._closed: list[int] = []
        self._ranks_of: list[tuple[str, ...]] = [()] * FIRST_HOLDER
        self._layouts: dict[tuple[str, ...], tuple[Ints, Ints]] = {}

    def __len__(self) -> int:
        return int(self._arrays.holders["size"][FIRST_HOLDER:].sum())

    @property
    def evicted_chunks(self) -> int:
        """How many were lost to the budget."""
        return int(self._arrays.counts["evicted"][0])

    def open(self, label: int = 0) -> int:
        """A new holder. `find` and `copy` ask the holders of one label."""
        if not self._closed:
            self._closed.append(len(self._ranks_of))
            self._ranks_of.append(())
            holders = np.concatenate([self._arrays.holders, np.zeros(1, kernels.HOLDER)])
            self._arrays = self._arrays._replace(holders=holders)
            self._layouts.clear()
        holder = self._closed.pop()
        self._arrays.holders["label"][holder] = label
        return holder

    def assign(self, holder: int, ranks: Sequence[str]) -> None:
        """Say which ranks can load the holder's chunks. Without any, they earn no credit."""
        if tuple(ranks) != self._ranks_of[holder]:
            self._ranks_of[holder] = tuple(ranks)
            self._layouts.clear()

    def close(self, holder: int) -> None:
        """Takes constant time. The chunks stay as tombstones, until `compact` or new chunks take their place."""
        kernels.bury(self._arrays, holder)
        self.assign(holder, ())
        self._closed.append(holder)

    def compact(self) -> bool:
        """Free a few tombstones, which cost lookups time. True if more are left."""
        if self._arrays.holders["size"][TOMBSTONES]:
            self._version += 1
            kernels.compact(self._arrays, _COMPACTION_STEP)
        return bool(self._arrays.holders["size"][TOMBSTONES])

    def add(
        self,
        holder: int,
        scope: Scope,
        tokens: Tokens,
        names: Sequence[bytes],
        position: int = 0,
        *,
        only_new: bool = False,
    ) -> int:
        """Add the chunks that follow each other in `tokens`, one for each name, and count them.

        The first was stored at `position`. A name that is in use is replaced. With `only_new`, tokens that the holder
        has under any name are skipped.
        """
        self._version += 1
        root = scope.root_key()
        ids = _ids(root, names)
        claims = kernels.add(self._arrays, holder, root, tokens, self.chunk_tokens, ids, position, only_new)
        for claim, name in zip(claims.tolist(), names, strict=False):
            self._names[claim] = name
        return int(np.count_nonzero(claims))

    def copy(self, holder: int, scope: Scope, name: bytes) -> bool:
        """Add a chunk whose tokens a holder of the same label has given under this name. False if none has."""
        self._version += 1
        claim = kernels.copy(self._arrays, holder, xxh3_64_intdigest(name, scope.root_key()))
        self._names[claim] = name
        return bool(claim)

    def remove(self, holder: int, scope: Scope, names: Sequence[bytes]) -> int:
        self._version += 1
        return kernels.remove_or_renew(self._arrays, holder, _ids(scope.root_key(), names), False)

    def renew(self, holder: int, scope: Scope, names: Sequence[bytes]) -> None:
        """Make these the holder's newest."""
        kernels.remove_or_renew(self._arrays, holder, _ids(scope.root_key(), names), True)

    def find(self, scope: Scope, tokens: Tokens, label: int = 0) -> list[Moved]:
        """Each name once, where its chunk first occurs, ascending. Chunks may overlap."""
        hits = kernels.search(self._arrays, scope.root_key(), tokens, self.chunk_tokens, self._stride, len(tokens))
        claims, stored_at, found_at = kernels.list_claims(self._arrays, hits, label, MAX_MATCHES).T
        found: dict[bytes, Moved] = {}
        for moved in map(Moved, self._names[claims].tolist(), stored_at.tolist(), found_at.tolist()):
            found.setdefault(moved.name, moved)
        return list(found.values())

    def search(self, scope: Scope, tokens: Tokens) -> Search:
        """The first step of `covered_tokens`, which needs no match and so can run while the probes are out."""
        root = scope.root_key()
        return Search(root, tokens, self._hits(root, tokens), self._version)

    def covered_tokens(self, search: Search, ranks: tuple[str, ...], matched_tokens: Ints) -> Ints:
        """For each rank, the tokens after its matched prefix that lie in chunks which it can load.

        Chunks are taken from the left, and none overlaps another.
        """
        if len(ranks) != len(matched_tokens):
            raise ValueError("each rank needs its match")
        starts, columns = self._layout(ranks)
        if not len(columns):
            return np.zeros(len(ranks), np.int64)
        if search.version != self._version:
            search.hits, search.version = self._hits(search.root, search.tokens), self._version
        size = self.chunk_tokens
        return kernels.cover(self._arrays, search.hits, size, starts, columns, matched_tokens, _MAX_CLAIMS_READ)

    def _hits(self, root: int, tokens: Tokens) -> Ints:
        return kernels.search(self._arrays, root, tokens, self.chunk_tokens, self._stride, self.chunk_tokens)

    def _layout(self, ranks: tuple[str, ...]) -> tuple[Ints, Ints]:
        """Which of these ranks can load from each holder, as `cover` takes it."""
        if ranks not in self._layouts:
            if len(self._layouts) == _MAX_LAYOUTS:
                self._layouts.clear()
            column_of = {rank: column for column, rank in enumerate(ranks)}
            rows = [[column_of[rank] for rank in assigned if rank in column_of] for assigned in self._ranks_of]
            starts = np.array([0, *accumulate(map(len, rows))], np.int64)
            self._layouts[ranks] = starts, np.array([column for row in rows for column in row], np.int64)
        return self._layouts[ranks]


def _ids(root: int, names: Sequence[bytes]) -> Keys:
    return np.array([xxh3_64_intdigest(name, root) for name in names], np.uint64)
