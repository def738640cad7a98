"""The ready pods that a label selector matches."""

import ipaddress
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from adp_router.config.discovery import DiscoverConfig
from adp_router.config.transfer import Role
from adp_router.discovery.cluster import Subject
from adp_router.discovery.found import Found, Port
from adp_router.discovery.watch import Metadata, Object, Watch

_log = logging.getLogger(__name__)

_PORT_LIST = re.compile(r"[\s,]*(?:\d{1,5}(?:\s*,[\s,]*|\s*\Z)){0,64}", re.ASCII)
_ROLES: dict[str | None, Role] = {
    "prefill": "prefill",
    "decode": "decode",
    "both": "both",
    # These are llm-d's. Its `encode` does neither.
    "encode-prefill": "prefill",
    "prefill-decode": "both",
    "encode-prefill-decode": "both",
}


class _Annotations(msgspec.Struct):
    group_size: str = msgspec.field(default="", name="leaderworkerset.sigs.k8s.io/size")
    active_ports: str | None = msgspec.field(default=None, name="llm-d.ai/active-ports")
    former_active_ports: str | None = msgspec.field(default=None, name="inference.networking.k8s.io/active-ports")


class _Metadata(Metadata, rename="camel"):
    uid: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: _Annotations | None = None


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


class _Pod(Object):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class _Member(NamedTuple):
    replica: str | None
    found: Found | None
    """None while it cannot serve."""
    group_size: str = ""
    ports: tuple[Port, ...] = ()
    warning: str | None = None


class Pods:
    """With `ports`, in rising order, each pod is found once for each of them that it serves."""

    def __init__(self, config: DiscoverConfig, selector: str, ports: Sequence[int] = ()) -> None:
        self._config = config
        self._ports = ports
        chosen_by = "the InferencePool's selector" if config.inference_pool else "discover.selector"
        subject = Subject("pods", {"label_selector": selector}, chosen_by)
        self._watch = Watch(config, subject, _Pod, lambda pod: _member(pod, config, ports))
        self._warnings: set[tuple[str, str]] = set()
        """Those that were logged and still hold, each with its pod's name."""

    async def look(self) -> Sequence[Found]:
        return self._serving(await self._watch.look())

    async def follow(self, report: Callable[[Sequence[Found]], None]) -> None:
        await self._watch.follow(lambda members: report(self._serving(members)))

    def _serving(self, members: Mapping[str, _Member]) -> list[Found]:
        """The pods of a replica step together, so one that is not ready keeps the others out."""
        self._warn(members)
        stalled = {member.replica for member in members.values() if member.found is None} - {None}
        ready = sorted(member.found for member in members.values() if member.found and member.replica not in stalled)
        if self._ports:
            return _on_each_port(ready, members)
        if not self._config.leader_only:
            return ready
        groups: dict[str | None, list[Found]] = {}
        for found in sorted(ready, key=lambda found: found.position or 0):
            groups.setdefault(found.replica, []).append(found)
        groups.pop(None, None)
        return sorted(_leader(pods) for pods in groups.values() if _is_whole(pods, members[pods[0].name].group_size))

    def _warn(self, members: Mapping[str, _Member]) -> None:
        warnings = {(name, member.warning) for name, member in members.items() if member.warning is not None}
        for name, warning in warnings - self._warnings:
            _log.warning("Pod %s %s.", name, warning)
        self._warnings = warnings


def _on_each_port(ready: Sequence[Found], members: Mapping[str, _Member]) -> list[Found]:
    """A pod that gives up its last port keeps the ranks of its others, so its whole replica says how many it has."""
    served = [(found, port) for found in ready for port in members[found.name].ports]
    places: dict[str | None, int] = {}
    for found, port in served:
        places[found.replica] = max(places.get(found.replica, 0), port.pod_places)
    return [found._replace(port=port._replace(pod_places=places[found.replica])) for found, port in served]


def _is_whole(pods: Sequence[Found], group_size: str) -> bool:
    """With a pod missing, ranks would be sought on the wrong nodes."""
    is_numbered = [found.position for found in pods] == list(range(len(pods)))
    return is_numbered and group_size in ("", str(len(pods)))


def _leader(pods: Sequence[Found]) -> Found:
    """It is a new endpoint when any of the pods is new, since an engine does not outlast the loss of a node."""
    incarnation = " ".join(found.incarnation for found in pods)
    return pods[0]._replace(incarnation=incarnation, position=None, nodes=tuple(found.address for found in pods))


def _member(pod: _Pod, config: DiscoverConfig, ports: Sequence[int]) -> _Member | None:
    labels, status = pod.metadata.labels or {}, pod.status
    if status.phase in ("Succeeded", "Failed"):
        return None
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
        warning = f"is left out, as its label {config.role_label} is {role[:64]!r}; make it prefill, decode or both"
        return _Member(replica, None, warning=warning)
    containers = (*(status.container_statuses or ()), *(status.init_container_statuses or ()))
    restarts = sum(container.restart_count for container in containers)
    found = Found(
        pod.metadata.name, address, f"{pod.metadata.uid}/{restarts}", replica, position, role=_ROLES.get(role)
    )
    annotations = pod.metadata.annotations or _Annotations()
    return _Member(replica, found, annotations.group_size, *_active_ports(annotations, ports))


def _active_ports(annotations: _Annotations, ports: Sequence[int]) -> tuple[tuple[Port, ...], str | None]:
    """With a warning, if the annotation cannot be read."""
    text = annotations.former_active_ports if annotations.active_ports is None else annotations.active_ports
    active, warning = set(ports), None
    if ports and text is not None:
        if _PORT_LIST.fullmatch(text):
            active &= set(map(int, re.findall(r"\d+", text)))
        else:
            warning = f"is used on all ports, as its annotation active-ports is {text[:64]!r}; write it like 8000,8001"
    served = (Port(number, at, at + 1, len(ports) > 1) for at, number in enumerate(ports) if number in active)
    return tuple(served), warning
