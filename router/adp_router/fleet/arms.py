"""The arms of a pool: parts of its traffic that have a policy or endpoints of their own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from adp_policies import BoolArray
from adp_policies.spec import PolicySpec
from adp_router.config.arms import CONTROL
from adp_router.config.schema import PoolConfig
from adp_router.fleet.ranks import GONE, Rank


class Arm(NamedTuple):
    policy: PolicySpec
    ranks: BoolArray | None
    """Those that it uses while one of them is up, if not all."""


def lay_out_arms(config: PoolConfig, ranks: Sequence[Rank]) -> dict[str, Arm]:
    policies = {CONTROL: config.policy} | {arm.name: arm.policy or config.policy for arm in config.arms}
    if not config.arms or config.time_slices is not None:
        return {name: Arm(policy, None) for name, policy in policies.items()}
    listed = {name: arm.name for arm in config.arms for name in arm.endpoints}
    written = {entry.name for entry in config.endpoints if entry.discover is None}
    searches = sorted({entry.name for entry in config.endpoints} - written, key=len, reverse=True)

    def entry_of(name: str) -> str:
        """What an entry discovers has the entry's name before its own."""
        return name if name in written else next((one for one in searches if name.startswith(f"{one}.")), "")

    owners = [listed.get(entry_of(rank.endpoint.name), CONTROL) for rank in ranks]
    return {
        name: Arm(policy, np.array([owner == name for owner in owners], np.bool_)) for name, policy in policies.items()
    }


def owner_of(arms: Mapping[str, Arm], rank: Rank) -> str | None:
    """None where the arms have no ranks of their own, or the rank is gone."""
    if rank.index == GONE:
        return None
    return next((name for name, arm in arms.items() if arm.ranks is not None and arm.ranks[rank.index]), None)
