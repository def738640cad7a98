"""Where a request may go, before any policy is asked: by its pin, adapter and salt, and by what has been tried."""

from collections.abc import Callable

from adp_router.config.salts import is_barred
from adp_router.dispatch.jobs import Job
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import GONE, Endpoint, Rank
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import PlacementRequest


def find_rank(fleet: Fleet, pin: str) -> Rank:
    if pin in fleet.ids:
        return fleet.ranks[fleet.ids.index(pin)]
    if pin.isascii() and pin.isdecimal() and len(pin) < 10 and int(pin) < len(fleet.ranks):
        return fleet.ranks[int(pin)]
    if not fleet.ranks:
        raise _nowhere()
    message = f"There is no such rank. Give a number below {len(fleet.ranks)}, or an id such as {fleet.ids[0]}."
    raise RefusedError(400, "unknown_rank", message)


def target(fleet: Fleet, job: Job, ask: PlacementRequest, home: Rank | None) -> None:
    """Set the job's pin and endpoints. `home` stores the response that it follows."""
    if ask.previous_response is not None:  # the response matters more than any choice of rank
        job.strict = False
        if home is not None and home.index != GONE and home in fleet.ranks and fleet.available[home.index]:
            job.pin, job.strict = (home, True) if home.id not in ask.tried else (None, False)
    endpoints = fleet.endpoints
    if ask.barred_engines:
        endpoints = _isolating(fleet, ask.barred_engines, job.pin if job.strict else None)
    adapter = ask.prompt.scope.adapter
    if adapter is not None and adapter not in fleet.config.adapters:
        endpoints = [endpoint for endpoint in endpoints if endpoint.adapters.get(adapter)] or endpoints
        if ask.choice is not None and job.pin is not None and job.pin.endpoint not in endpoints:
            job.pin, job.strict = None, False  # a front knows which sidecar has an adapter, but not which of its ranks
    if ask.tried:
        endpoints = _for_retry(fleet, job, ask, endpoints)
    if endpoints is not fleet.endpoints:
        job.endpoints = frozenset(endpoints)


def _isolating(fleet: Fleet, barred_engines: frozenset[str], pin: Rank | None) -> list[Endpoint]:
    def isolates(endpoint: Endpoint) -> bool:
        if endpoint.config.engine == "adp-router":  # it knows its engines' releases, and refuses by itself
            return fleet.config.dialect not in barred_engines
        return not is_barred(endpoint.config.engine, endpoint.version, barred_engines)

    endpoints = [endpoint for endpoint in fleet.endpoints if isolates(endpoint)]
    if len(endpoints) == len(fleet.endpoints):
        return fleet.endpoints
    if not endpoints or (pin is not None and pin.endpoint not in endpoints):
        message = "No engine of this model keeps tenants' caches apart on this route. See tenants.allow_unsalted."
        raise RefusedError(403, "isolation_unavailable", message)
    return endpoints


def _for_retry(fleet: Fleet, job: Job, ask: PlacementRequest, endpoints: list[Endpoint]) -> list[Endpoint]:
    """Another replica, else another rank, else the same one if only its connection broke."""
    tried = [rank for rank in fleet.ranks if rank.id in ask.tried]
    if job.strict and job.pin in tried:
        if ask.retry != "reset":
            raise _nowhere()
        return endpoints
    if job.pin in tried:
        job.pin = None
    replicas, asked = {rank.endpoint.replica for rank in tried}, {rank.endpoint for rank in tried}
    elsewhere = _usable(fleet, endpoints, lambda rank: rank.endpoint.replica not in replicas)
    elsewhere = elsewhere or _usable(fleet, endpoints, lambda rank: rank.endpoint not in asked)
    if elsewhere:
        return elsewhere
    if ask.retry in ("connect", "timeout", "response_elsewhere"):  # these concern a whole endpoint
        raise _nowhere()
    untried = [rank for endpoint in endpoints for rank in endpoint.ranks if rank not in tried]
    if usable := [rank for rank in untried if fleet.available[rank.index]]:
        job.pin = min(usable, key=lambda rank: int(fleet.own[rank.index, 0]))
    elif ask.retry != "reset" or len(ask.tried) > len(tried):
        raise _nowhere()
    return endpoints


def _usable(fleet: Fleet, endpoints: list[Endpoint], suits: Callable[[Rank], bool]) -> list[Endpoint]:
    return [
        endpoint
        for endpoint in endpoints
        if any(fleet.available[rank.index] and suits(rank) for rank in endpoint.ranks)
    ]


def _nowhere() -> RefusedError:
    return RefusedError(503, "no_healthy_rank", "No rank that could serve the request is healthy.")
