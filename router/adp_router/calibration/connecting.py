"""Finds the replica to measure in a configuration, and asks it what it can tell."""

from contextlib import suppress
from typing import Any

import aiohttp

from adp_router.calibration.live import LiveRank, LiveTarget
from adp_router.calibration.target import CalibrationError, Told
from adp_router.config.schema import MAX_RANKS, Config, EndpointConfig, PoolConfig
from adp_router.config.transfer import PROTOCOLS
from adp_router.discovery.found import DiscoveryError
from adp_router.discovery.searches import look
from adp_router.doctor.survey import Survey, advice, survey
from adp_router.engines import vllm
from adp_router.engines.base import Engine
from adp_router.engines.client import CallError, Client, pinned_to
from adp_router.engines.registry import ENGINES
from adp_router.fleet.lockstep import Basis
from adp_router.health.lockstep import read_signs

_REQUEST_TIMEOUT_S = 300.0
_SERVER_INFO = {"vllm": vllm.SERVER_INFO, "sglang": "/server_info"}


async def connect(config: Config, session: aiohttp.ClientSession) -> tuple[str, LiveTarget]:
    """The first replica of the first pool, with a title for it. Raises `CalibrationError`."""
    pool = config.pools[0]
    replicas = await _replicas(pool)
    ranks: list[LiveRank] = []
    for endpoint in replicas[0]:
        ssl = None if endpoint.tls_in_use is None else endpoint.tls_in_use.context()
        client = Client(session, endpoint.url, endpoint.api_key, config.health.timeout, ssl)
        kind, found = await _identify(endpoint, client)
        engine = ENGINES[kind](client)
        if not await _serves_whole(engine):
            raise CalibrationError(f"{endpoint.url} serves only one leg of a request; give a replica that does both")
        can_be_pinned = endpoint.model_copy(update={"engine": kind}).can_be_pinned
        count, first = (endpoint.ranks or found.facts.ranks or 1) if can_be_pinned else 1, endpoint.first_rank or 0
        if endpoint.first_rank is None and count > (found.facts.ranks or count):
            raise CalibrationError(f"{endpoint.url} has {found.facts.ranks} rank(s), not {count}; leave `ranks` out")
        ranks += [LiveRank(engine, pinned_to(first + rank, count)) for rank in range(count)]
        signs = await read_signs(engine, pool)
        context_tokens, limits = await _context_tokens(client), await _limits(client, kind)
        client.set_access(endpoint.api_key, _REQUEST_TIMEOUT_S, ssl)
    if (key := next((one.lockstep for one in replicas[0] if one.lockstep is not None), None)) is not None:
        signs = {Basis.CONFIGURATION: key}
    told = Told(
        len(ranks),
        max(min(len(replicas), MAX_RANKS // len(ranks)), 1),
        found.facts.block_size,
        found.facts.capacity_tokens,
        context_tokens,
        *limits,
        next(iter(signs.items()), None),
    )
    model = pool.model or next((listed.id for listed in found.models), "default")
    title = f"{model[:200]!a} on {kind} at {replicas[0][0].url}"
    return title, LiveTarget(ranks, model, told, counts_as_it_goes=kind in _SERVER_INFO)


async def _replicas(pool: PoolConfig) -> list[list[EndpointConfig]]:
    replicas: dict[str, list[EndpointConfig]] = {}
    for entry in pool.endpoints:
        try:
            endpoints = [entry] if entry.discover is None else await look(entry)
        except DiscoveryError as error:
            raise CalibrationError(str(error)) from None
        for endpoint in endpoints:
            replicas.setdefault(endpoint.replica or endpoint.name, []).append(endpoint)
    if not replicas:
        raise CalibrationError("the pool has no endpoint, written or discovered; run adp-router doctor")
    return list(replicas.values())


async def _identify(endpoint: EndpointConfig, client: Client) -> tuple[str, Survey]:
    """An endpoint whose kind of engine is not given is taken for what it seems to be."""
    given = endpoint.engine if "engine" in endpoint.model_fields_set else None
    if given == "adp-router":
        raise CalibrationError(f"{endpoint.url} is a sidecar, which holds requests; give the URL of its engine")
    try:
        found = await survey(client, given)
    except CallError as error:
        for_key, for_certificate = "give the endpoint its api_key, with -c", "give the endpoint its tls.ca, with -c"
        raise CalibrationError(f"{error}; {advice(error, for_key=for_key, for_certificate=for_certificate)}") from None
    return given or found.engine or "openai", found


async def _serves_whole(engine: Engine) -> bool:
    with suppress(CallError):
        protocol = (await engine.part()).protocol
        return protocol is None or PROTOCOLS[protocol].serves_whole
    return True


async def _context_tokens(client: Client) -> int | None:
    with suppress(CallError):
        return _count(await client.get_json("/v1/models"), "data", 0, "max_model_len")
    return None


async def _limits(client: Client, kind: str) -> tuple[int | None, int | None]:
    """A rank's tokens in a step, and its slots. vLLM tells them only on a development route."""
    info = None
    if kind in _SERVER_INFO:
        with suppress(CallError):
            info = await client.get_json(_SERVER_INFO[kind])
    if kind == "sglang":
        slots = _count(info, "internal_states", 0, "effective_max_running_requests_per_dp")
        return _count(info, "chunked_prefill_size"), slots
    scheduler = "vllm_config", "scheduler_config"
    return _count(info, *scheduler, "max_num_batched_tokens"), _count(info, *scheduler, "max_num_seqs")


def _count(reply: Any, *path: str | int) -> int | None:
    with suppress(LookupError, TypeError):
        for key in path:
            reply = reply[key]
        if type(reply) is int and 0 < reply < 2**31:
            return reply
    return None
