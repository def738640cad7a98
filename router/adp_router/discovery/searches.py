"""Keeps a search going for each template of a pool, and says which endpoints the pool has."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import urlsplit

from adp_router.config.schema import EndpointConfig
from adp_router.config.values import HostPort
from adp_router.discovery.dns import DnsName
from adp_router.discovery.found import DiscoveryError, Found, Port, Source, endpoint_of
from adp_router.discovery.inference_pool import InferencePool
from adp_router.discovery.pods import Pods
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.5
_LONGEST_RETRY_S = 30.0
_BETWEEN_CHANGES_S = 0.05  # a rollout's burst of events is laid out once


def source_of(template: EndpointConfig) -> Source:
    config = template.discover
    assert config is not None
    if config.inference_pool is not None:
        return InferencePool(config, config.inference_pool)
    return Pods(config, config.selector) if config.selector is not None else DnsName(_host(template), config.interval)


async def look(template: EndpointConfig) -> list[EndpointConfig]:
    """The endpoints that a template stands for now. Raises `DiscoveryError`."""
    search = _Search(template, lambda: None)
    search.take(await source_of(template).look())
    return [endpoint_of(template, found) for found in search.found]


class _Search:
    def __init__(self, template: EndpointConfig, on_change: Callable[[], None]) -> None:
        self.template = template
        self.found: Sequence[Found] = ()
        """The last that was known, which outlasts any failure."""
        self.has_tried = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        self._on_change = on_change
        self._problem: str | None = None
        self._is_over_limit = False

    async def run(self) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            began_s = time.monotonic()
            try:
                await source_of(self.template).follow(self._hear)
            except DiscoveryError as error:
                self._hear(error)
            except Exception:
                self.has_tried.set()  # the pool must not wait for a search that keeps failing
                raise
            if time.monotonic() - began_s > _LONGEST_RETRY_S:
                retry_s = _FIRST_RETRY_S
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))  # routers that failed together return apart
            retry_s = min(2 * retry_s, _LONGEST_RETRY_S)

    def _hear(self, news: Sequence[Found] | DiscoveryError) -> None:
        if not isinstance(news, DiscoveryError):
            self.take(news)
            return
        if str(news) != self._problem:
            message = "Discovery of %s fails, and its %d known endpoint(s) stay: %s."
            _log.warning(message, self.template.name, len(self.found), news)
        self._problem = str(news)
        self.has_tried.set()

    def take(self, found: Sequence[Found]) -> None:
        name, config = self.template.name, self.template.discover
        assert config is not None
        if self._problem is not None:
            _log.info("Discovery of %s has an answer again.", name)
        elif not found and (self.found or not self.has_tried.is_set()):
            _log.warning("Discovery of %s finds nothing that is ready.", name)
        was_over_limit, self._is_over_limit = self._is_over_limit, len(found) > config.max_endpoints
        if self._is_over_limit:
            if not was_over_limit:
                message = "Discovery of %s finds %d endpoints, and uses %d; raise discover.max_endpoints."
                _log.warning(message, name, len(found), config.max_endpoints)
            in_use = set(map(_server, self.found))
            found = sorted(sorted(found, key=lambda one: _server(one) not in in_use)[: config.max_endpoints])
        self._problem = None
        self.has_tried.set()
        if found != self.found:
            self.found = found
            self._on_change()


class Discovery:
    """`on_change` is called when `endpoints` has changed by itself."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._entries: Sequence[EndpointConfig] = ()
        self._searches: dict[str, _Search] = {}
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        self._has_started = False

    def configure(self, entries: Sequence[EndpointConfig]) -> None:
        """What was found stays. Where an entry asks something new, it stays until the first answer."""
        earlier, self._entries, self._searches = self._searches, entries, {}
        for template in (entry for entry in entries if entry.discover is not None):
            alike = [search for search in earlier.values() if _question(search.template) == _question(template)]
            search = self._searches[template.name] = _Search(template, self._changed.set)
            if before := next(iter(alike), earlier.get(template.name)):
                search.found = _carried_over(before, template)
        for search in earlier.values():
            if search.task is not None:
                search.task.cancel()
        if self._has_started:
            self._start_searches()

    def start(self) -> None:
        self._has_started = True
        self._tasks.keep(self._announce)
        self._start_searches()

    async def close(self) -> None:
        await self._tasks.close()

    async def await_first_answers(self) -> None:
        """Returns when each search has answered or failed once."""
        for search in list(self._searches.values()):
            await search.has_tried.wait()

    def endpoints(self) -> list[tuple[EndpointConfig, str]]:
        """Each with its incarnation. What is written out comes first, and nothing is found twice."""
        endpoints = [(entry, "") for entry in self._entries if entry.discover is None]
        taken = {mark for entry, _ in endpoints for mark in _marks(entry)}
        for search in self._searches.values():
            for found in search.found:
                endpoint = endpoint_of(search.template, found)
                if taken.isdisjoint(_marks(endpoint)):
                    taken.update(_marks(endpoint))
                    endpoints.append((endpoint, found.incarnation))
        return endpoints

    def _start_searches(self) -> None:
        for search in self._searches.values():
            search.task = self._tasks.keep(search.run)

    async def _announce(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                self._on_change()
            except Exception:
                self._changed.set()  # for when this loop is started again
                raise
            await asyncio.sleep(_BETWEEN_CHANGES_S)


def _server(found: Found) -> object:
    return found.name, found.incarnation, found.port and found.port.number


def _carried_over(before: _Search, template: EndpointConfig) -> Sequence[Found]:
    """The URL of an InferencePool's entry does not give the port, so what was found otherwise takes its own along."""
    if template.discover is None or template.discover.inference_pool is None:
        return before.found
    port = Port(HostPort.of_url(before.template.url).port, 0, 1, is_one_of_several=False)
    return [found._replace(port=found.port or port) for found in before.found]


def _host(template: EndpointConfig) -> str:
    return urlsplit(template.url).hostname or ""


def _question(template: EndpointConfig) -> object:
    config = template.discover
    return config if config is not None and config.source == "pods" else _host(template)


def _marks(endpoint: EndpointConfig) -> Iterable[object]:
    return endpoint.name, (endpoint.url, endpoint.first_rank or 0)
