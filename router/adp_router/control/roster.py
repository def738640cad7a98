"""What the admin API has changed, and the configuration that results. No I/O."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field

from adp_policies.settings import Settings
from adp_router.config.arms import CONTROL
from adp_router.config.schema import PICKER_CANNOT_PAIR, Config, EndpointConfig, PoolConfig
from adp_router.fleet.drains import Drain

VERSION = 1


class ConflictError(Exception):
    """A pool cannot have its endpoints together. The text reads "what is wrong; how to fix it"."""


class Change(Settings):
    """Of the endpoint of one name."""

    keys: dict[str, Any] | None = Field(None, repr=False)
    """As they were sent. None if it was removed."""
    arm: str | None = None
    replaces: str | None = None
    """The URL that the file had under this name."""

    def entry(self, name: str) -> EndpointConfig | None:
        """None if it was removed. Raises `ValidationError`."""
        return None if self.keys is None else EndpointConfig.model_validate(self.keys | {"name": name})

    def stands(self, written: EndpointConfig | None) -> bool:
        """Whoever edits the file's URL afterwards has the last word."""
        if written is None:
            return self.keys is not None
        return written.url == self.replaces and written.discover is None


class PoolRoster(Settings):
    changes: dict[str, Change] = Field(default_factory=dict)
    drains: dict[str, Drain] = Field(default_factory=dict)
    is_paused: bool = False


class Roster(Settings):
    """This is also the state file. It keeps the pools that the configuration has lost, as that may be a slip."""

    format: Literal["adp-state"] = "adp-state"
    version: int = VERSION
    pools: dict[str, PoolRoster] = Field(default_factory=dict)

    def of(self, pool: str) -> PoolRoster:
        return self.pools.get(pool) or PoolRoster()

    def with_pool(self, pool: str, **fields: object) -> Self:
        pools = self.pools | {pool: self.of(pool).model_copy(update=fields)}
        return self.model_copy(update={"pools": {name: one for name, one in pools.items() if one != PoolRoster()}})

    def laid_over(self, written: Config) -> tuple[Self, Config]:
        """Gives itself too, less what no longer holds. Raises `ConflictError`."""
        roster, pools = self, []
        for pool in written.pools:
            own, entries = self.of(pool.name), {entry.name: entry for entry in pool.endpoints}
            arms = (None, CONTROL, *(arm.name for arm in pool.arms))  # a later arm of the same name is another
            changes = {
                name: change if change.arm in arms else change.model_copy(update={"arm": None})
                for name, change in own.changes.items()
                if change.stands(entries.get(name))
            }
            pools.append(_changed(pool, changes) if changes else pool)
            if written.extproc is not None and pools[-1].declares_split:
                raise ConflictError(PICKER_CANNOT_PAIR)
            roster = roster.with_pool(pool.name, changes=changes)
        return roster, written.model_copy(update={"pools": tuple(pools)})


def _changed(pool: PoolConfig, changes: dict[str, Change]) -> PoolConfig:
    entries: dict[str, EndpointConfig | None] = {entry.name: entry for entry in pool.endpoints}
    entries |= {name: change.entry(name) for name, change in changes.items()}
    arm_of = {name: arm.name for arm in pool.arms for name in arm.endpoints}
    if pool.time_slices is None:
        arm_of |= {name: change.arm for name, change in changes.items() if change.arm is not None}
    members = {arm.name: tuple(name for name, its in arm_of.items() if its == arm.name) for arm in pool.arms}
    arms = tuple(arm.model_copy(update={"endpoints": members[arm.name]}) for arm in pool.arms)
    pool = pool.model_copy(update={"endpoints": tuple(filter(None, entries.values())), "arms": arms})
    for problem in _conflicts(pool):
        raise ConflictError(problem)
    return pool


def _conflicts(pool: PoolConfig) -> Iterator[str]:
    for location, advice in pool.role_problems():
        yield f"endpoint {pool.endpoints[int(location[1])].name}: {advice}" if location[0] == "endpoints" else advice
    arm_of = {name: arm.name for arm in pool.arms for name in arm.endpoints}
    arm_of_replica: dict[str, str] = {}
    for entry in pool.endpoints:
        replica, arm = entry.replica or entry.name, arm_of.get(entry.name, CONTROL)
        if arm_of_replica.setdefault(replica, arm) != arm:
            yield f"replica {replica} would be in two arms, though it fails as one; give its endpoints the same arm"
