"""What the trials found, before any fit."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Prefill(NamedTuple):
    """On one rank, while no other prefills."""

    tokens: int
    position: int
    """The cached tokens before them."""
    seconds: float
    """What it added to the steps that it ran in."""
    span_s: float = 0.0
    """The time in which it added them."""
    slow_steps: int = 1


class Wave(NamedTuple):
    """Prefills of one length on several ranks in the same step."""

    tokens: int
    ranks: int
    times_one: float
    """Their cost over that of one alone, just before and just after them."""


class Decode(NamedTuple):
    """A step in which each of `ranks` ranks decodes `batch` requests."""

    batch: int
    context_tokens: float
    """The sum over one rank's batch."""
    seconds: float
    ranks: int


class Burst(NamedTuple):
    """Copies of a short or a cached prompt, sent at once."""

    requests: int
    prompt_tokens: int
    cached_tokens: int
    alone_s: float
    """The time to the first token of one copy by itself."""
    first_s: float
    last_s: float


@dataclass
class Samples:
    """Each inner list holds the repeats of one trial."""

    prefills: list[list[Prefill]] = field(default_factory=list)
    decodes: list[list[Decode]] = field(default_factory=list)
    bursts: list[list[Burst]] = field(default_factory=list)
    beside: list[Prefill] = field(default_factory=list)
    """On one rank, as felt on another."""
    alone: list[Prefill] = field(default_factory=list)
    waves: list[Wave] = field(default_factory=list)
    """All on the same number of ranks."""
    slots: list[int] = field(default_factory=list)
    """How many requests ran on a rank, each time that more had to wait."""
    other_requests: int | None = None
    """The most that the engine counted while we had none. None if it counts none."""
    requests: int = 0
