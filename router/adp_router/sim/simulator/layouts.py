"""One fleet in other shapes: larger, smaller, or with its ranks dealt differently between prefill and decode."""

from adp_router.sim.model import FleetSpec, PrefillSpec

_MAX_SPLITS = 7
_MANY_REPLICAS = 4


def describe(fleet: FleetSpec) -> str:
    """Such as `8`, `2 x 4`, or `3 prefill + 5 decode`."""
    if fleet.prefill is None:
        return _count(fleet)
    return f"{_count(fleet.prefill)} prefill + {_count(fleet)} decode"


def width(fleet: FleetSpec) -> int:
    """The ranks of its largest replica."""
    return fleet.ranks if fleet.prefill is None else max(fleet.ranks, fleet.prefill.ranks)


def with_width(fleet: FleetSpec, ranks: int) -> FleetSpec:
    """It keeps its replicas, and its roles keep their proportion as nearly as whole ranks can."""

    def scaled(part: FleetSpec | PrefillSpec) -> dict[str, int]:
        return {"ranks": max(round(part.ranks * ranks / width(fleet)), 1)}

    prefill = fleet.prefill and fleet.prefill.model_copy(update=scaled(fleet.prefill))
    return fleet.model_copy(update={**scaled(fleet), "prefill": prefill})


def split_ranks(fleet: FleetSpec, prefill_ranks: int) -> FleetSpec:
    """So many ranks of each replica become a prefill replica."""
    prefill = PrefillSpec(replicas=fleet.replicas, ranks=prefill_ranks)
    return fleet.model_copy(update={"ranks": fleet.ranks - prefill_ranks, "prefill": prefill})


def unsplit(fleet: FleetSpec) -> list[FleetSpec]:
    """The ways to give its ranks no roles: the same replicas, or each joined with one of the other role."""
    if (prefill := fleet.prefill) is None:
        return [fleet]
    changes = []
    if prefill.ranks == fleet.ranks:
        changes.append({"replicas": fleet.replicas + prefill.replicas})
    if prefill.replicas == fleet.replicas:
        changes.append({"ranks": fleet.ranks + prefill.ranks})
    return [fleet.model_copy(update={**change, "prefill": None}) for change in changes]


def splits(fleet: FleetSpec) -> list[FleetSpec]:
    """Evenly spaced, with the fewest prefill ranks first. The fleet's own is among them.

    Many replicas are dealt whole, and a few are each cut in two.
    """
    wholes = unsplit(fleet)
    whole = wholes[0] if wholes[0].replicas >= _MANY_REPLICAS else wholes[-1]
    if whole.replicas >= _MANY_REPLICAS or whole.ranks == 1:
        found = [_split_replicas(whole, count) for count in _spaced(whole.replicas)]
    else:
        found = [split_ranks(whole, count) for count in _spaced(whole.ranks)]
    if fleet.prefill is not None and describe(fleet) not in map(describe, found):
        found.append(fleet)
    return sorted(found, key=lambda one: one.prefill_ranks)


def _split_replicas(fleet: FleetSpec, prefill_replicas: int) -> FleetSpec:
    prefill = PrefillSpec(replicas=prefill_replicas, ranks=fleet.ranks)
    return fleet.model_copy(update={"replicas": fleet.replicas - prefill_replicas, "prefill": prefill})


def _spaced(total: int) -> list[int]:
    parts = min(total, _MAX_SPLITS + 1)
    return [round(total * at / parts) for at in range(1, parts)]


def _count(part: FleetSpec | PrefillSpec) -> str:
    return f"{part.replicas} x {part.ranks}" if part.replicas > 1 else str(part.ranks)
