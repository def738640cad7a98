"""The ready pods that a label selector matches: listed, then watched, and listed again whenever in doubt."""

import asyncio
import ipaddress
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple, TypeVar

import aiohttp
import msgspec

from adp_router.config.discovery import DiscoverConfig
from adp_router.config.transfer import Role
from adp_router.discovery.cluster import ExpiredError, ask_for_pods, failure
from adp_router.discovery.found import DiscoveryError, Found

_log = logging.getLogger(__name__)

_PAGE_PODS = 250
_MAX_PAGE_BYTES = 64 * 2**20
_MAX_PODS = 10_000
_LIST_TIMEOUT_S = 30.0
_WATCH_S = 60  # the server ends a watch after this, so a longer silence is a dead connection
_WATCH_GRACE_S = 15.0
_WATCHES_FOR_EACH_LIST = 10
_MIN_WATCH_S = 1.0
_ROLES: dict[str | None, Role] = {
    "prefill": "prefill",
    "decode": "decode",
    "both": "both",
    # These are llm-d's. Its `encode` does neither.
    "encode-prefill": "prefill",
    "prefill-decode": "both",
    "encode-prefill-decode": "both",
}

_T = TypeVar("_T")


class _Annotations(msgspec.Struct):
    group_size: str = msgspec.field(default="", name="leaderworkerset.sigs.k8s.io/size")


class _Metadata(msgspec.Struct, rename="camel"):
    name: Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9.-]{0,253}\Z")] = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: _Annotations | None = None
    next_page: str | None = msgspec.field(default=None, name="continue")


class _Condition(msgspec.Struct):
    type: str
    status: str


class _Container(msgspec.Struct, rename="camel"):
    restart_count: int = 0


class _Status(msgspec.Struct, rename="camel"):
    phase: str = ""
    address: str | None = msgspec.field(default=None, name="podIP")
    conditions: list[_Condition] | None = None
    container_statuses: list[_Container] | None = None
    init_container_statuses: list[_Container] | None = None


class _Pod(msgspec.Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class _Page(msgspec.Struct):
    metadata: _Metadata
    items: list[_Pod] | None


class _Event(msgspec.Struct):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _Refusal(msgspec.Struct):
    code: int = 500


class _Member(NamedTuple):
    replica: str | None
    found: Found | None
    """None while it cannot serve."""
    group_size: str = ""
    unknown_role: str | None = None
    """The value of its label, if that keeps it out."""


class Pods:
    def __init__(self, config: DiscoverConfig) -> None:
        self._config = config
        self._members: dict[str, _Member] = {}
        self._version = ""
        self._unknown_roles: dict[str, str] = {}
        """Those that were warned of, by the pod's name."""

    async def look(self) -> Sequence[Found]:
        self._members, query = {}, dict[str, str]()
        for _ in range(_MAX_PODS):
            async with ask_for_pods(self._config, _LIST_TIMEOUT_S, limit=_PAGE_PODS, **query) as body:
                page = _decode(await _read_page(body), _Page)
            for pod in page.items or ():
                self._note(pod)
            if not page.metadata.next_page:
                self._version = page.metadata.resource_version
                return self._serving()
            query = {"_continue": page.metadata.next_page}
        raise _too_many()

    async def follow(self, report: Callable[[Sequence[Found]], None]) -> None:
        while True:
            report(await self.look())
            with suppress(ExpiredError):
                for _ in range(_WATCHES_FOR_EACH_LIST):
                    began_s = time.monotonic()
                    await self._watch(report)
                    await _pace(began_s)
            await _pace(began_s)

    async def _watch(self, report: Callable[[Sequence[Found]], None]) -> None:
        query = {"resource_version": self._version, "allow_watch_bookmarks": True, "timeout_seconds": _WATCH_S}
        async with ask_for_pods(self._config, _WATCH_S + _WATCH_GRACE_S, watch=True, **query) as body:
            async for line in body:
                event = _decode(line, _Event)
                if event.type == "ERROR":
                    raise failure(_decode(event.object, _Refusal).code)
                pod = _decode(event.object, _Pod)
                self._version = pod.metadata.resource_version
                if event.type != "BOOKMARK" and self._note(pod, is_deleted=event.type == "DELETED"):
                    report(self._serving())
                await asyncio.sleep(0)  # lines that are buffered come without a turn of the loop

    def _note(self, pod: _Pod, *, is_deleted: bool = False) -> bool:
        """True if that changes anything."""
        name = pod.metadata.name
        if is_deleted or pod.status.phase in ("Succeeded", "Failed"):
            return self._members.pop(name, None) is not None
        earlier = self._members.get(name)
        self._members[name] = member = _member(pod, self._config)
        if len(self._members) > _MAX_PODS:
            raise _too_many()
        return member != earlier

    def _serving(self) -> list[Found]:
        """The pods of a replica step together, so one that is not ready keeps the others out."""
        self._warn_of_roles()
        members = self._members.values()
        stalled = {member.replica for member in members if member.found is None} - {None}
        ready = sorted(member.found for member in members if member.found and member.replica not in stalled)
        if not self._config.leader_only:
            return ready
        groups: dict[str | None, list[Found]] = {}
        for found in sorted(ready, key=lambda found: found.position or 0):
            groups.setdefault(found.replica, []).append(found)
        groups.pop(None, None)
        return sorted(_leader(pods) for pods in groups.values() if self._is_whole(pods))

    def _warn_of_roles(self) -> None:
        unknown = {name: one.unknown_role for name, one in self._members.items() if one.unknown_role is not None}
        for name, value in unknown.items() - self._unknown_roles.items():
            message = "Pod %s is left out, as its label %s is %r; make it prefill, decode or both."
            _log.warning(message, name, self._config.role_label, value)
        self._unknown_roles = unknown

    def _is_whole(self, pods: Sequence[Found]) -> bool:
        """With a pod missing, ranks would be sought on the wrong nodes."""
        is_numbered = [found.position for found in pods] == list(range(len(pods)))
        return is_numbered and self._members[pods[0].name].group_size in ("", str(len(pods)))


def _leader(pods: Sequence[Found]) -> Found:
    """It is a new endpoint when any of the pods is new, since an engine does not outlast the loss of a node."""
    incarnation = " ".join(found.incarnation for found in pods)
    return pods[0]._replace(incarnation=incarnation, position=None, nodes=tuple(found.address for found in pods))


def _member(pod: _Pod, config: DiscoverConfig) -> _Member:
    labels, status = pod.metadata.labels or {}, pod.status
    replica = labels.get(config.replica_label or "") or None
    if pod.metadata.deletion_timestamp or _Condition("Ready", "True") not in (status.conditions or ()):
        return _Member(replica, None)
    try:
        address = str(ipaddress.ip_address(status.address or ""))
        position = None if config.index_label is None else abs(int(labels.get(config.index_label, "")))
    except ValueError:
        return _Member(replica, None)
    role = None if config.leader_only and position else labels.get(config.role_label or "")
    if role is not None and role not in _ROLES:
        return _Member(replica, None, unknown_role=role[:64])
    containers = (*(status.container_statuses or ()), *(status.init_container_statuses or ()))
    restarts = sum(container.restart_count for container in containers)
    found = Found(
        pod.metadata.name, address, f"{pod.metadata.uid}/{restarts}", replica, position, role=_ROLES.get(role)
    )
    return _Member(replica, found, (pod.metadata.annotations or _Annotations()).group_size)


async def _pace(began_s: float) -> None:
    """A server that ends each watch at once must not be called in a tight loop."""
    await asyncio.sleep(max(began_s + _MIN_WATCH_S - time.monotonic(), 0))


async def _read_page(body: aiohttp.StreamReader) -> bytearray:
    page = bytearray()
    async for chunk in body.iter_any():
        page += chunk
        if len(page) > _MAX_PAGE_BYTES:
            raise _too_many()
    return page


def _decode(data: bytes | bytearray | msgspec.Raw, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError):
        raise DiscoveryError("the answer is not about pods; check that this is a Kubernetes API server") from None


def _too_many() -> DiscoveryError:
    return DiscoveryError("too many pods match; narrow discover.selector")
