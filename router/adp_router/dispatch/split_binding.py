"""Binds the admitted jobs of a split pool: chooses the leg of each, and the policy that places it."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from adp_policies import FloatArray, Ranks, Request
from adp_policies.legs import Leg
from adp_policies.verdicts import Verdict
from adp_router.dispatch.admission import Admission
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.pairs import choose_leg, skip_prefill
from adp_router.dispatch.placers import Placer
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import Match
from adp_router.fleet.roles import Split

Assessed = list[tuple[Job, Match, Request]]
View = Callable[[], Ranks]


@dataclass(frozen=True, slots=True)
class SplitBinder:
    """The functions are the dispatcher's, which alone charges ranks."""

    fleet: Fleet
    waiting: Admission
    rng: Random
    wave_limit_s: Callable[[Job, FloatArray], float]
    place: Callable[[Placer, Assessed, View, float], list[Job]]
    carry_out: Callable[[Job, Match, Verdict, float], None]

    def bind(self, split: Split, placer: Placer, batch: Assessed, view: View, now_s: float) -> list[Job]:
        placed, prefills = [], []
        for entry in batch:
            job, found, request = entry
            if (verdict := self._choose_leg(split, placer, job, request, view, now_s)) is not None:
                self.carry_out(job, found, verdict, now_s)
                placed.append(job)
            elif job.leg is not Leg.PREFILL:  # one at a time, so that the next is priced with this one's load
                placed += self.place(placer.decode, [entry], view, now_s)
            elif self.waiting.pairs.defers(job, request):
                self.waiting.due_s = now_s
            else:
                prefills.append(entry)
        return placed + self.place(placer, prefills, view, now_s)

    def preview(self, split: Split, placer: Placer, job: Job, request: Request, view: View, now_s: float) -> Verdict:
        if (verdict := self._choose_leg(split, placer, job, request, view, now_s)) is not None:
            return verdict
        return (placer if job.leg is Leg.PREFILL else placer.decode).preview(request, view, now_s, self.rng)

    def _choose_leg(
        self, split: Split, placer: Placer, job: Job, request: Request, view: View, now_s: float
    ) -> Verdict | None:
        """Gives the verdict of a job that skips its prefill leg. The policy has yet to place any other."""
        wholes = choose_leg(self.fleet, split, job, request)
        request.wave_limit_s = self.wave_limit_s(job, request.work_s)
        if wholes is None:
            return None
        if placer.decode.spec.filters:
            alone = replace(request, leg=Leg.WHOLE, allowed=wholes, side=~split.prefills)
            passed = placer.decode.preview(alone, view, now_s, self.rng).passed
            wholes = passed[-1][1] if passed else wholes
        return skip_prefill(job, request, view(), wholes, self.waiting.pairs.waiting_s(job), now_s)
