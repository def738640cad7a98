"""Learns how much of a prefill is hidden by another that starts beside it on a lockstep replica.

A sample begins when prefills start together on a replica that had none, and ends at the last of their first tokens. Its
time is fitted to four parts: a lag, the work of the busiest rank, that of the others, and the server's intake of the
prompts. The third over the second is the share that does not overlap. Prefills that merely cross miss each other's
steps even where waves work, so they begin no sample.
"""

from dataclasses import dataclass, field

import numpy as np

from adp_policies.kernels import usual_prefill_s
from adp_policies.latency import PRIOR, PRIOR_SERIAL_SHARE
from adp_router.dispatch.jobs import Job, Lease

_PRIOR = np.array(PRIOR)
_TOGETHER_S = 0.005
_JITTER_S = 0.05
_ONE_STEP_S = 0.15
_LEAST_WEIGHT = 0.3
_LEAST_ALONE = 1.0
_FIRST_PAUSE = 4
_PAUSE_PREFILLS = 64
_FIT_EVERY = 16
_FADES_OVER = 200
_PRIOR_WAVES = 0.1
_INTAKE_S, _INTAKE_TOKEN_S = 0.005, 2e-6


@dataclass(slots=True)
class _Wave:
    started_s: float
    unstarted: set[Lease] = field(default_factory=set)
    work_s: dict[int, float] = field(default_factory=dict)
    """By rank. It is at the prior's speeds, as learned ones take in the very slowdown that is looked for."""
    intake_s: float = 0.0
    """A guess at the time that the server takes to read the prompts. It does so in turn, but stalls nobody."""
    later_s: float = 0.0
    """The work of the prefills that were placed while it ran."""


class Overlap:
    def __init__(self) -> None:
        self.serial_share = PRIOR_SERIAL_SHARE
        self._waves: dict[int, _Wave] = {}
        """By group."""
        self._moments = np.zeros((5, 5))
        self._samples = self._paused_for = 0
        self._alone = 0.0
        """The weight of the samples with one rank. One that is hardly longer than the jitter has little."""
        self._next_pause = _FIRST_PAUSE

    @property
    def pauses_waves(self) -> bool:
        """Waves alone do not show what one prefill costs, so now and then they stop for a moment."""
        return self._paused_for > 0

    def forget_waves(self) -> None:
        self._waves.clear()

    def placed(self, job: Job, lease: Lease, group: int, *, is_idle: bool) -> None:
        self._paused_for = max(self._paused_for - 1, 0)
        wave = self._waves.get(group)
        if wave is None and not is_idle:
            return
        if wave is None:
            self._waves[group] = wave = _Wave(lease.placed_s)
        rank, work_s = lease.rank.index, usual_prefill_s(_PRIOR, job.prompt.length, lease.uncached_tokens)
        if lease.placed_s - wave.started_s > _TOGETHER_S:
            wave.later_s += work_s
        else:
            wave.unstarted.add(lease)
            wave.intake_s += _INTAKE_S + _INTAKE_TOKEN_S * job.prompt.length
            wave.work_s[rank] = wave.work_s.get(rank, 0.0) + work_s

    def prefilled(self, lease: Lease, group: int, now_s: float) -> None:
        wave = self._waves.get(group)
        if wave is None or lease not in wave.unstarted:
            return
        wave.unstarted.remove(lease)
        if not (wave.unstarted and lease.saw_first_token):
            del self._waves[group]
            if lease.saw_first_token:
                self._learn(wave, now_s)

    def _learn(self, wave: _Wave, now_s: float) -> None:
        most_s, all_s, seconds = max(wave.work_s.values()), sum(wave.work_s.values()), now_s - wave.started_s
        row = np.array((_JITTER_S, most_s, all_s - most_s, wave.intake_s, seconds)) / (seconds + _JITTER_S)
        is_wave = all_s > most_s
        if most_s > _ONE_STEP_S:  # so later prefills may have had a part in its time
            row *= max(1 - wave.later_s / all_s, _LEAST_WEIGHT if is_wave else 0.0)
        self._moments += row[:, None] * row - self._moments / _FADES_OVER
        self._samples += 1
        self._alone += (not is_wave) * row[-1] ** 4 - self._alone / _FADES_OVER
        if self._alone > 2 * _LEAST_ALONE:
            self._paused_for = 0
        elif self._alone < _LEAST_ALONE and is_wave and self._samples >= self._next_pause:
            self._paused_for, self._next_pause = _PAUSE_PREFILLS, self._samples + min(self._samples, _FADES_OVER)
        if is_wave or not self._samples % _FIT_EVERY:
            self._fit()

    def _fit(self) -> None:
        """Without waves it goes back to the prior, so that they are in time tried again."""
        moments, prior = self._moments[:-1, :-1], np.array((0, -PRIOR_SERIAL_SHARE, 1, 0))
        usual = moments[1, 1] / min(self._samples, _FADES_OVER)
        ridge = _PRIOR_WAVES * usual * prior[:, None] * prior + np.diag((0.01, 1e-9, 1e-9, 0.01))
        _, busiest, others, _ = np.linalg.solve(moments + ridge, self._moments[:-1, -1])
        if max(busiest, others) > 0:
            self.serial_share = float(max(others, 0) / max(busiest, others))
