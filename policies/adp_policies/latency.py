"""How fast each rank works, and how much prefill it has ahead of it, in seconds. The caller keeps it up to date."""

from collections import Counter
from copy import copy
from math import sqrt
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from adp_policies import kernels, split_kernels
from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.kernels import (
    DECODING,
    DECODING_SINCE,
    GROUP,
    HEAD_AT,
    HEAD_DONE,
    HEAD_START,
    INDEPENDENT,
    PREFILLING,
    QUEUED_TOKENS,
)
from adp_policies.loads import QUEUED, REQUESTS
from adp_policies.split_kernels import DONE

PRIOR = (0.02, 50e-6, 0.8e-9, 0.02, 150e-6, 40e-9, 1.0, 256.0)
"""The constants before any traffic: a large model on a GPU."""
PRIOR_SERIAL_SHARE = 0.1
PRIOR_TRANSFER_TOKEN_S = 2e-6


class _Load(Protocol):
    """What the model reads of `Ranks`. That holds the model, so this module cannot import it."""

    load: IntArray
    kv_usage: FloatArray


class _Request(Protocol):
    popularity: float


class _Choice(Protocol):
    eligible: BoolArray
    work_s: FloatArray
    now_s: float

    @property
    def request(self) -> _Request: ...

    @property
    def ranks(self) -> _Load: ...


class Survey(NamedTuple):
    """Of a group of ranks that step together."""

    cover_s: float
    """For how long it is stalled anyway, by the prefills that it has."""
    decoding: float
    ranks: int


class LatencyModel:
    def __init__(self, ranks: int) -> None:
        self.constants = np.array(PRIOR)
        self.table = np.zeros((kernels.ROWS, ranks))
        self.table[: kernels.DECODE_SLOWNESS + 1] = 1
        self.set_groups([INDEPENDENT] * ranks, ())
        self.arrivals_per_s = 0.0
        self.usual_work_s = 0.0
        """The mean prefill of recent requests."""
        self.serial_share = PRIOR_SERIAL_SHARE
        """Of a prefill that starts beside a longer one on a lockstep replica: the part that is not hidden by it."""
        self.pauses_waves = False
        """For a moment, so that prefills can be timed alone."""
        self.transfer_token_s = PRIOR_TRANSFER_TOKEN_S
        self.token_s = PRIOR[kernels.STEP_S]
        """The mean time between the tokens of recent replies."""
        self.capacity_tokens: FloatArray = np.full(ranks, np.inf)

    def set_groups(self, groups: list[int], timed: tuple[int, ...]) -> None:
        """Give each rank the index of the first rank that it steps with. This router times the waves of `timed`."""
        self.groups, self.timed_groups = groups, timed
        self.table[GROUP] = groups
        sizes = Counter(groups)
        self._ranks_a_step = fmean([1 if group == INDEPENDENT else sizes[group] for group in groups] or [1])

    def copy(self) -> "LatencyModel":
        twin = copy(self)
        twin.table = self.table.copy()
        return twin

    @property
    def prefilling_requests(self) -> FloatArray:
        """This router's requests that have no first token yet."""
        counts: FloatArray = self.table[PREFILLING]
        return counts

    def work_s(self, prompt_tokens: int, held_tokens: IntArray) -> FloatArray:
        seconds = np.empty(len(held_tokens))
        kernels.prefill_seconds(self.table, self.constants, prompt_tokens, held_tokens, seconds)
        return seconds

    def prefill_cost_s(self, tokens: int) -> float:
        """The seconds of all ranks that a cold prefill takes up, with those that wait for it in lockstep."""
        return kernels.usual_prefill_s(self.constants, tokens, tokens) * self.ranks_a_prefill

    @property
    def ranks_a_prefill(self) -> float:
        ranks: float = self._ranks_a_step
        return self.serial_share * ranks + (1 - self.serial_share) * sqrt(ranks)

    def room(self, queued_tokens: IntArray, available: BoolArray, limit_s: float, now_s: float) -> tuple[int, float]:
        """How many ranks have at most `limit_s` of prefill ahead, or 0 if the pool as a whole is overloaded.

        With 0 comes the least time after which there may be room, if nothing else happens.
        """
        return kernels.room(self.table, self.constants, queued_tokens, available, limit_s, now_s)

    def survey(self, ranks: _Load, group: int, now_s: float) -> Survey:
        active, queued = ranks.load[:, REQUESTS], ranks.load[:, QUEUED]
        return Survey(*kernels.survey(self.table, self.constants, active, queued, group, now_s))

    def price(self, choice: _Choice) -> FloatArray:
        ranks, parts = choice.ranks, np.empty((kernels.MEMORY + 1, len(choice.work_s)))
        kernels.price(
            self.table,
            self.constants,
            choice.work_s,
            choice.request.popularity,
            choice.eligible,
            ranks.load,
            ranks.kv_usage,
            choice.now_s,
            parts,
        )
        return parts

    def transfer_s(self, prompt_tokens: int, held_tokens: IntArray) -> FloatArray:
        return np.maximum(prompt_tokens - held_tokens, 1) * self.transfer_token_s

    def set_head(self, rank: int, cached_tokens: int, tokens: int, now_s: float) -> None:
        """The rank begins another prefill leg, or with no tokens has none."""
        table = self.table
        table[HEAD_DONE], table[HEAD_AT] = self.lines(table[QUEUED_TOKENS].astype(np.int64), now_s)[DONE], now_s
        table[HEAD_START : HEAD_DONE + 1, rank] = cached_tokens, tokens, 0

    def lines(self, queued_tokens: IntArray, now_s: float) -> FloatArray:
        return split_kernels.lines(self.table, self.constants, queued_tokens, now_s)

    def generated_tokens(self, now_s: float) -> FloatArray:
        """By how much this router's requests have grown on each rank, which a stream does not say until it ends."""
        seconds: FloatArray = self.table[DECODING] * now_s - self.table[DECODING_SINCE]
        return np.maximum(seconds, 0) / self.token_s

    def start_prefill(self, rank: int, work_s: float, tokens: int, now_s: float) -> float:
        """Gives the time at which it should end."""
        return kernels.start_prefill(self.table, rank, work_s, tokens, now_s)

    def end_prefill(self, rank: int, work_s: float, tokens: int, now_s: float, *, decodes: bool) -> None:
        kernels.end_prefill(self.table, rank, work_s, tokens, now_s, decodes)

    def end_decoding(self, rank: int, since_s: float) -> None:
        kernels.count_decoding(self.table, rank, since_s, -1)
