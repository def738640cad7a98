"""Term names: the built-in ones, and those that installed packages add through an entry point."""

from importlib.metadata import entry_points
from typing import TypeVar

from adp_policies import costs, filters, pickers
from adp_policies.settings import Settings

ENTRY_POINT_GROUP = "adp_policies.terms"

_BUILT_IN: dict[str, type[Settings]] = {
    "fair_share": filters.FairShare,
    "kv_headroom": filters.KvHeadroom,
    "load_bound": filters.LoadBound,
    "active_requests": costs.ActiveRequests,
    "active_tokens": costs.ActiveTokens,
    "context_tokens": costs.ContextTokens,
    "kv_usage": costs.KvUsage,
    "load_share": costs.LoadShare,
    "prefill_seconds": costs.PrefillSeconds,
    "prefill_times_batch": costs.PrefillTimesBatch,
    "queue_share": costs.QueueShare,
    "queued_prefill_tokens": costs.QueuedPrefillTokens,
    "resident_tokens": costs.ResidentTokens,
    "seconds": costs.Seconds,
    "uncached_share": costs.UncachedShare,
    "queue_seconds": costs.QueueSeconds,
    "uncached_tokens": costs.UncachedTokens,
    "lowest": pickers.Lowest,
    "softmax": pickers.Softmax,
    "threshold": pickers.Threshold,
}

Kind = TypeVar("Kind", bound=Settings)


def term_names(kind: type[Settings]) -> list[str]:
    """The built-in names of this kind, then every installed name, whose kind is unknown until it is imported."""
    built_in = [name for name, term in _BUILT_IN.items() if issubclass(term, kind)]
    return built_in + sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def find_term(name: str, kind: type[Kind]) -> type[Kind] | None:
    """Look a term up. An installed term wins, so that a built-in added later never changes a user's policy."""
    term: object = _BUILT_IN.get(name)
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            term = entry.load()
        except Exception as error:
            raise ValueError(f"{entry.value} cannot be imported ({error!r}); repair or remove its package") from error
    if term is None:
        return None
    if not (isinstance(term, type) and issubclass(term, kind)):
        raise ValueError(f"this term is not a {kind.__name__.lower()}; move it to its own section")
    return term
