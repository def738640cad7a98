"""What a fleet's ranks can reuse beyond a prefix, and where a hybrid rank can really resume.

A fleet has a `Reuse` only while its configuration or its events call for one.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

import numpy as np

from adp_policies import IntArray
from adp_router.cache.keys import Lookahead, Prompt, Scope
from adp_router.cache.table import NO_LANE, BlockTable
from adp_router.config.schema import PoolConfig
from adp_router.fleet.health import Outage
from adp_router.fleet.ranks import GONE, Rank
from adp_router.reuse.hybrid import GroupRemoved, GroupStored, PredictedStates, SparseGroups, StateRule
from adp_router.reuse.stores import Stores
from adp_router.reuse.tiers import Dropped, LowerTiers, Offloaded, Tier, loadable_tokens

if TYPE_CHECKING:
    from adp_router.reuse.chunks import Search
    from adp_router.reuse.layers import Checkpoint

REUSE_NAMES = ("branch_tokens", "cpu_tokens", "disk_tokens", "layer_tokens", "moved_tokens")
BRANCH, CPU, DISK, LAYERS, MOVED = range(len(REUSE_NAMES))
"""The rows of a prompt's reuse, which has a column for each rank."""

_SEARCHED_TOKENS_PER_S = 10_000_000  # a quarter of the measured speed
_KEEPS_CACHE = (None, Outage.DRAINED, Outage.REPORTED_DOWN, Outage.SIBLING_DOWN, Outage.SIBLING_FROZEN)


class _Fleet(Protocol):
    """What this module reads of the fleet that holds it."""

    name: str
    config: PoolConfig
    table: BlockTable
    stores: Stores
    ranks: list[Rank]
    ids: list[str]
    match_block_size: int

    def key_model(self, scope: Scope) -> str: ...


class Reuse:
    def __init__(self, fleet: _Fleet) -> None:
        self._fleet = fleet
        self._groups: dict[Rank, SparseGroups] = {}
        self._epochs: dict[Rank, int] = {}
        """Of the mirrors that the groups belong to."""
        self._hybrid: set[Rank] = set()
        """Those that have shown groups. An emptied cache loses its groups, but the model is the same."""
        self._states: dict[Rank, PredictedStates] = {}
        self._tiers: dict[Rank, LowerTiers] = {}
        self._tier_sizes: dict[Rank, int | None] = {}
        """Kept here, as a mirror that is emptied forgets its block size."""
        self._tier_lanes: dict[tuple[int, Lookahead], IntArray] = {}
        self._healthy: set[Rank] = set()
        self._blending: set[Rank] = set()
        self._layered: set[Rank] = set()
        self._holders: tuple[str, ...] = ()
        """The directory's name for each rank that blends, and "" for the others. Empty if none does."""

    @property
    def is_idle(self) -> bool:
        return not (self._groups or self._tiers or self._fleet.config.declares_reuse)

    @property
    def lookaheads(self) -> set[Lookahead]:
        """Those of the keys that the tiers are searched with."""
        return {lookahead for _, lookahead in self._tier_lanes}

    def follow_fleet(self) -> None:
        fleet = self._fleet
        for rank in [rank for rank in self._groups if rank.mirror is None or rank.mirror.epoch != self._epochs[rank]]:
            self._drop_groups(rank)
        for rank in [rank for rank in self._states if rank.index == GONE]:
            fleet.table.close_lane(self._states.pop(rank).lane)
        for rank in fleet.ranks:
            if (keys := rank.endpoint.config.cache.states) is not None and rank not in self._states:
                rule = StateRule(keys.align_tokens, keys.interval_tokens, keys.at_branch)
                self._states[rank] = PredictedStates(fleet.table, rule, keys.capacity)
        self._drop_what_is_lost()
        holders = tuple(self.holder(rank) if rank.endpoint.config.blend else "" for rank in fleet.ranks)
        self._holders = holders if any(holders) else ()
        self._tier_lanes = {}
        for rank, tiers in self._tiers.items():
            size = rank.endpoint.config.cache.offload_block_size or rank.block_size or self._tier_sizes.get(rank)
            self._tier_sizes[rank] = size
            # What a hybrid rank offloads is of no use without its states.
            if size and rank.mirror is not None and rank not in self._hybrid and rank not in self._states:
                # vLLM loads a block that ends with the prompt, counts it as cached, and computes one token again.
                lookahead = Lookahead(rank.mirror.lookahead.tokens, reads_last=rank.endpoint.config.engine == "vllm")
                lanes = self._tier_lanes.setdefault((size, lookahead), np.full((len(Tier), len(fleet.ranks)), NO_LANE))
                lanes[:, rank.index] = tiers.lanes

    def apply(self, rank: Rank, event: GroupStored | GroupRemoved | Offloaded | Dropped) -> bool:
        """False if the event, or a part of it, cannot be placed."""
        fleet, mirror = self._fleet, rank.mirror
        assert mirror is not None
        if isinstance(event, Offloaded | Dropped):
            if (tiers := self._tiers.get(rank)) is None:
                tiers = self._tiers[rank] = LowerTiers(fleet.table, mirror.lane)
                self.follow_fleet()
            return tiers.apply(event)
        if self._epochs.get(rank) != mirror.epoch:
            if isinstance(event, GroupRemoved):
                return True
            self._drop_groups(rank)
            self._groups[rank], self._epochs[rank] = SparseGroups(fleet.table, mirror.lane), mirror.epoch
            mirror.is_hybrid = True
            self._hybrid.add(rank)
            self.follow_fleet()
        return self._groups[rank].apply(event)

    def lose_events(self, rank: Rank) -> None:
        """Nothing that the rank's events have said holds any longer. The fleet must be refreshed."""
        self._drop_groups(rank)
        self._hybrid.discard(rank)
        self._drop_tiers(rank)

    def withdraw(self, rank: Rank) -> None:
        """The rank has restarted, and has lost what it published."""
        self._withdraw([rank], [rank])

    def flush(self, rank: Rank) -> None:
        """Its groups go with its mirror. The fleet must be refreshed."""
        self._drop_tiers(rank)
        self.withdraw(rank)
        if (states := self._states.get(rank)) is not None:
            states.forget(states.epoch)

    def holder(self, rank: Rank) -> str:
        """Pools share the chunk directory, and may give their ranks the same ids."""
        return f"{rank.id} {self._fleet.name}"

    def chunk_scope(self, scope: Scope) -> Scope:
        return Scope(self._fleet.config.lmcache_model or scope.model, scope.adapter, scope.salt)

    def search_chunks(self, prompt: Prompt) -> "Search | None":
        """The costly part of a lookup, over as much of the prompt as fits in the probes' deadline."""
        chunks = self._fleet.stores.chunks
        if chunks is None or not self._holders:
            return None
        most = min(prompt.known, int(self._fleet.config.probe_timeout * _SEARCHED_TOKENS_PER_S))
        return chunks.directory.search(self.chunk_scope(prompt.scope), prompt.tokens[:most])

    def refine(
        self,
        prompt: Prompt,
        reported: IntArray,
        matched: IntArray,
        probed: IntArray | None,
        search: "Search | None",
        *,
        trusts_reports: bool,
    ) -> IntArray:
        """Cut the matches of hybrid ranks back, in place, and give the prompt's reuse with what probes have said."""
        fleet = self._fleet
        reuse = np.zeros((len(REUSE_NAMES), len(matched)), np.int64) if probed is None else probed.copy()
        model = fleet.key_model(prompt.scope)
        if self._groups or self._states:
            self._resume(prompt, model, reported, matched, reuse[BRANCH], trusts_reports)
        for (size, lookahead), lanes in self._tier_lanes.items() if trusts_reports else ():
            keys = prompt.keys(size, model, lookahead)
            reuse[CPU:LAYERS] += loadable_tokens(fleet.table, list(lanes), keys, size, matched)
        reach = matched + reuse[CPU] + reuse[DISK]
        if (layers := fleet.config.layers) is not None and (checkpoints := self._checkpoints(prompt)):
            saved = [
                checkpoints[name].saved_tokens(layers.total, held) if name in checkpoints else 0
                for name, held in zip(fleet.ids, reach.tolist(), strict=True)
            ]
            np.maximum(reuse[LAYERS], saved, out=reuse[LAYERS])
        if fleet.stores.chunks is not None and self._holders and (search := search or self.search_chunks(prompt)):
            moved = fleet.stores.chunks.directory.covered_tokens(search, self._holders, reach)
            np.maximum(reuse[MOVED], moved, out=reuse[MOVED])
        return reuse

    def use_checkpoint(self, rank: Rank, prompt: Prompt) -> None:
        index = self._fleet.stores.layers
        if index is not None and (checkpoint := self._checkpoints(prompt).get(rank.id)) is not None:
            index.use(checkpoint)

    def can_load(self, rank: Rank) -> bool:
        """Whether the engine may count as cached what did not come from the rank's own prefix cache."""
        return rank in self._tiers or rank.endpoint.config.blend or self._fleet.config.layers is not None

    def predicted_states(self, rank: Rank) -> PredictedStates | None:
        """None unless the rank has a rule, and no events that say better."""
        return None if rank in self._groups else self._states.get(rank)

    def _resume(
        self, prompt: Prompt, model: str, reported: IntArray, matched: IntArray, branch: IntArray, trusts_reports: bool
    ) -> None:
        fleet = self._fleet
        for rank, groups in self._groups.items():
            held, rule = reported.item(rank.index), rank.mirror and rank.mirror.rule
            # A sidecar may have only its front's count, and no keys.
            if held and rule and len(keys := prompt.keys(rule.block_size, model, rule.lookahead)):
                resume = groups.resume(keys, rule.block_size, held)
                if trusts_reports and matched.item(rank.index) == held:  # or more was learned than mirrored
                    matched[rank.index], branch[rank.index] = resume
                reported[rank.index] = resume.usable_tokens
        for rank, states in self._states.items():
            held = matched.item(rank.index)
            if held and rank not in self._groups and len(keys := prompt.keys(fleet.match_block_size, model)):
                predicted = states.resume(keys, fleet.match_block_size, held)
                matched[rank.index], branch[rank.index] = predicted
                reported[rank.index] = min(reported.item(rank.index), predicted.usable_tokens)

    def _checkpoints(self, prompt: Prompt) -> "dict[str, Checkpoint]":
        keys, index = self._fleet.config.layers, self._fleet.stores.layers
        if keys is None or index is None:
            return {}
        space = prompt.scope, keys.decode_hash, keys.arch_version
        found = index.deepest(space, prompt.tokens[: prompt.known], keys.total)
        return {rank: checkpoint for rank, checkpoint in found.items() if checkpoint.pool == self._fleet.name}

    def _drop_what_is_lost(self) -> None:
        """With a rank that has gone down or away, a cache that was emptied, or a kind that was turned off."""
        fleet = self._fleet
        healthy = {rank for rank in fleet.ranks if rank.endpoint.healthy and rank.report in _KEEPS_CACHE}
        blending = {rank for rank in fleet.ranks if rank.endpoint.config.blend}
        layered = set(() if fleet.config.layers is None else fleet.ranks)
        fallen = self._healthy - healthy
        self._withdraw(fallen | (self._layered - layered), fallen | (self._blending - blending))
        self._healthy, self._blending, self._layered = healthy, blending, layered
        for rank, states in self._states.items():
            epoch = 0 if rank.mirror is None else rank.mirror.epoch
            if rank in fallen or epoch != states.epoch:
                states.forget(epoch)

    def _withdraw(self, checkpoints_of: Collection[Rank], chunks_of: Collection[Rank]) -> None:
        stores = self._fleet.stores
        if stores.layers is not None and checkpoints_of:
            stores.layers.forget(self._fleet.name, {rank.id for rank in checkpoints_of})
        if stores.chunks is not None:
            for rank in chunks_of:
                stores.chunks.forget(self.holder(rank))

    def _drop_tiers(self, rank: Rank) -> None:
        if (tiers := self._tiers.pop(rank, None)) is not None:
            tiers.close()
            del self._tier_sizes[rank]
            self._tier_lanes = {}

    def _drop_groups(self, rank: Rank) -> None:
        if rank in self._groups:
            self._groups.pop(rank).forget()
            del self._epochs[rank]
