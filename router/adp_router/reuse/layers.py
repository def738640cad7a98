"""Layer checkpoints: prefixes that a rank holds for only the first of its layers."""

from collections import OrderedDict
from collections.abc import Container
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from adp_router.cache.kernels import chain
from adp_router.cache.keys import Scope, Tokens

_ENTRY_BYTES = 512  # the objects around an entry's tokens and names


class Space(NamedTuple):
    """What a checkpoint and a prompt must have in common, besides tokens. The scope's salt is the namespace."""

    scope: Scope
    decode_hash: str
    arch_version: int

    def root_key(self) -> int:
        return xxh3_64_intdigest(ascii(self).encode())


class Checkpoint(NamedTuple):
    rank: str
    space: Space
    layers: int
    """How many of the first layers it covers."""
    token_bytes: bytes
    pool: str = ""
    """Pools share the index, and may give their ranks the same ids."""

    @property
    def tokens(self) -> int:
        return len(self.token_bytes) // 4

    @property
    def size_bytes(self) -> int:
        """What the index spends on it."""
        names = (self.rank, *self.space.scope, self.space.decode_hash)
        return _ENTRY_BYTES + len(self.token_bytes) + sum(len(name or "") for name in names)

    def saved_tokens(self, total_layers: int, matched_tokens: int) -> int:
        """The prefill that it saves, in whole tokens, on a rank that holds `matched_tokens` for all layers anyway."""
        return max(self.tokens - matched_tokens, 0) * self.layers // total_layers


class LayerIndex:
    """The checkpoints of all ranks. Beyond either limit, the least recently published or used one goes."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self.evicted = 0
        self._slots: OrderedDict[Checkpoint, int] = OrderedDict()
        self._free_slots = list(range(max_entries))
        self._in_slot: dict[int, Checkpoint] = {}
        # By slot, so that one comparison of arrays finds the candidates. A free slot has length 0.
        self._lengths = np.zeros(max_entries, np.int64)
        self._keys = np.zeros(max_entries, np.uint64)

    def __len__(self) -> int:
        return len(self._slots)

    def publish(self, checkpoint: Checkpoint) -> bool:
        """False, and nothing changes, if it has no tokens or would not fit even alone."""
        if not checkpoint.tokens or checkpoint.size_bytes > self.max_bytes or not len(self._keys):
            return False
        self.withdraw(checkpoint)
        while not self._free_slots or self.used_bytes + checkpoint.size_bytes > self.max_bytes:
            self.evicted += self.withdraw(next(iter(self._slots)))
        slot = self._slots[checkpoint] = self._free_slots.pop()
        self._in_slot[slot] = checkpoint
        self.used_bytes += checkpoint.size_bytes
        tokens = np.frombuffer(checkpoint.token_bytes, np.uint32)
        self._lengths[slot] = len(tokens)
        self._keys[slot] = chain(tokens, checkpoint.space.root_key(), len(tokens))[0]
        return True

    def withdraw(self, checkpoint: Checkpoint) -> bool:
        slot = self._slots.pop(checkpoint, None)
        if slot is None:
            return False
        del self._in_slot[slot]
        self._lengths[slot] = 0
        self._free_slots.append(slot)
        self.used_bytes -= checkpoint.size_bytes
        return True

    def deepest(self, space: tuple[Scope, str, int], tokens: Tokens, total_layers: int) -> dict[str, Checkpoint]:
        """For each rank that has any, the checkpoint of the most layers, and then the longest. Changes nothing."""
        if not self._slots or not len(tokens):
            return {}
        prefix_keys = chain(tokens[: self._lengths.max()], Space(*space).root_key(), 1)
        slots = np.flatnonzero((self._lengths > 0) & (self._lengths <= len(tokens)))
        slots = slots[prefix_keys[self._lengths[slots] - 1] == self._keys[slots]]
        candidates = [self._in_slot[slot] for slot in slots.tolist()]
        candidates.sort(key=lambda checkpoint: (checkpoint.layers, len(checkpoint.token_bytes)), reverse=True)
        prompt = tokens.tobytes()
        found: dict[str, Checkpoint] = {}
        for checkpoint in candidates:
            is_wanted = checkpoint.rank not in found and checkpoint.layers <= total_layers
            if is_wanted and checkpoint.space == space and prompt.startswith(checkpoint.token_bytes):
                found[checkpoint.rank] = checkpoint
        return found

    def use(self, checkpoint: Checkpoint) -> None:
        """A request has been sent to it, which makes it the newest."""
        if checkpoint in self._slots:
            self._slots.move_to_end(checkpoint)

    def forget(self, pool: str, ranks: Container[str]) -> None:
        for checkpoint in [held for held in self._slots if held.pool == pool and held.rank in ranks]:
            self.withdraw(checkpoint)

    def invalidate(self, *, model: str | None = None, arch_version: int | None = None, rank: str | None = None) -> int:
        """Remove, in all namespaces, the checkpoints that agree with everything given. Gives their number."""
        doomed = [
            checkpoint
            for checkpoint in self._slots
            if model in (None, checkpoint.space.scope.model)
            and arch_version in (None, checkpoint.space.arch_version)
            and rank in (None, checkpoint.rank)
        ]
        return sum(map(self.withdraw, doomed))
