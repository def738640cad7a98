"""The `arms` and `time_slices` of a pool, which divide its traffic for an experiment."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

from pydantic import field_validator, model_validator

from adp_policies.settings import Location, Settings, invalid, suggest
from adp_policies.spec import PolicySpec
from adp_policies.units import Duration
from adp_router.config.values import Name

CONTROL = "control"
"""The arm of the traffic that no other takes. Every pool has it."""
MAX_ARMS = 8

_SHARE_DIGITS = 9  # so that 0.1, 0.2 and 0.7 leave nothing
_WASHOUT_SHARE = 0.2

_Problems = Iterator[tuple[Location, str]]


def refuse_empty_policy(policy: Any) -> Any:
    if policy in (None, {}):
        raise ValueError("the policy is empty; name a preset such as default, or remove this key")
    return policy


class ArmConfig(Settings):
    name: Name
    share: float | None = None
    endpoints: tuple[Name, ...] = ()
    policy: PolicySpec | None = None

    _check_policy = field_validator("policy", mode="before")(refuse_empty_policy)

    @field_validator("share", mode="before")
    @classmethod
    def _check_share(cls, share: Any) -> Any:
        try:
            if share is None or (not isinstance(share, bool) and 0 <= float(share) <= 1):
                return share
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError("expected a number from 0 to 1; write 0.05 for 5%")


class TimeSlicesConfig(Settings):
    length: Duration
    washout: Duration | None = None

    @property
    def washout_s(self) -> float:
        return _WASHOUT_SHARE * self.length if self.washout is None else self.washout

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.length < 1:
            raise invalid((("length",), "too short; use at least 1s, and several times as long as a request takes"))
        if self.washout_s >= self.length:
            raise invalid((("washout",), "this leaves nothing of a slice to measure; make it shorter than length"))
        return self


class _Endpoint(Protocol):
    """What is read of `EndpointConfig`, whose module imports this one."""

    @property
    def name(self) -> str: ...
    @property
    def replica(self) -> str | None: ...
    @property
    def is_named(self) -> bool: ...
    @property
    def discover(self) -> object: ...


def control_share(arms: Sequence[ArmConfig]) -> float:
    return round(1 - sum(arm.share or 0 for arm in arms), _SHARE_DIGITS) + 0.0  # never -0.0


def check_arms(arms: Sequence[ArmConfig], slices: TimeSlicesConfig | None, endpoints: Sequence[_Endpoint]) -> None:
    problems = [*_check_names(arms), *(_check_shares(arms) if slices is None else _check_slices(arms))]
    if arms and slices is None and endpoints and not problems:  # an empty pool is filled by the admin API
        problems += list(_check_members(arms, endpoints)) or _check_rest(arms, endpoints)
    if problems:
        raise invalid(*problems)


def _check_names(arms: Sequence[ArmConfig]) -> _Problems:
    for at, arm in enumerate(arms):
        if arm.name == CONTROL:
            yield ("arms", at, "name"), "this names the traffic that is in no arm; choose another name"
        elif any(arm.name == earlier.name for earlier in arms[:at]):
            yield ("arms", at, "name"), "another arm of this pool has the same name; give each its own name"


def _check_slices(arms: Sequence[ArmConfig]) -> _Problems:
    if not arms:
        yield ("time_slices",), "there is nothing to take turns; add arms: [{name: trial, policy: round-robin}]"
    for at, arm in enumerate(arms):
        if arm.share is not None:
            yield ("arms", at, "share"), "with time_slices, the arms take equal turns; remove this key"
        if arm.endpoints:
            yield ("arms", at, "endpoints"), "with time_slices, each arm has all endpoints in turn; remove this key"


def _check_shares(arms: Sequence[ArmConfig]) -> _Problems:
    for at, arm in enumerate(arms):
        if "endpoints" not in arm.model_fields_set:
            fix = "give it endpoints of its own, or let the arms take turns with the pool's time_slices"
            yield ("arms", at), f"arms that share ranks would slow each other; {fix}"
        elif arm.share is None:
            yield ("arms", at), "its part of the traffic is missing; add one like share: 0.05"
    if (rest := control_share(arms)) < 0:
        yield ("arms",), f"the shares add up to {1 - rest:g}; lower them to at most 1 in all"


def _check_members(arms: Sequence[ArmConfig], endpoints: Sequence[_Endpoint]) -> _Problems:
    named, taken = {endpoint.name: endpoint for endpoint in endpoints}, set()
    for at, arm in enumerate(arms):
        for number, name in enumerate(arm.endpoints):
            location, endpoint = ("arms", at, "endpoints", number), named.get(name)
            if endpoint is None:
                yield location, f"the pool has no entry of this name; {suggest(name, named)}"
            elif name in taken:
                yield location, "this endpoint is in an arm already; list it once"
            elif endpoint.discover is not None and not endpoint.is_named:
                yield location, "what this entry discovers cannot be told from the rest; give it a name, and use that"
            elif others := [
                one.name
                for one in endpoints
                if (one.replica or one.name) == (endpoint.replica or name) and one.name not in arm.endpoints
            ]:
                yield location, f"this is only a part of its replica, which fails as one; add {', '.join(others)}"
            taken.add(name)


def _check_rest(arms: Sequence[ArmConfig], endpoints: Sequence[_Endpoint]) -> _Problems:
    if (rest := control_share(arms)) and sum(len(arm.endpoints) for arm in arms) == len(endpoints):
        fix = "leave an endpoint out of the arms, or let the shares add up to 1"
        yield ("arms",), f"no endpoint is left for the other {rest:g} of the traffic; {fix}"
