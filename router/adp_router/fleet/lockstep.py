"""Whether a replica's ranks step together, and what that was concluded from."""

import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Basis(enum.StrEnum):
    """In the order in which they are believed."""

    CONFIGURATION = "configuration"
    ONE_RANK = "one_rank"
    ENGINE = "engine"
    SIDECAR = "sidecar"
    MODEL = "model"
    TRAFFIC = "traffic"
    TOKENIZER = "tokenizer"
    """The `config.json` beside the pool's tokenizer, which may be that of a smaller model of the family."""
    NONE = "none"


class Lockstep(NamedTuple):
    holds: bool = False
    basis: Basis = Basis.NONE

    @property
    def is_open(self) -> bool:
        """Whether traffic may yet decide it."""
        return self.basis in (Basis.TRAFFIC, Basis.TOKENIZER, Basis.NONE)


Signs = Mapping[Basis, bool]


def conclude(of_endpoints: Iterable[tuple[bool | None, Signs]], ranks: int | None = None) -> Lockstep:
    """For one replica, from each endpoint's `lockstep` key and signs. Where they differ, a yes counts."""
    found = {Basis.ONE_RANK: False} if ranks == 1 else {}
    for key, signs in of_endpoints:
        for basis, holds in (signs if key is None else {Basis.CONFIGURATION: key}).items():
            found[basis] = holds or found.get(basis, False)
    return next((Lockstep(found[basis], basis) for basis in Basis if basis in found), Lockstep())
