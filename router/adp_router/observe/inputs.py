"""Where what is known of each rank came from, and when. Times are by the monotonic clock, as they are of real I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from adp_router.engines.feed import Feed
from adp_router.fleet.feeds import Feeds
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import Health, State
from adp_router.fleet.ranks import Rank

_UNHEARD = ("no_answer", "not_asked")


class RankInputs(NamedTuple):
    cache_source: str
    cache_heard_s: float | None
    cache_doubt: str | None
    load_source: str
    load_read_s: float | None
    outage: str | None = None
    """Why the rank takes no requests."""

    def describe(
        self, now_s: float, probe_age_s: float | None, *, is_unanswered: bool, is_listed: bool, drifts: bool
    ) -> dict[str, object]:
        """`is_listed` is false if the request had a shortlist, and the rank's endpoint was not on it."""
        doubt = "no_answer" if is_unanswered else self.cache_doubt
        if drifts and self.cache_source != "learned" and doubt not in _UNHEARD:
            doubt = "drift"
        if self.cache_source == "probe" and not is_listed:
            doubt = "not_asked"

        def age_s(source: str, since_s: float | None) -> float | None:
            if source == "probe":
                return None if doubt in _UNHEARD or probe_age_s is None else round(probe_age_s, 6)
            return None if since_s is None else round(max(now_s - since_s, 0), 3)

        return {
            "cache": {
                "source": self.cache_source,
                "age_s": age_s(self.cache_source, self.cache_heard_s),
                "doubt": doubt,
            },
            "load": {"source": self.load_source, "age_s": age_s(self.load_source, self.load_read_s)},
        }


def read_inputs(fleet: Fleet, feeds: Feeds) -> list[RankInputs]:
    """One for each rank, in the fleet's order."""
    available = fleet.available.tolist()

    def of_rank(rank: Rank) -> RankInputs:
        feed, read_s = feeds.of_rank.get(rank), rank.endpoint.load_read_s
        heard_s = None if feed is None else feed.heard_s
        outage = None if available[rank.index] else _outage(rank.health)
        return RankInputs(rank.source, heard_s, _doubt(rank, feed), load_source(rank), read_s, outage)

    return [of_rank(rank) for rank in fleet.ranks]


def load_source(rank: Rank) -> str:
    endpoint = rank.endpoint
    return "probe" if endpoint.probe_reports_load else "leases" if endpoint.load_read_s is None else "scraped"


def realigned(inputs: list[RankInputs], ids: Sequence[str], wanted_ids: Sequence[str]) -> list[RankInputs]:
    of_id = dict(zip(ids, inputs, strict=True))
    return [of_id.get(name, RankInputs("unknown", None, None, "unknown", None)) for name in wanted_ids]


def _outage(health: Health) -> str | None:
    return health.reason if health.state is State.DOWN else health.state


def _doubt(rank: Rank, feed: Feed | None) -> str | None:
    if rank.source == "probe" and not rank.endpoint.healthy:
        return "not_asked"
    if feed is not None and not feed.is_connected:
        return "disconnected"
    return "partial" if rank.mirror is not None and rank.mirror.partial else None
