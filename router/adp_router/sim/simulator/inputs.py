"""Fleets and policies, each by name or from a file. Both raise `ConfigError`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from adp_policies.settings import Settings, explain, suggest
from adp_policies.spec import PolicySpec, preset_names
from adp_router.config.document import ConfigError, Document, Problem
from adp_router.config.schema import MAX_RANKS
from adp_router.sim.model import FLEETS, FleetSpec

Section = TypeVar("Section", bound=Settings)


def load_fleet(name: str, *, lockstep: bool = False, ranks: int | None = None) -> FleetSpec:
    fleet = FLEETS.get(name) or _read("--fleet", name, FLEETS, FleetSpec)
    changes: dict[str, Any] = {"lockstep": fleet.lockstep or lockstep, "ranks": ranks or fleet.ranks}
    if fleet.replicas * changes["ranks"] > MAX_RANKS:
        raise ConfigError(Problem(name, None, (), f"there are too many ranks; use at most {MAX_RANKS} in all"))
    return fleet.model_copy(update=changes)


def load_policy(name: str) -> PolicySpec:
    if name in preset_names():
        return PolicySpec.model_validate(name)
    return _read("--policy", name, preset_names(), PolicySpec)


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
