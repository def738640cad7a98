"""What goes into the model, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Windows = Sequence[tuple[int, int]]
"""Runs of one block's length in a prompt, ascending: each one's offset, and a name for its tokens in their scope."""


@dataclass(eq=False, slots=True)
class Job:
    """One request. The caller gives the first five fields and the model fills in the rest.

    `keys` name the blocks from the first on. They are chained: equal keys mean equal prefixes in the same scope.
    Keys beyond the prompt are those of the reply, which is cached when the job ends. A partial block is never cached.
    """

    keys: Sequence[int]
    prompt_tokens: int
    output_tokens: int
    windows: Windows = ()
    """Only ranks that blend read them."""
    is_transferred: bool = False
    """Another rank has prefilled it. This one fetches what it lacks, and computes the last token of the prompt."""

    rank: int = -1
    cached_tokens: int | None = None
    """What the rank's own cache saved when the job first ran."""
    first_token_at: float | None = None
    finished_at: float | None = None
    preemptions: int = 0

    computed: int = 0
    """How far its prefill has been scheduled."""
    generated: int = 0
    """Tokens made before it last began to decode. `Replica.generated` has the present count."""
    last_step: int | None = None
    """While it decodes: the rank's step that ends it."""
    held_blocks: int = 0


class Stored(NamedTuple):
    """The blocks of `job.keys[first:end]` entered the cache."""

    job: Job
    first: int
    end: int


class Evicted(NamedTuple):
    keys: list[int]


@dataclass(frozen=True, slots=True)
class Cleared:
    pass


class Beside(NamedTuple):
    """Keys entered and left another of the rank's stores: its states, or the tier cpu or disk."""

    store: str
    added: list[int]
    removed: list[int]


Change = Stored | Evicted | Cleared | Beside


class Reusable(NamedTuple):
    """What a rank has of a prompt beyond its match, by the probe's names."""

    branch_tokens: int = 0
    cpu_tokens: int = 0
    disk_tokens: int = 0
    layer_tokens: int = 0
    moved_tokens: int = 0


class StepReport(NamedTuple):
    """What one rank has to tell at the end of a step."""

    time: float
    rank: int
    first_tokens: list[Job]
    finished: list[Job]
    changes: list[Change]


class Load(NamedTuple):
    running: int
    waiting: int
    active_tokens: int
    """The prompt tokens of its jobs that the cache did not save. One that has yet to run counts in full."""
    queued_prefill_tokens: int
    context_tokens: int
    kv_usage: float
    """The share of the cache's size that the running jobs' tokens take up."""
