"""Which ranks should get the next request, while some are not in full service."""

import numpy as np

from adp_policies import BoolArray
from adp_policies.loads import REQUESTS
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import State

_NEXT_TRIAL_S = 5.0


def trusted(fleet: Fleet) -> BoolArray:
    """Leaves out those that are set aside. Of an endpoint's ranks on trial, one at a time gets a request."""
    wish, recent_s = fleet.available.copy(), fleet.clock() - _NEXT_TRIAL_S
    on_trial = [rank for rank in fleet.restricted if rank.health.state is State.TRIAL]
    busy = {rank.endpoint for rank in on_trial if fleet.own[rank.index, REQUESTS] and rank.placed_s > recent_s}
    for rank in fleet.restricted:
        state = rank.health.state
        if state in (State.AVOIDED, State.EJECTED) or (state is State.TRIAL and rank.endpoint in busy):
            wish[rank.index] = False
    return wish


def eased_in(fleet: Fleet) -> BoolArray:
    """Leaves out those in slow start that carry their growing part of the others' mean load."""
    wish, warm, now_s = fleet.available.copy(), fleet.available.copy(), fleet.clock()
    warm[[rank.index for rank in fleet.restricted]] = False
    if not warm.any():
        return wish
    active = fleet.own[:, REQUESTS] + fleet.foreign[:, REQUESTS]
    mean = float(np.mean(active[warm]))
    for rank in fleet.restricted:
        health = rank.health
        if health.state is State.WARMING and now_s < health.until_s:
            ramp = (now_s - health.since_s) / (health.until_s - health.since_s)
            wish[rank.index] &= active[rank.index] < max(ramp * mean, 1)
    return wish
