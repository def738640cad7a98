"""Learns how long prefill and decoding take, for the pool and for each rank, from the requests that were served.

A time is predicted as a sum of terms, each a constant times a count. A sample moves each constant by a factor, as far
as its term was to blame for the error. So the constants stay positive, a wrong prior is left at the same rate however
wrong it is, and terms that the traffic cannot tell apart keep their proportions.

Prefill is learned from the first tokens of requests that had no prefill ahead of them, and decoding from the time
between the first token and the last, apart from stalls. A reply that does not stream gives one time for both. If all
prompts are under about 200 tokens, a slow engine's prefill is taken for lag, and is priced far too low.
"""

import numpy as np
from numba import types

from adp_policies import FloatArray
from adp_policies.compiled import ROW, TABLE, kernel
from adp_policies.kernels import (
    ATTENTION_S,
    CONTEXT_S,
    DECODE_SLOWNESS,
    GROUP,
    INDEPENDENT,
    LAG_S,
    PREFILL_SLOWNESS,
    REQUEST_S,
    STALL,
    STEP_S,
    TOKEN_S,
)
from adp_policies.latency import PRIOR

_PRIOR = np.array(PRIOR)
_TERMS = STALL + 1
_POOL_RATE = 0.02
_RANK_RATE = 0.15
_MAX_ERROR = 1.5
_JITTER_S = 0.05  # errors smaller than this say more about the network and the event loop than about a rank
_NOISE = 0.25
_CARRY_OVER = 0.25
_LEAST_S = 2e-6
_PROPORTION = 4.0
_ATTENTION_PROPORTION = 32.0  # models differ far more in this: for DeepSeek-V3 it is about ten times the prior's
_HALF_LIFE_A_RANK = 32


@kernel()
def _slowness(error: float) -> float:
    """Never below 1, so that the pool follows its fastest ranks and an untried rank looks as good as any.

    Ranks count as equal unless they clearly are not, since noise must not outweigh a cached prefix.
    """
    return float(np.exp(error * min(max(error / _NOISE - 1, 0.0), 1.0)))


@kernel()
def _keep_in_proportion(constants: FloatArray, term: int, base: int, most: float) -> None:
    usual = constants[base] * _PRIOR[term] / _PRIOR[base]
    constants[term] = min(max(constants[term], usual / _PROPORTION), usual * most)


@kernel()
def _learn_pool(constants: FloatArray, samples: FloatArray, shares: FloatArray, error: float) -> None:
    spread = (shares * shares).sum()
    for term in range(_TERMS):
        samples[term] += shares[term] * (abs(error) < _MAX_ERROR)  # steps stay long while the prior is far off
        constants[term] *= np.exp(error * shares[term] / spread * max(_POOL_RATE, 1 / (samples[term] + 2)))
    for term in (LAG_S, TOKEN_S, STEP_S):
        constants[term] = max(constants[term], _LEAST_S)
    constants[STALL] = min(max(constants[STALL], 0.5), 2.0)
    _keep_in_proportion(constants, ATTENTION_S, TOKEN_S, _ATTENTION_PROPORTION)
    _keep_in_proportion(constants, REQUEST_S, STEP_S, _PROPORTION)
    _keep_in_proportion(constants, CONTEXT_S, STEP_S, _PROPORTION)


@kernel(TABLE, TABLE)
def publish(table: FloatArray, errors: FloatArray) -> None:
    for row in (PREFILL_SLOWNESS, DECODE_SLOWNESS):
        for rank in range(table.shape[1]):
            table[row, rank] = _slowness(errors[row, rank])


@kernel(TABLE, ROW, TABLE, ROW, types.int64, types.UniTuple(types.float64, _TERMS), types.float64)
def learn(
    table: FloatArray,
    constants: FloatArray,
    errors: FloatArray,
    samples: FloatArray,
    rank: int,
    counts: tuple[float, ...],
    seconds: float,
) -> None:
    """`errors` holds the mean logarithm of each rank's times over the pool's, and `samples` each term's evidence."""
    shares = np.empty(_TERMS)
    usual_s = 0.0
    for term in range(_TERMS):
        shares[term] = counts[term] * constants[term]
        usual_s += shares[term]
        if term != STALL:
            shares[term] *= table[PREFILL_SLOWNESS if term < STEP_S else DECODE_SLOWNESS, rank]
    predicted_s = shares.sum()
    if predicted_s <= 0 or seconds <= 0:
        return
    shares /= predicted_s
    trust = 1 - 1 / (1 + (samples * shares).sum() / 4)  # the first errors are the prior's, not the rank's
    error = min(max(np.log((seconds + _JITTER_S) / (usual_s + _JITTER_S)), -_MAX_ERROR), _MAX_ERROR)
    prefill, decode = shares[:STEP_S].sum(), shares[STEP_S:STALL].sum()
    for row, own, other in ((PREFILL_SLOWNESS, prefill, decode), (DECODE_SLOWNESS, decode, prefill)):
        errors[row, rank] += (error - errors[row, rank]) * _RANK_RATE * trust * (own + _CARRY_OVER * other)
        table[row, rank] = _slowness(errors[row, rank])
    if table[GROUP, rank] != INDEPENDENT:  # ranks that step together decode at one speed
        for sibling in range(table.shape[1]):
            if table[GROUP, sibling] == table[GROUP, rank]:
                errors[DECODE_SLOWNESS, sibling] = errors[DECODE_SLOWNESS, rank]
                table[DECODE_SLOWNESS, sibling] = table[DECODE_SLOWNESS, rank]
    _learn_pool(constants, samples, shares, min(max(np.log(seconds / predicted_s), -_MAX_ERROR), _MAX_ERROR))


def slowness_of(table: FloatArray, rank: int) -> dict[str, float]:
    """By phase, for people to read."""
    return {
        "prefill": round(table.item(PREFILL_SLOWNESS, rank), 2),
        "decode": round(table.item(DECODE_SLOWNESS, rank), 2),
    }


class Speeds:
    """The evidence behind the constants and the slowness of a `LatencyModel`."""

    def __init__(self) -> None:
        self.errors = np.zeros((2, 0))
        self.samples = np.zeros(_TERMS)
        self._placed = 0

    def forget_a_little(self, table: FloatArray) -> None:
        """Call this as often as requests are learned from. A slow rank that gets none is in time tried again."""
        self._placed += 1
        if self._placed >= table.shape[1]:
            self._placed = 0
            self.errors *= 0.5 ** (1 / _HALF_LIFE_A_RANK)
            publish(table, self.errors)
