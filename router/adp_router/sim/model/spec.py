"""What a modelled fleet is made of. The default constants are plausible; none was measured on a GPU."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from adp_policies.settings import Settings, invalid
from adp_policies.units import parse_quantity
from adp_router.config.schema import MAX_RANKS
from adp_router.config.transfer import ProtocolName, Role

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}


def _parse_cost(value: object) -> float:
    return parse_quantity(value, _SECONDS, "40us")


Cost = Annotated[float, BeforeValidator(_parse_cost)]


class StepCosts(Settings):
    """The time of one step on a rank of speed 1:

    step + decode_request * decoding requests + decode_context_token * the tokens of their contexts
         + for each prefill chunk of k tokens at position p: k * (prefill_token + prefill_context_token * (p + k/2))
         + for each prompt that begins: prompt + prompt_token * its tokens, whether cached or not
    """

    step: Cost = Field(12e-3, gt=0)
    decode_request: Cost = 0.1e-3
    decode_context_token: Cost = 30e-9
    prefill_token: Cost = 40e-6
    prefill_context_token: Cost = 1e-9
    prompt: Cost = 0.0
    prompt_token: Cost = 0.0
    cpu_load_token: Cost = 5e-6
    disk_load_token: Cost = 25e-6


class AdmissionCosts(Settings):
    """A replica's one API process reads requests in turn, so those sent together do not reach their ranks together."""

    request: Cost = 0.0
    token: Cost = 0.0


class ReuseSpec(Settings):
    """What each rank has beside its prefix cache."""

    states: int = Field(0, ge=0)
    """It runs a hybrid model, with room for this many recurrent states."""
    cpu_blocks: int = Field(0, ge=0)
    disk_blocks: int = Field(0, ge=0)
    layer_blocks: int = Field(0, ge=0)
    """Blocks that it keeps for the first `layer_share` of its layers."""
    layer_share: float = Field(0.5, gt=0, lt=1)
    blend_blocks: int = Field(0, ge=0)
    """Blocks that it can reuse at any offset."""

    @model_validator(mode="after")
    def _check_states(self) -> Self:
        if self.states and (self.cpu_blocks or self.disk_blocks or self.layer_blocks or self.blend_blocks):
            raise invalid((("states",), "a hybrid rank is modelled with no other store; remove this key or the others"))
        return self


class PrefillSpec(Settings):
    """Replicas that only prefill. They are like the fleet's own, which then decode."""

    replicas: int = Field(1, ge=1, le=MAX_RANKS)
    ranks: int = Field(8, ge=1, le=MAX_RANKS)


class TransferSpec(Settings):
    """A decode rank fetches one prompt at a time: the tokens that it does not hold."""

    protocol: ProtocolName = "nixl"
    conditional: bool = True
    """The pool's key of this name, for the simulator's router."""
    request: Cost = 5e-3
    token: Cost = 1.5e-6
    """DeepSeek-V3's 70 KB a token, over a link of 400 Gbit/s."""


class FleetSpec(Settings):
    """Identical replicas, and perhaps others that prefill for them. The defaults are the reference fleet."""

    replicas: int = Field(1, ge=1, le=MAX_RANKS)
    ranks: int = Field(8, ge=1, le=MAX_RANKS)
    lockstep: bool = False
    expert_share: float = Field(0.0, ge=0, le=1)
    """In lockstep, this part of `prefill_token` and `decode_request` is the experts', and all ranks share it evenly."""
    speeds: tuple[Annotated[float, Field(gt=0)], ...] = Field((1.0,), min_length=1)
    """Divides a rank's step time. The list repeats over the ranks."""
    block_size: int = Field(512, ge=1)
    cache_blocks: int = Field(2000, ge=1)
    step_tokens: int = Field(8192, ge=1)
    """A rank's budget for one step. Each decoding request takes one token, and prefills share the rest."""
    max_running: int | None = Field(None, ge=1)
    costs: StepCosts = StepCosts()
    admission: AdmissionCosts = AdmissionCosts()
    pin_running: bool = False
    """Running requests take their memory from the cache. They wait for room, and the newest is preempted for it."""
    align_steps: int = Field(0, ge=0)
    """In lockstep, the engine delays prefills by up to this many steps, until every rank has one."""
    reuse: ReuseSpec | None = None
    max_probes: int = Field(32, ge=7)
    """The pool's key of this name, for the simulator's router."""
    prefill: PrefillSpec | None = None
    transfer: TransferSpec = TransferSpec()

    @property
    def prefill_ranks(self) -> int:
        return 0 if self.prefill is None else self.prefill.replicas * self.prefill.ranks

    @property
    def all_ranks(self) -> int:
        return self.prefill_ranks + self.replicas * self.ranks

    def members(self) -> list[tuple[Role, "FleetSpec"]]:
        """Each replica with its role, those that prefill first."""
        own = self.model_copy(update={"replicas": 1, "prefill": None})
        if self.prefill is None:
            return [("both", own)] * self.replicas
        prefill: tuple[Role, FleetSpec] = "prefill", own.model_copy(update={"ranks": self.prefill.ranks})
        decode: tuple[Role, FleetSpec] = "decode", own
        return [prefill] * self.prefill.replicas + [decode] * self.replicas

    @model_validator(mode="after")
    def _check_speeds(self) -> Self:
        if len(self.speeds) > self.ranks:
            raise invalid((("speeds",), f"there are more speeds than ranks; give at most {self.ranks}"))
        return self
