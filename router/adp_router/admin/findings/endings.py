"""The requests of the last minute that did not end well, or only by a detour."""

from collections import Counter
from collections.abc import Iterator

from adp_router.observe.history import Ending

_MAX_SENTENCES = 12
_NOTABLE = 0.01
_MOST = 0.5  # clients make mistakes and hang up all the time
_LEAST_OF_CLIENTS = 5
_FAULTS_OF_PAIRS = ("no_prefill", "no_decode", "no_transfer", "transfer_failed")


def sentences(endings: Counter[Ending]) -> Iterator[str]:
    totals: Counter[str] = Counter()
    troubles: Counter[tuple[str, str, bool]] = Counter()
    for ending, count in endings.items():
        totals[ending.pool] += count
        if trouble := _trouble(ending):
            troubles[ending.pool, trouble, ending.fate in ("rejected", "left")] += count
    for (pool, trouble, is_clients), count in troubles.most_common(_MAX_SENTENCES):
        total = totals[pool] if pool else totals.total()  # it was turned away before its pool was known
        if count >= (max(_MOST * total, _LEAST_OF_CLIENTS) if is_clients else _NOTABLE * total):
            yield f"In the last minute, {count:,} of {total:,} requests{pool and f' to pool {pool}'} {trouble}."


def _trouble(ending: Ending) -> str | None:
    source = ending.error or ("from the engine" if ending.ended_by == "complete" else f"ended by {ending.ended_by}")
    match ending.fate:
        case "refused" | "rejected":
            return f"were {ending.fate} with {ending.status} ({source})"
        case "failed":
            return f"failed with {ending.status} ({source})" if ending.status >= 400 else f"broke off ({source})"
        case "left":
            return "were left by their clients"
    if ending.unpaired in _FAULTS_OF_PAIRS:
        return f"ran whole, and not as a pair ({ending.unpaired})"
    return "were served only after a retry" if ending.was_retried else None
