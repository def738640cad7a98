"""The endpoints and ranks that an operator has taken out of service."""

from collections.abc import Mapping

from adp_policies.settings import Settings
from adp_router.fleet.ranks import Endpoint, Rank


class Drain(Settings):
    """It ends when another server takes the endpoint's name."""

    url: str
    incarnation: str = ""
    ranks: tuple[int, ...] | None = None
    """None for all, also those that the endpoint has yet to show."""

    def is_of(self, endpoint: Endpoint) -> bool:
        return (self.url, self.incarnation) == (endpoint.config.url, endpoint.incarnation)


Drains = Mapping[str, Drain]
"""By the endpoint's name."""


def covers(drains: Drains, rank: Rank) -> bool:
    drain = drains.get(rank.endpoint.name)
    return drain is not None and drain.is_of(rank.endpoint) and (drain.ranks is None or rank.number in drain.ranks)


def changed(drains: Drains, endpoint: Endpoint, number: int | None, *, is_drained: bool) -> dict[str, Drain]:
    """With one rank of the endpoint drained or resumed, or with all of them."""
    ranks = None
    if number is not None:
        if covers(drains, endpoint.ranks[number]) == is_drained:
            return dict(drains)
        ranks = tuple(rank.number for rank in endpoint.ranks if covers(drains, rank) != (rank.number == number))
    others = {name: drain for name, drain in drains.items() if name != endpoint.name}
    if not (ranks or is_drained):
        return others
    return others | {endpoint.name: Drain(url=endpoint.config.url, incarnation=endpoint.incarnation, ranks=ranks)}
