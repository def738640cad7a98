"""The pods and ports that an InferencePool of the Gateway API selects."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec

from adp_router.config.discovery import LABEL_KEY, LABEL_VALUE, DiscoverConfig
from adp_router.discovery.cluster import Subject
from adp_router.discovery.found import DiscoveryError, Found
from adp_router.discovery.pods import Pods
from adp_router.discovery.watch import Object, Watch

_API = "inference.networking.k8s.io", "v1"
_MAX_PORTS = 8
_MAX_LABELS = 64


class _Selector(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """To skip a field would be to select more pods than the gateway does."""

    match_labels: Annotated[dict[str, str], msgspec.Meta(min_length=1, max_length=_MAX_LABELS)]


class _Port(msgspec.Struct):
    number: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class _Spec(msgspec.Struct, rename="camel"):
    selector: _Selector
    target_ports: Annotated[list[_Port], msgspec.Meta(min_length=1, max_length=_MAX_PORTS)]
    app_protocol: str = "http"


class _Pool(Object):
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    """Read later, so that a malformed one does not end the watch."""


class _Target(NamedTuple):
    selector: str
    ports: tuple[int, ...]


class InferencePool:
    def __init__(self, config: DiscoverConfig, name: str) -> None:
        self._config = config
        self._name = name
        subject = Subject(
            "inferencepools", {"field_selector": f"metadata.name={name}"}, "discover.inference_pool", _API
        )
        self._watch = Watch(config, subject, _Pool, lambda pool: bytes(pool.spec))

    async def look(self) -> Sequence[Found]:
        return await self._pods(self._target(await self._watch.look())).look()

    async def follow(self, report: Callable[[Sequence[Found] | DiscoveryError], None]) -> None:
        """While the pool is missing or unusable, its watch goes on, and that of its pods rests."""
        target: _Target | None = None
        following: asyncio.Task[None] | None = None

        def take(specs: Mapping[str, bytes]) -> None:
            nonlocal target, following
            earlier = target
            try:
                target = self._target(specs)
            except DiscoveryError as error:
                target = None
                report(error)
            if target != earlier:
                if following is not None:
                    following.cancel()
                following = None if target is None else tasks.create_task(self._pods(target).follow(report))

        try:
            async with asyncio.TaskGroup() as tasks:
                await self._watch.follow(take)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _pods(self, target: _Target) -> Pods:
        return Pods(self._config, target.selector, target.ports)

    def _target(self, specs: Mapping[str, bytes]) -> _Target:
        pool = f"InferencePool {self._name}"
        if self._name not in specs:
            raise DiscoveryError(f"there is no {pool}; create it, or check discover.inference_pool and the namespace")
        try:
            spec = msgspec.json.decode(specs[self._name], type=_Spec)
        except (msgspec.DecodeError, RecursionError) as error:
            fix = f"give it selector.matchLabels, and 1 to {_MAX_PORTS} targetPorts"
            raise DiscoveryError(f"the spec of {pool} is malformed ({str(error)[:200]}); {fix}") from None
        if spec.app_protocol != "http":
            problem = f"{pool} has the appProtocol {spec.app_protocol[:64]!r}, but the router speaks HTTP/1.1 to pods"
            raise DiscoveryError(f"{problem}; set appProtocol: http")
        labels = [f"{key}={value}" for key, value in sorted(spec.selector.match_labels.items())]
        for label in labels:
            if not re.fullmatch(f"{LABEL_KEY}=(?:{LABEL_VALUE})?", label, re.ASCII):
                raise DiscoveryError(f"{pool} selects {label[:200]!r}, which is no label; correct its matchLabels")
        return _Target(",".join(labels), tuple(sorted({port.number for port in spec.target_ports})))
