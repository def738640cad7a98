"""A pool's experiment as the scheduler runs it: which arm a request is in, and what counts for or against that arm."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from adp_policies.legs import Leg
from adp_router.config.arms import CONTROL
from adp_router.config.schema import PoolConfig
from adp_router.dispatch.jobs import Job
from adp_router.experiments.conversations import Forks, Lineage, remember
from adp_router.experiments.experiment import Experiment
from adp_router.experiments.ledger import Observation
from adp_router.experiments.report import report
from adp_router.fleet.arms import owner_of
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Rank
from adp_router.messages.placement import PlacementRequest
from adp_router.messages.record import UNSEEN, RequestRecord
from adp_router.messages.results import Outcome
from adp_router.prompts.apis import Api
from adp_router.telemetry.metrics import Metrics


@dataclass(slots=True)
class Entry:
    """One request in an experiment, through all its attempts."""

    trial: "Trial"
    experiment: Experiment
    arm: str
    conversation: int
    arrived_s: float
    streams: bool
    is_measured: bool
    """False if something other than chance gave it its arm."""
    is_diverted: bool = False
    """Its last attempt went to another arm's rank."""
    prompt_tokens: int | None = None
    """By the engine's count."""


def terms_of(config: PoolConfig) -> object:
    """Figures from before a change of these do not compare with later ones."""
    return config.policy, config.arms, config.time_slices, {(entry.name, entry.url) for entry in config.endpoints}


class Trial:
    """What it knows of conversations outlasts a new start of the figures. Times are Unix seconds."""

    def __init__(self, fleet: Fleet, metrics: Metrics, now_s: float) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._forks, self._lineage = Forks(), Lineage()
        self._conversation_of_response: OrderedDict[str, int] = OrderedDict()
        self.restart(now_s)

    def restart(self, now_s: float) -> None:
        """Requests that are under way end in the experiment in which they began."""
        self._experiment = Experiment(self._fleet.config, now_s)

    def preview(self, request: PlacementRequest, job: Job, now_s: float) -> str:
        return self._choose(request, job, now_s, notes=False).arm

    def enter(self, request: PlacementRequest, job: Job, now_s: float) -> Entry:
        """`finish` must follow."""
        self._experiment.begin(now_s)
        return self._choose(request, job, now_s, notes=True)

    def placed(self, entry: Entry, job: Job, rank: Rank) -> None:
        """An arm with no ranks for one leg of a pair borrows them, and a pair that is pinned is of either leg's arm."""
        owner = owner_of(self._fleet.arms, rank) or entry.arm
        if entry.is_measured:
            is_diverted = owner != entry.arm and not self._lacks_side(entry.arm, job)
            entry.is_diverted = is_diverted or (entry.is_diverted and job.follows_prefill)
        elif not (job.follows_prefill and owner == CONTROL):
            entry.arm = owner

    def served(self, entry: Entry, outcome: Outcome) -> None:
        entry.prompt_tokens = outcome.usage and outcome.usage.prompt_tokens
        if outcome.response_id is not None and entry.is_measured:
            remember(self._conversation_of_response, outcome.response_id, entry.conversation)

    def finish(self, entry: Entry, record: RequestRecord | None, now_s: float) -> None:
        seen = None
        if record is not None:
            record.arm = entry.arm
        if record is not None and record.ended_by not in UNSEEN:
            seen = _observe(entry, record)
            self._count(entry, seen)
        entry.experiment.end(entry.arm, entry.conversation, entry.arrived_s, seen if entry.is_measured else None, now_s)

    def report(self, now_s: float) -> dict[str, Any]:
        fleet = self._fleet
        ranks = {
            name: len(fleet.ranks) if arm.ranks is None else int(arm.ranks.sum()) for name, arm in fleet.arms.items()
        }
        found = report(self._experiment, ranks, now_s)
        found["notes"] += self._notes_on_sidecars()
        return found

    def _lacks_side(self, name: str, job: Job) -> bool:
        split, arm = self._fleet.split, self._fleet.arms.get(name)
        if split is None or arm is None or arm.ranks is None or not (job.follows_prefill or job.leg is Leg.PREFILL):
            return False
        return not (arm.ranks & (split.decodes if job.follows_prefill else split.prefills)).any()

    def _notes_on_sidecars(self) -> Iterator[str]:
        """A sidecar times waves by its own policy. Of the arm's, it hears only how long it may hold a request."""
        arms = self._fleet.arms
        if not any(arm.policy.waves for arm in arms.values()):
            return
        is_behind = np.array([rank.endpoint.is_sidecar for rank in self._fleet.ranks], np.bool_)
        for name, (policy, ranks) in arms.items():
            if policy.max_hold and not policy.waves and is_behind.any(where=True if ranks is None else ranks):
                yield f"Arm {name} has no waves, but sidecars may hold its requests for theirs. Give it max_hold: 0."

    def _choose(self, request: PlacementRequest, job: Job, now_s: float, *, notes: bool) -> Entry:
        conversation: int | None = 0
        if self._fleet.config.time_slices is None:
            conversation = self._conversation(request, notes=notes)
        drawn = self._experiment.design.arm_for(conversation or 0, now_s)
        arm = (job.pin and owner_of(self._fleet.arms, job.pin)) or drawn
        is_by_chance = self._fleet.config.time_slices is not None or (
            request.pin is None and request.choice is None and conversation is not None and arm == drawn
        )
        is_measured = is_by_chance and not job.is_forwarded
        return Entry(self, self._experiment, arm, conversation or 0, now_s, request.streams, is_measured)

    def _conversation(self, request: PlacementRequest, *, notes: bool) -> int | None:
        """None if it follows a response of which this router knows nothing."""
        if request.conversation is not None:
            return request.conversation
        if request.previous_response is not None:
            return self._conversation_of_response.get(request.previous_response)
        if not request.turns:
            return xxh3_64_intdigest(request.request_id.encode())
        turns = list(request.turns)
        if request.route == Api.COMPLETIONS.value:
            turns = self._lineage.turns(request.prompt, turns[-1], notes=notes)
        if notes:
            self._forks.note(turns)
        return self._forks.conversation(turns)

    def _count(self, entry: Entry, seen: Observation) -> None:
        metrics, labels = self._metrics, (self._fleet.name, entry.arm)
        outcome = "served" if seen.is_served else "diverted" if entry.is_diverted else "failed"
        metrics.arm_requests(*labels, outcome).inc()
        if seen.ttft_s is not None:
            metrics.arm_ttft(*labels).observe(seen.ttft_s)
        if not seen.is_served:
            return
        metrics.arm_output_tokens(*labels).inc(seen.output_tokens or 0)
        if seen.cached_tokens is not None:
            metrics.arm_reported_tokens(*labels).inc(seen.prompt_tokens or 0)
            metrics.arm_cached_tokens(*labels).inc(seen.cached_tokens)
        if seen.ttft_s is not None and seen.output_tokens is not None and seen.output_tokens > 1:
            metrics.arm_time_between_tokens(*labels).observe((seen.duration_s - seen.ttft_s) / (seen.output_tokens - 1))


def _observe(entry: Entry, record: RequestRecord) -> Observation:
    if entry.is_diverted:  # how well another arm served it says nothing of its own
        return Observation(is_served=False, streams=False, duration_s=record.duration_s)
    return Observation(
        is_served=record.status < 300 and record.ended_by == "complete",
        streams=entry.streams,
        duration_s=record.duration_s,
        ttft_s=record.ttft_s,
        prompt_tokens=entry.prompt_tokens or record.prompt_tokens,
        cached_tokens=record.cached_tokens,
        output_tokens=0 if record.route == Api.EMBEDDINGS.value else record.output_tokens,
    )
