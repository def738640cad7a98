"""Where a request may go, before any policy is asked: by its pin, adapter and salt, and by what has failed."""

from collections import Counter
from collections.abc import Sequence

from adp_router.cache.keys import Prompt
from adp_router.config.releases import ignores_pin
from adp_router.config.salts import drops_salt, is_barred
from adp_router.dispatch.jobs import Job
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Endpoint, Rank, Server
from adp_router.fleet.roles import Split, bootstrap_of
from adp_router.health.outliers import Failure, OutlierDetector
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import FrontChoice, Gateway, Pairing, PlacementRequest
from adp_router.messages.results import RULES, Result, Retry
from adp_router.peer import legacy

_TRANSFERS_TO_TRY = 2


def pinned_rank(fleet: Fleet, pin: str) -> Rank:
    if pin in fleet.ids:
        return fleet.ranks[fleet.ids.index(pin)]
    if pin.isascii() and pin.isdecimal() and len(pin) < 10 and int(pin) < len(fleet.ranks):
        return fleet.ranks[int(pin)]
    if not fleet.ranks:
        raise nowhere()
    message = f"There is no such rank. Give a number below {len(fleet.ranks)}, or an id such as {fleet.ids[0]}."
    raise RefusedError(400, "unknown_rank", message)


def chosen_rank(fleet: Fleet, choice: FrontChoice) -> Rank:
    """The front may know this router from before a reload or a restart."""
    if choice.rank_id is None and choice.position < len(fleet.ranks):
        return fleet.ranks[choice.position]
    if choice.rank_id in fleet.ids:
        return fleet.ranks[fleet.ids.index(choice.rank_id)]
    raise RefusedError(503, "no_healthy_rank", "The chosen rank is not here.")


def as_cached(fleet: Fleet, prompt: Prompt, route: str) -> Prompt:
    """The prompt in the scope where the engines will put it."""
    if (
        prompt.scope.salt is None
        or not fleet.servers
        or not all(drops_salt(one.engine, one.version, route) for one in fleet.servers)
    ):
        return prompt
    return Prompt(prompt.scope._replace(salt=None), prompt.tokens, prompt.length, prompt.known, prompt.last_token)


def allow_pair(fleet: Fleet, split: Split, job: Job, request: PlacementRequest, failed_transfers: int) -> None:
    """Raises `RefusedError` for a request that no rank of the pool could ever serve."""
    if request.protocol != split.name:
        raise RefusedError(503, "reloading", "The pool's roles changed while the request came in. Try again.")
    if not job.generates:
        return
    if request.obstacle is not None:
        if not split.stand_ins.any() and (split.prefills | split.decodes).any():
            message = (
                f"This model's servers split prefill from decode, and cannot serve a request with {request.obstacle}."
            )
            raise RefusedError(400, "cannot_split", message)
        job.unpaired = "unsplittable"
    elif failed_transfers >= _TRANSFERS_TO_TRY and split.stand_ins.any():
        job.unpaired = "transfer_failed"
    elif split.protocol.names_rank and any(_may_stray(server, job.route) for server in fleet.servers):
        job.unpaired = "unsplittable"
    else:
        job.may_pair = True


def pairing_of(split: Split, rank: Rank) -> Pairing:
    siblings = [one.engine_number + 1 for one in (rank, *rank.endpoint.ranks) if one.server is rank.server]
    ranks = max(rank.server.rank_count or 0, *siblings)
    lease_s = split.config.lease or split.protocol.lease_s
    return Pairing(split.name, *bootstrap_of(rank), rank.engine_number, ranks, lease_s, split.config.auth_key)


def target(
    fleet: Fleet,
    outliers: OutlierDetector,
    job: Job,
    request: PlacementRequest,
    home: Rank | None,
    failures: Sequence[Failure],
) -> None:
    """Set the job's pin and ranks. `home` stores the response that it follows."""
    scope = request.prompt.scope
    is_plain = request.previous_response is None and request.gateway is None and scope.adapter is None
    if is_plain and not (failures or request.barred_engines or outliers.missing) and fleet.entries is None:
        return
    may_choose = request.choice is None or legacy.leaves_choices(request.choice)
    if request.previous_response is not None and may_choose:  # the response matters more than any choice of rank
        job.strict = False
        if home in fleet.ranks and fleet.available[home.index] and all(one.rank is not home for one in failures):
            job.pin, job.strict = home, True
    servers = list(fleet.servers)
    if request.barred_engines:
        servers = _isolating(fleet, request.barred_engines, job.pin if job.strict else None)
    if request.gateway is not None:
        servers = _reached(fleet, request.gateway, servers, job.pin if job.strict else None)
    if scope.adapter is not None and may_choose:
        is_declared = scope.adapter in fleet.config.adapters
        servers = [server for server in servers if server.adapters.get(scope.adapter, is_declared)] or servers
        if request.choice is not None and job.pin is not None and job.pin.server not in servers:
            job.pin, job.strict = None, False
    lacking = outliers.missing.get((request.route, scope.adapter or scope.model), ())
    if len(servers) == len(fleet.servers) and not failures and not lacking and fleet.entries is None:
        return
    allowed = set(servers)
    ranks = [rank for rank in fleet.ranks if rank.server in allowed]
    if fleet.entries is not None:
        ranks = _among(fleet.entries, ranks)
    if failures:
        ranks = _for_retry(fleet, job, ranks, failures)
    if lacking:
        ranks = [rank for rank in ranks if rank.server not in lacking and fleet.available[rank.index]] or ranks
    if failures:
        sides = [[rank for rank in ranks if rank.role == role] for role in {rank.role for rank in ranks}]
        ranks = [
            rank for side in (sides if fleet.split else [ranks]) for rank in _least_alike(outliers, side, failures)
        ]
    job.ranks = frozenset(ranks)


def _may_stray(server: Server, route: str) -> bool:
    """The decode rank would be told of another rank than the one that has prefilled."""
    return (server.rank_count or 1) > 1 and ignores_pin(server.engine, server.version, route)


def _isolating(fleet: Fleet, bars: frozenset[str], pin: Rank | None) -> list[Server]:
    def isolates(server: Server, endpoint: Endpoint) -> bool:
        if endpoint.is_sidecar and fleet.config.dialect in bars:
            return False
        if endpoint.is_sidecar and endpoint.table is None:  # it would not look at its engines' releases
            return not is_barred(fleet.config.dialect, None, bars)
        return not is_barred(server.engine, server.version, bars)

    servers = [server for server, endpoint in fleet.servers.items() if isolates(server, endpoint)]
    if not servers and not fleet.is_ready:  # no release is known before an engine is up
        raise nowhere()
    if not servers or (pin is not None and pin.server not in servers):
        message = "No engine of this model keeps tenants' caches apart on this route. See tenants.allow_unsalted."
        raise RefusedError(403, "isolation_unavailable", message)
    return servers


def _reached(fleet: Fleet, gateway: Gateway, servers: list[Server], pin: Rank | None) -> list[Server]:
    servers = [server for server in servers if gateway.allows(fleet.servers[server].destination)]
    if not servers or (pin is not None and pin.server not in servers):
        if gateway.subset is None:
            raise nowhere()
        raise RefusedError(503, "no_healthy_rank", "No endpoint that the gateway allows can serve the request.")
    return servers


def _among(entries: frozenset[Rank], ranks: list[Rank]) -> list[Rank]:
    if not entries:
        problem = "This model's servers split prefill from decode, and an endpoint picker cannot run both legs"
        raise RefusedError(503, "cannot_split", f"{problem}. Put one sidecar in front of both roles.")
    return [rank for rank in ranks if rank in entries]


def _for_retry(fleet: Fleet, job: Job, ranks: list[Rank], failures: Sequence[Failure]) -> list[Rank]:
    """Those that the failures leave. No rank is tried more than twice."""
    shunned: set[Rank | Server] = set()
    tries = Counter(failure.rank for failure in failures if failure.result is not Result.TRANSFER_FAILED)
    for rank, result, *_ in failures:
        if RULES[result].retry is Retry.OTHER_SERVER:
            shunned.add(rank.server)
        elif RULES[result].retry is Retry.OTHER_RANK or tries[rank] > 1:
            shunned.add(rank)
    available = fleet.available.tolist()
    ranks = [rank for rank in ranks if available[rank.index] and rank not in shunned and rank.server not in shunned]
    if not ranks or (job.strict and job.pin not in ranks):
        raise nowhere()
    return ranks


def _least_alike(outliers: OutlierDetector, ranks: list[Rank], failures: Sequence[Failure]) -> list[Rank]:
    """Those that have least in common with the ranks that failed."""
    if failures[-1].result is Result.RESPONSE_ELSEWHERE:  # every server may have to be asked
        return ranks
    if (partner := failures[-1].partner) is not None and partner in ranks and not partner.health.is_set_aside:
        return [partner]
    tried = {failure.rank for failure in failures}
    replicas, servers = {rank.endpoint.replica for rank in tried}, {rank.server for rank in tried}
    doubts = [
        (
            rank.health.is_set_aside,
            rank in tried,
            rank.endpoint.replica in replicas,
            rank.server in servers,
            outliers.has_failed(rank.server),
            outliers.has_failed(rank),
        )
        for rank in ranks
    ]
    least = min(doubts)
    return [rank for rank, doubt in zip(ranks, doubts, strict=True) if doubt == least]


def nowhere() -> RefusedError:
    return RefusedError(503, "no_healthy_rank", "No rank that could serve the request is healthy.")
