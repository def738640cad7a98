"""A rank's health: one state, with its reason and since when, and the events that change it."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from math import inf


class State(StrEnum):
    DOWN = auto()
    WARMING = auto()
    """In slow start."""
    SERVING = auto()
    AVOIDED = auto()
    """It gets only the requests that no other rank can take."""
    EJECTED = auto()
    TRIAL = auto()
    """It was avoided or ejected, and now gets one request at a time."""
    DRAINED = auto()
    PAUSED = auto()


class Event(Enum):
    LOST = auto()
    FOUND = auto()
    FOUND_AT_START = auto()
    AVOID = auto()
    EJECT = auto()
    CLEAR = auto()
    EXPIRE = auto()
    DRAIN = auto()
    RESUME = auto()
    PAUSE = auto()


class Outage(StrEnum):
    """Why a rank is down."""

    STARTING = auto()
    ADDED = auto()
    REMOVED = auto()
    UNREACHABLE = auto()
    UNHEALTHY = auto()
    FROZEN = auto()
    ASLEEP = auto()
    SIBLING_DOWN = auto()
    SIBLING_FROZEN = auto()
    DRAINED = auto()
    ABSENT = auto()
    REPORTED_DOWN = auto()
    PAUSED = auto()


STALLED = frozenset({Outage.FROZEN, Outage.SIBLING_FROZEN, Outage.ASLEEP})
"""Nothing will end the requests that such a rank has."""

_OUT_OF_SERVICE = {Event.LOST: State.DOWN, Event.DRAIN: State.DRAINED, Event.PAUSE: State.PAUSED}
_IN_SERVICE = {**_OUT_OF_SERVICE, Event.AVOID: State.AVOIDED, Event.EJECT: State.EJECTED}
_NEXT = {
    State.DOWN: {**_OUT_OF_SERVICE, Event.FOUND: State.WARMING, Event.FOUND_AT_START: State.SERVING},
    State.WARMING: {**_IN_SERVICE, Event.EXPIRE: State.SERVING},
    State.SERVING: _IN_SERVICE,
    State.AVOIDED: {**_IN_SERVICE, Event.CLEAR: State.SERVING, Event.EXPIRE: State.TRIAL},
    State.EJECTED: {**_OUT_OF_SERVICE, Event.CLEAR: State.WARMING, Event.EXPIRE: State.TRIAL},
    State.TRIAL: {**_IN_SERVICE, Event.CLEAR: State.WARMING},
    State.DRAINED: {Event.RESUME: State.DOWN},
    State.PAUSED: {**_OUT_OF_SERVICE, Event.FOUND_AT_START: State.SERVING},
}
_OWN_REASON = {State.WARMING: "slow_start", State.SERVING: None, State.DRAINED: "drained", State.PAUSED: "paused"}


@dataclass(slots=True)
class Health:
    since_s: float
    state: State = State.DOWN
    reason: str | None = Outage.STARTING
    until_s: float = inf
    """When the state expires."""

    @property
    def is_up(self) -> bool:
        return self.state not in (State.DOWN, State.DRAINED, State.PAUSED)

    @property
    def is_set_aside(self) -> bool:
        return self.state in (State.AVOIDED, State.EJECTED, State.TRIAL)

    def take(self, event: Event, now_s: float, reason: str | None = None, for_s: float = inf) -> bool:
        """False if nothing changes. With no `reason`, the last one still holds."""
        state = _NEXT[self.state].get(event)
        if state is None:
            return False
        reason = _OWN_REASON.get(state, reason or self.reason)
        if state is self.state:
            is_news, self.reason = reason != self.reason, reason
            return is_news
        self.state, self.reason, self.since_s = state, reason, now_s
        self.until_s = now_s + for_s if Event.EXPIRE in _NEXT[state] else inf
        return True
