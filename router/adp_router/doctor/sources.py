"""Finds the observer for an endpoint's source of cache knowledge, and says what is wrong with that source."""

import errno
import ssl
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple, Protocol

import msgspec
import zmq

from adp_router.cache.keys import Prompt, Scope
from adp_router.config.schema import Config, EndpointConfig
from adp_router.config.values import HostPort
from adp_router.doctor.cache_observers import CacheObserver, Probe, Subscription, silent_replays
from adp_router.doctor.findings import Finding, failure, skipped, warning
from adp_router.doctor.subject import Subject
from adp_router.engines.addresses import EventSource
from adp_router.engines.client import CallError, Client
from adp_router.engines.shapes import shaped
from adp_router.engines.zmq_replay import FILES_FIX
from adp_router.fleet.budget import shortfall
from adp_router.fleet.sources import NODES_FIX, event_sources, missing_nodes

_EVENT_FLAGS = {
    "vllm": """start vLLM with --kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq", ...}'""",
    "sglang": """start SGLang with --kv-events-config '{"publisher": "zmq", ...}'""",
    "trtllm": "set kv_cache_config.event_buffer_max_size above 0",
}
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


class Connect(Protocol):
    def __call__(self, url: str, token: str | None, ssl: ssl.SSLContext | None = None) -> Client:
        """With the endpoint's own certificates, unless `ssl` is given."""


class Source(NamedTuple):
    check: str
    """`events` or `probe`."""
    observer: CacheObserver | None
    findings: Sequence[Finding] = ()
    place: str = ""
    """Where the observer has its knowledge from."""
    fix: str = ""
    """What to do if it stays silent."""


class _RankOfRouter(msgspec.Struct):
    id: str
    pool: str
    source: str


class _RanksOfRouter(msgspec.Struct):
    ranks: list[_RankOfRouter]


async def open_probe(subject: Subject, connect: Connect) -> Source:
    """Also takes from the probe what it knows of the ranks."""
    config = subject.config
    probe = Probe(connect(config.probe_url, config.probe_token))
    try:
        answered = len(await probe.matches(Prompt.unread(Scope(subject.model), 1)))
    except CallError as error:
        return Source("probe", None, [_probe_failure(error)])
    if hello := await subject.peering.open(probe.client, subject.pool.model, config.probe_token):
        subject.block_size = hello.block_size or subject.block_size
    sharing = [other for other in subject.pool.endpoints if _shares_probe(other, config)]
    if len(sharing) > 1 and not all(other.ranks or not other.can_be_pinned for other in sharing):
        fix = "give each of them its `ranks`"
        return Source("probe", None, [skipped("probe", "several endpoints share it, in an unknown layout", fix)])
    if len(sharing) == 1 and config.can_be_pinned and not (config.ranks or subject.facts.ranks):
        subject.ranks = max(answered, 1)
    first = sum(other.ranks or 1 for other in sharing[: sharing.index(config)])
    expected = sum(other.ranks or 1 for other in sharing if other is not config) + subject.ranks
    if answered != expected:
        fix = "correct `ranks`, or give cache.url the probe of this endpoint"
        return Source("probe", None, [failure("probe", f"it answers for {answered} rank(s), not {expected}", fix)])
    probe.rows = slice(first, first + subject.ranks)
    fix = "give cache.url the probe of this endpoint, and if that is a sidecar, run doctor on its configuration"
    return Source("probe", probe, place=f"the probe at {config.probe_url}", fix=fix)


async def open_events(
    subject: Subject, config: Config, connect: Connect, wait_s: float, stack: AsyncExitStack
) -> Source:
    endpoint = subject.config
    sources = event_sources(endpoint, subject.ranks, subject.facts.event_sources)
    is_polled = endpoint.engine == "trtllm" and endpoint.source == "events"
    if not sources and not is_polled:
        return Source("events", None, [_without_events(endpoint)])
    if advice := missing_nodes(endpoint, subject.ranks, subject.facts.event_sources):
        return Source("events", None, [failure("events", *advice)])
    findings = [*await _check_replay(sources), *_check_room(subject, config)]
    fix = _EVENT_FLAGS[endpoint.engine]
    fix += ", and let nothing else read /kv_cache_events" if is_polled else ", and check cache.address and cache.bind"
    if is_polled or sources[0].bind:  # there can be only one reader, and it is the router
        if probe := await _running_router(subject, config, connect):
            return Source("events", probe, findings, "the running router", f"{fix}; see the router's log, too")
        if is_polled:
            reason = "reading them would take them from the router, and none was found running"
            return Source("events", None, [skipped("events", reason, "start the router, and run doctor beside it")])
    try:
        subscription = Subscription(subject.model, sources, stack, eagle=endpoint.cache.eagle)
    except zmq.ZMQError as error:
        return Source("events", None, [_cannot_subscribe(error), *findings])
    await subscription.join(wait_s)
    if 0 < len(apart := subscription.unconnected) < len(sources) and not sources[0].bind:
        verdict = f"{len(apart)} of {len(sources)} ranks publish none where they are sought, as at {apart[0].address}"
        return Source("events", None, [failure("events", verdict, f"if it has several nodes, {NODES_FIX}"), *findings])
    return Source("events", subscription, findings, sources[0].address, fix)


def _shares_probe(other: EndpointConfig, config: EndpointConfig) -> bool:
    return other.source == "probe" and (other.probe_url, other.probe_token) == (config.probe_url, config.probe_token)


def _probe_failure(error: CallError) -> Finding:
    if error.status in (401, 403):
        return failure("probe", f"refused: {error}", "set cache.token to one of the probe endpoint's peer tokens")
    return failure("probe", str(error), "give cache.url a sidecar's admin listener, or another server of /v1/probe")


def _without_events(endpoint: EndpointConfig) -> Finding:
    flags = _EVENT_FLAGS.get(endpoint.engine)
    if endpoint.source == "events":
        return failure("events", "no events: the engine announces none within reach", f"{flags}, or set cache.address")
    if endpoint.cache.source is None and flags:
        step = "set cache: {source: events}" if endpoint.engine == "trtllm" else "or set cache.address"
        return warning("events", "no events are announced, so the cache is only learned", f"{flags}, {step}")
    return skipped("events", "the cache is learned")


def _cannot_subscribe(error: zmq.ZMQError) -> Finding:
    if error.errno == zmq.EADDRINUSE:
        verdict = f"their address is taken, and not by a router on admin.listen ({error})"
        return warning("events", verdict, "give doctor the running router's configuration, or free the port")
    fix = FILES_FIX if error.errno == errno.EMFILE else "correct cache.address and cache.bind"
    return failure("events", f"no events: {error}", fix)


def _check_room(subject: Subject, config: Config) -> list[Finding]:
    """Of this endpoint alone. The router warns of all together."""
    tokens, block_size = subject.facts.capacity_tokens, subject.facts.block_size
    caches = [(tokens, block_size)] * subject.ranks if tokens and block_size else []
    advice = shortfall(caches, config.limits.mirror_memory)
    return [warning("events", *advice)] if advice else []


async def _check_replay(sources: Sequence[EventSource]) -> list[Finding]:
    fix = "give the engine a replay_endpoint within the router's reach; beside cache.address, name it as cache.replay"
    if silent := await silent_replays(sources):
        return [failure("replay", f"{silent[0]} does not answer", fix)]
    if any(source.replay is None for source in sources):
        return [warning("replay", "there is none, so a lost event makes the router forget the rank's cache", fix)]
    return []


def _trusting(cert: str) -> ssl.SSLContext:
    """The listener has to show that very certificate, whichever names are in it."""
    context = ssl.create_default_context(cafile=cert)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


async def _running_router(subject: Subject, config: Config, connect: Connect) -> Probe | None:
    host, port = config.admin.listen
    if not port:
        return None
    tokens, trust = config.admin.tokens, None if config.admin.tls is None else _trusting(config.admin.tls.cert)
    url = f"{'http' if trust is None else 'https'}://{HostPort(_ANY_HOST.get(host, host), port)}"
    try:
        reply = await connect(url, next(iter(tokens.read + tokens.admin), None), trust).get_json("/v1/ranks")
        ranks = [rank for rank in shaped(reply, _RanksOfRouter).ranks if rank.pool == subject.pool.name]
        probe = Probe(connect(url, next(iter(tokens.of_peers), None), trust))
        await probe.matches(Prompt.unread(Scope(subject.model), 1))
    except CallError:
        return None
    ids = [rank.id if rank.source == "events" else None for rank in ranks]
    if f"{subject.config.name}/0" not in ids:
        return None
    first = ids.index(f"{subject.config.name}/0")
    probe.rows = slice(first, first + subject.ranks)
    return probe
