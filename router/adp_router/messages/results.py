"""How an attempt ended, and the one table that says what follows from it."""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct


class Result(StrEnum):
    SERVED = auto()
    CLIENT_LEFT = auto()
    SHORTAGE = auto()
    """The router has run out of something, such as open files."""
    REJECTED = auto()
    """A status that calls the request wrong, such as 400."""
    DENIED = auto()
    """A status that the engine's own set-up may have caused, such as 401."""
    NOT_FOUND = auto()
    RESPONSE_ELSEWHERE = auto()
    """404 to a request that follows a stored response."""
    OVERLOADED = auto()
    ERROR = auto()
    """500, or an error event in a stream."""
    UNAVAILABLE = auto()
    UNREACHABLE = auto()
    RESET = auto()
    """The connection broke before the reply's body."""
    CUT = auto()
    """The connection broke within it."""
    STALE = auto()
    """A connection that had been idle closed at once. Any request but a leg of a pair is simply sent again."""
    TIMEOUT = auto()
    RECALLED = auto()
    """The router took the request back from a rank that had stopped answering."""
    REFUSED = auto()
    """A sidecar did not pass the request on."""
    TRANSFER_FAILED = auto()
    """The decode rank did not get the prefill rank's blocks. Either may be at fault."""


class Retry(Enum):
    """The nearest place that is worth another attempt."""

    NOWHERE = auto()
    OTHER_SERVER = auto()
    OTHER_RANK = auto()
    SAME_RANK = auto()


class Cost(Enum):
    """What a retry uses up."""

    NOTHING = auto()
    ATTEMPT = auto()
    ATTEMPT_AND_BUDGET = auto()


class Blame(Enum):
    """Whose fault it was."""

    NOBODY = auto()
    CLIENT = auto()
    """It is retried only if the outlier detector doubts that, and calls it a denial."""
    UNPROVEN = auto()
    """Traffic turns away from the rank, but it is never ejected for this."""
    IF_SERVED_ELSEWHERE = auto()
    IF_SERVED_OR_UNTESTED = auto()
    """Also where no retry is possible, as in mid-stream."""
    RANK = auto()


class Rule(NamedTuple):
    retry: Retry
    cost: Cost
    blame: Blame
    label: str = ""
    """The reason under which its retries are counted."""


RULES = {
    Result.SERVED: Rule(Retry.NOWHERE, Cost.NOTHING, Blame.NOBODY),
    Result.CLIENT_LEFT: Rule(Retry.NOWHERE, Cost.NOTHING, Blame.NOBODY),
    Result.SHORTAGE: Rule(Retry.NOWHERE, Cost.NOTHING, Blame.NOBODY),
    Result.REJECTED: Rule(Retry.OTHER_SERVER, Cost.ATTEMPT, Blame.CLIENT, "denied"),
    Result.DENIED: Rule(Retry.OTHER_SERVER, Cost.ATTEMPT, Blame.IF_SERVED_ELSEWHERE, "denied"),
    Result.NOT_FOUND: Rule(Retry.OTHER_SERVER, Cost.ATTEMPT, Blame.IF_SERVED_ELSEWHERE, "denied"),
    Result.RESPONSE_ELSEWHERE: Rule(Retry.OTHER_SERVER, Cost.NOTHING, Blame.NOBODY, "response_elsewhere"),
    Result.OVERLOADED: Rule(Retry.OTHER_RANK, Cost.ATTEMPT_AND_BUDGET, Blame.IF_SERVED_ELSEWHERE, "overloaded"),
    Result.ERROR: Rule(Retry.OTHER_RANK, Cost.ATTEMPT_AND_BUDGET, Blame.IF_SERVED_ELSEWHERE, "error"),
    Result.UNAVAILABLE: Rule(Retry.OTHER_RANK, Cost.ATTEMPT_AND_BUDGET, Blame.IF_SERVED_OR_UNTESTED, "error"),
    Result.UNREACHABLE: Rule(Retry.OTHER_SERVER, Cost.NOTHING, Blame.RANK, "connect"),
    Result.RESET: Rule(Retry.SAME_RANK, Cost.ATTEMPT_AND_BUDGET, Blame.IF_SERVED_OR_UNTESTED, "reset"),
    Result.CUT: Rule(Retry.OTHER_RANK, Cost.ATTEMPT_AND_BUDGET, Blame.IF_SERVED_OR_UNTESTED, "reset"),
    Result.STALE: Rule(Retry.SAME_RANK, Cost.NOTHING, Blame.NOBODY, "stale_connection"),
    Result.TIMEOUT: Rule(Retry.OTHER_SERVER, Cost.ATTEMPT_AND_BUDGET, Blame.RANK, "timeout"),
    Result.RECALLED: Rule(Retry.OTHER_RANK, Cost.NOTHING, Blame.NOBODY, "timeout"),
    Result.REFUSED: Rule(Retry.OTHER_RANK, Cost.NOTHING, Blame.UNPROVEN, "refused"),
    Result.TRANSFER_FAILED: Rule(Retry.SAME_RANK, Cost.ATTEMPT_AND_BUDGET, Blame.IF_SERVED_ELSEWHERE, "transfer"),
}

_UNSENT = frozenset({Result.UNREACHABLE, Result.REFUSED})
_MAX_REFUSALS = 8
_OF_STATUS = {
    **dict.fromkeys((401, 403, 405), Result.DENIED),
    404: Result.NOT_FOUND,
    429: Result.OVERLOADED,
    **dict.fromkeys((502, 503, 504), Result.UNAVAILABLE),
}


class Usage(NamedTuple):
    """What the engine said of a request."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    events: int | None = None
    """Of a stream that told no counts: about one for each token."""

    def cached_of(self, length: int) -> float | None:
        """The cached part of a prompt of our own `length`, which differs from the engine's where it has stand-ins."""
        if self.cached_tokens is None or not self.prompt_tokens:
            return None
        return self.cached_tokens * length / self.prompt_tokens


class Outcome(Struct, gc=False):
    """What the scheduler is told of an attempt."""

    result: Result = Result.CLIENT_LEFT
    usage: Usage | None = None
    """Set if the rank answered 200, whole and with no error."""
    response_id: str | None = None
    held_s: float = 0.0
    """How long a sidecar kept the request waiting."""
    is_final: bool = False
    """The client has had some of it, so no attempt can follow."""
    was_paused: bool = False
    """The client read so slowly that the reply had to wait for it."""
    is_of_prefill: bool = False
    """A pair has ended with its prefill leg."""
    unseen_for_s: float | None = None
    """Set if the reply's end was not seen: for how much longer it may run. `result` is then only what its head told."""


def result_of_failure(status: int, *, follows_response: bool) -> Result:
    """For a status of 300 or more."""
    if status == 404 and follows_response:
        return Result.RESPONSE_ELSEWHERE
    return _OF_STATUS.get(status) or (Result.REJECTED if status < 500 else Result.ERROR)


def may_retry(results: Sequence[Result], attempts: int, *, is_repeatable: bool) -> bool:
    """After these results, of which the client has seen nothing. The scheduler then finds the place and the budget."""
    last = results[-1]
    if RULES[last].retry is Retry.NOWHERE or not (is_repeatable or last in _UNSENT):
        return False
    used = sum(RULES[result].cost is not Cost.NOTHING for result in results)
    return used < attempts and results.count(Result.REFUSED) < _MAX_REFUSALS


def says_more(later: Result, earlier: Result) -> bool:
    """Of two failures, whether the client should be told the later. An engine that tried has more to say."""

    def weight(result: Result) -> int:
        return 0 if result in _UNSENT or result is Result.STALE else 1 if result is Result.RESPONSE_ELSEWHERE else 2

    return weight(later) >= weight(earlier)
