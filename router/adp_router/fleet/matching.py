"""How much of a prompt each rank holds: probes, mirrors, what was learned and what is pending, put together."""

import enum
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from adp_policies import BoolArray, IntArray
from adp_router.cache.kernels import Keys
from adp_router.cache.keys import NO_LOOKAHEAD, Lookahead, Prompt
from adp_router.cache.table import NO_LANE
from adp_router.fleet.fleet import Fleet

if TYPE_CHECKING:
    from adp_router.reuse.chunks import Search


class Trust(enum.Enum):
    """What a prompt is matched against, on ranks that have a mirror or a probe."""

    REPORTS = enum.auto()
    BOTH = enum.auto()
    LEARNED = enum.auto()


class ProbeReport(Struct, gc=False):
    """What the probes said about one prompt, for each rank of the fleet as it was laid out then."""

    layout: int
    matched: IntArray
    pending: IntArray
    unanswered: BoolArray | None
    """The ranks whose probe gave no answer, if any."""
    reuse: IntArray | None = None
    """A row for each of `REUSE_NAMES`, if some probe reported any."""
    search: "Search | None" = None
    """Of the chunk directory, made while the probes were out."""

    def after(self, earlier: "ProbeReport | None") -> "ProbeReport":
        """Where a rank has not answered this time, its earlier answer is still scored, though no longer predicted."""
        if self.unanswered is None or earlier is None or earlier.layout != self.layout:
            return self
        return replace(
            self, pending=np.where(self.unanswered, np.maximum(earlier.matched, earlier.pending), self.pending)
        )


class Match(Struct, gc=False):
    reported: IntArray
    """By mirrors and probes alone. The audit judges this, also while it is not trusted."""
    matched: IntArray
    """The prediction."""
    expected: IntArray
    """What to score: the prediction, or more where a prefix is on its way to the rank."""
    reuse: IntArray | None
    """A row for each of `REUSE_NAMES`, in a pool that has any."""
    keys: Keys
    """The prompt's, at the fleet's `match_block_size`."""


def lookaheads(fleet: Fleet) -> list[Lookahead]:
    """The keys that `match` needs of a prompt, beside the plain ones."""
    of_tiers = set() if fleet.reuse is None else fleet.reuse.lookaheads
    return sorted((of_tiers | {rule.lookahead for rule in fleet.mirror_lanes}) - {NO_LOOKAHEAD})


def match(fleet: Fleet, prompt: Prompt, report: ProbeReport | None, trust: Trust = Trust.REPORTS) -> Match:
    """Changes nothing. Only the `expected` that it gives is sure to be a new array."""
    table, model, block_size = fleet.table, fleet.key_model(prompt.scope), fleet.match_block_size
    keys = prompt.keys(block_size, model)
    if report is None:
        reported, reuse = np.zeros(len(fleet.ranks), np.int64), None
    else:
        reported, reuse = report.matched.copy() if fleet.mirror_lanes or fleet.reuse else report.matched, report.reuse
    for rule, lanes in fleet.mirror_lanes.items():
        rule.match(table, lanes, prompt, model, reported)
    matched = reported
    learned_lanes = fleet.learned_lanes if prompt.has_stand_ins or trust is not Trust.REPORTS else fleet.guessed_lanes
    if learned_lanes is not None:
        matched = np.zeros_like(reported) if trust is Trust.LEARNED else reported.copy()
        table.extend_matches(learned_lanes, keys, block_size, matched)
    if fleet.reuse is not None:
        search = None if report is None else report.search
        reuse = fleet.reuse.refine(prompt, reported, matched, reuse, search, trusts_reports=trust is not Trust.LEARNED)
    expected = matched.copy() if report is None else np.maximum(matched, report.pending)
    if report is not None and report.unanswered is not None:
        table.extend_matches(np.where(report.unanswered, fleet.learned_lanes, NO_LANE), keys, block_size, expected)
    table.extend_matches(fleet.pending_lanes, keys, block_size, expected)
    return Match(reported, matched, expected, reuse, keys)
