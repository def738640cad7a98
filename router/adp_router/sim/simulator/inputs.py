"""Fleets, policies and traffic, each by name or from a file. All raise `ConfigError`."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from adp_policies.settings import Settings, explain, suggest
from adp_policies.spec import PolicySpec, preset_names
from adp_router.config.document import ConfigError, Document, Problem
from adp_router.config.schema import MAX_RANKS
from adp_router.sim.model import FLEETS, FleetSpec
from adp_router.sim.simulator import layouts
from adp_router.sim.simulator.offers import Traffic
from adp_router.sim.simulator.traces import read_traces
from adp_router.sim.simulator.workloads import WORKLOADS, generate

Section = TypeVar("Section", bound=Settings)

_REQUESTS = 1000


def load_fleet(
    name: str, *, lockstep: bool = False, ranks: int | None = None, prefill_ranks: int | None = None
) -> FleetSpec:
    fleet = FLEETS.get(name) or _read("--fleet", name, FLEETS, FleetSpec)
    changes: dict[str, Any] = {"lockstep": fleet.lockstep or lockstep, "ranks": ranks or fleet.ranks}
    fleet = fleet.model_copy(update=changes)
    if fleet.all_ranks > MAX_RANKS:
        raise ConfigError(Problem(name, None, (), f"there are too many ranks; use at most {MAX_RANKS} in all"))
    if prefill_ranks is None:
        return fleet
    if fleet.prefill is not None:
        problem = f"{name} is split already; change its key prefill, or remove that key"
    elif prefill_ranks >= fleet.ranks:
        problem = f"a replica has {fleet.ranks} rank(s), and one must be left to decode; use fewer, or raise --ranks"
    else:
        return layouts.split_ranks(fleet, prefill_ranks)
    raise ConfigError(Problem("--prefill-ranks", None, (), problem))


def check_splits(fleet: FleetSpec) -> None:
    if fleet.all_ranks == 1:
        problem = "one rank cannot be split; raise --ranks"
    elif not layouts.unsplit(fleet):
        problem = (
            f"{layouts.describe(fleet)} ranks make no fleet of equal replicas; "
            "give both roles the same replicas or the same ranks, or remove the key prefill"
        )
    else:
        return
    raise ConfigError(Problem("--splits", None, (), problem))


def load_policy(name: str) -> PolicySpec:
    if name in preset_names():
        return PolicySpec.model_validate(name)
    return _read("--policy", name, preset_names(), PolicySpec)


def load_workload(name: str, requests: int | None, block_size: int, seed: int, for_users: bool) -> Traffic:
    """Unless `requests` fixes its length, a run is made as long as it needs to be."""
    if name not in WORKLOADS:
        raise ConfigError(Problem("--workload", None, (), f"there is no {name}; {suggest(name, WORKLOADS)}"))
    first = partial(generate, name, block_size=block_size, seed=seed, for_users=for_users)
    if requests:
        return Traffic(name, first(requests), "Raise --requests, or leave it out.")
    return Traffic(name, first(_REQUESTS), "Ask for more with --requests.", first)


def load_traces(
    paths: Sequence[Path], requests: int | None, block_size: int, id_tokens: int
) -> tuple[Traffic, list[str]]:
    """Also gives what had to be assumed."""
    arrivals, notes = read_traces(paths, block_size, id_tokens)
    remedy = "Raise --requests, or leave it out." if requests and requests < len(arrivals) else "Use a longer trace."
    return Traffic(" and ".join(map(str, paths)), arrivals[:requests], remedy), notes


def _read(option: str, name: str, names: Collection[str], section: type[Section]) -> Section:
    path = Path(name)
    if not (path.suffix or "/" in name or path.is_file()):
        raise ConfigError(Problem(option, None, (), f"{name} is no built-in name and no file; {suggest(name, names)}"))
    document = Document.read(path)
    if not document.data:
        raise ConfigError(document.problem((), f"the file is empty; {suggest('', section.model_fields)}"))
    try:
        return section.model_validate(document.data)
    except ValidationError as error:
        raise ConfigError(*(document.problem(*problem) for problem in explain(error, section))) from None
