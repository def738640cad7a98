"""A replica's ranks, with no I/O and no clock. The emulator serves this model, and the simulator drives it."""

from adp_router.sim.model.fleets import FLEETS
from adp_router.sim.model.jobs import Beside, Change, Cleared, Evicted, Job, Load, StepReport, Stored
from adp_router.sim.model.replica import Replica
from adp_router.sim.model.spec import FleetSpec, PrefillSpec, ReuseSpec, StepCosts

__all__ = [
    "FLEETS",
    "Beside",
    "Change",
    "Cleared",
    "Evicted",
    "FleetSpec",
    "Job",
    "Load",
    "PrefillSpec",
    "Replica",
    "ReuseSpec",
    "StepCosts",
    "StepReport",
    "Stored",
]
