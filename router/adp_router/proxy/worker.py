"""The half of a router that faces clients. It parses, tokenizes and relays, and leaves placing to the scheduler."""

import asyncio
import logging
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from ssl import SSLContext
from typing import TYPE_CHECKING, NamedTuple

from adp_policies.settings import Location
from adp_router.config.document import stamp_of
from adp_router.config.releases import Release
from adp_router.config.schema import Config, PoolConfig
from adp_router.config.tls import EndpointTls, ListenerTls, PemFiles, TlsError
from adp_router.config.values import HostPort
from adp_router.messages.catalog import Catalog
from adp_router.messages.link import SchedulerLink, Vitals
from adp_router.prompts.reader import PromptReader, TokenizerError, key_at_fault
from adp_router.prompts.releases import NEWEST, release_to_follow
from adp_router.prompts.threads import Threads
from adp_router.prompts.token_cache import TokenCache
from adp_router.proxy.http import HttpServer
from adp_router.proxy.listener import Listener
from adp_router.proxy.relay import Relay
from adp_router.request.intake import Intake
from adp_router.request.reception import Reception
from adp_router.request.routes import risks_of
from adp_router.telemetry.lag import watch_lag
from adp_router.telemetry.tasks import Tasks
from adp_router.telemetry.tracing import close_provider, open_provider

if TYPE_CHECKING:
    from adp_router.extproc.server import PickerServer

_log = logging.getLogger(__name__)

_LAST_WORDS_S = 0.5


class SetupError(Exception):
    """The router cannot take on a configuration. The text is meant for the operator."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location
        """The key that is at fault, if one is."""


class Certificates(NamedTuple):
    public: SSLContext | None
    admin: SSLContext | None
    endpoints: dict[EndpointTls, SSLContext]
    picker: PemFiles | None

    @classmethod
    def load(cls, config: Config) -> "Certificates":
        """Blocks, and raises `SetupError`."""

        def listening(tls: ListenerTls | None) -> SSLContext | None:
            return None if tls is None else tls.context()

        in_use = {endpoint.tls_in_use for pool in config.pools for endpoint in pool.endpoints}
        try:
            endpoints = {tls: tls.context() for tls in in_use if tls is not None}
            picker = config.extproc.tls.pem() if config.extproc and config.extproc.tls else None
            return cls(listening(config.tls), listening(config.admin.tls), endpoints, picker)
        except TlsError as error:
            raise SetupError(f"TLS: {error}.") from None


class Prepared(NamedTuple):
    intake: Intake
    certificates: Certificates


class _PoolRelease:
    """The release that most of a pool's ranks run."""

    def __init__(self, scheduler: SchedulerLink, pool: PoolConfig) -> None:
        self._scheduler = scheduler
        self._pool = pool.name
        self._dialect = pool.dialect
        self._known: tuple[Catalog | None, Release] = None, NEWEST

    def __call__(self) -> Release:
        catalog, (seen, release) = self._scheduler.catalog, self._known
        if catalog is not seen:
            ranks: Counter[str] = Counter()
            listing = catalog.pools.get(self._pool)
            for server in (listing and listing.table.servers) or ():
                if server.version and server.engine == self._dialect:
                    ranks[server.version] += len(server.ranks)
            release = release_to_follow(max(ranks, key=ranks.__getitem__, default=None))
            self._known = catalog, release
        return release


class HttpWorker:
    """A configuration is taken on in two steps: `prepare` does all that can fail or take time, and `apply` the rest."""

    def __init__(self, config: Config, scheduler: SchedulerLink, clock: Callable[[], float]) -> None:
        self.threads = Threads(config.timeouts.tokenize)
        self.token_cache = TokenCache(config.limits.token_cache // config.workers)
        self.relay = Relay(scheduler, clock)
        self.reception = Reception(scheduler, clock)
        self.listener = Listener(self.reception, self.relay)
        self._scheduler = scheduler
        self._clock = clock
        self._http: HttpServer | None = None
        self._picker: PickerServer | None = None
        self._picker_pem: PemFiles | None = None
        self._tasks = Tasks()
        self._loaded: dict[object, PromptReader] = {}

    async def prepare(self, config: Config, peer_tokens: Sequence[str]) -> Prepared:
        """Raises `SetupError`."""
        certificates = await asyncio.to_thread(Certificates.load, config)
        loaded: dict[object, PromptReader] = {}
        readers = {}
        for at, pool in enumerate(config.pools):
            stamp = None if pool.chat_template is None else await asyncio.to_thread(stamp_of, Path(pool.chat_template))
            key = pool.name, pool.dialect, pool.tokenizer, pool.chat_template, stamp, repr(pool.chat_template_kwargs)
            readers[pool.name] = loaded[key] = self._loaded.get(key) or await self._load_reader(pool, at)
        self._loaded = loaded
        for problem, fix in risks_of(config.forward_routes):
            _log.warning("%s; %s.", problem, fix)
        return Prepared(Intake(config, self._scheduler, readers, peer_tokens), certificates)

    def apply(self, prepared: Prepared) -> None:
        intake, certificates = prepared
        timeouts = intake.config.timeouts
        self.threads.timeout_s = timeouts.tokenize
        self.relay.configure(intake.config, certificates.endpoints)
        self.reception.configure(intake)
        self._picker_pem = certificates.picker
        if self._http is None:
            self._http = HttpServer(self.listener.handle, timeouts.client, certificates.public)
        self._http.client_timeout_s, self._http.ssl = timeouts.client, certificates.public

    async def serve(self, listener: socket.socket, picker_address: HostPort | None) -> None:
        """Raises `SetupError`."""
        assert self._http is not None
        if (provider := await asyncio.to_thread(open_provider)) is not None:
            from adp_router.request.spans import Tracing

            self.reception.tracing = Tracing(provider, self._clock)
        if picker_address is not None:
            await self._serve_picker(picker_address)
        await self._http.start(listener)
        for loop in (self.relay.keep_sweeping, self.relay.keep_reviewing, partial(watch_lag, self._report)):
            self._tasks.keep(loop)

    async def drain(self) -> int:
        """Take no more connections, and wait for the requests to end. Gives how many are left at the deadline."""
        assert self._http is not None
        reception, drain_s = self.reception, self.reception.intake.config.timeouts.drain
        self._http.stop_accepting()
        if self._picker is not None:
            self._picker.stop_accepting(drain_s)
        self.listener.drain()
        with suppress(TimeoutError):
            await asyncio.wait_for(reception.drained.wait(), drain_s)
        return reception.active

    async def close(self) -> None:
        if self._http is not None and self._tasks:
            self.listener.end_all()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.reception.drained.wait(), _LAST_WORDS_S)
            await self._http.close()
        if self._picker is not None:
            await self._picker.close()
        await self._tasks.close()
        self.relay.close()
        self.threads.close()
        if self.reception.tracing is not None:
            await asyncio.to_thread(close_provider, self.reception.tracing.provider)

    async def _serve_picker(self, address: HostPort) -> None:
        from adp_router.extproc.server import PickerServer

        self._picker = PickerServer(self.reception.intake.config, self.reception, lambda: self._picker_pem)
        try:
            await self._picker.start(address)
        except RuntimeError:
            raise SetupError(f"gRPC cannot listen on {address}; its reason is above", ("extproc",)) from None

    def _report(self, lag_s: float) -> None:
        self._scheduler.report(Vitals(lag_s, self.token_cache.used_bytes, self.reception.buffers.used_bytes))

    async def _load_reader(self, pool: PoolConfig, at: int) -> PromptReader:
        remote = partial(self._scheduler.tokenize, pool.name)
        release = _PoolRelease(self._scheduler, pool)
        try:
            reader = await asyncio.to_thread(PromptReader.load, pool, self.token_cache, self.threads, remote, release)
        except TokenizerError as error:
            raise SetupError(str(error), ("pools", at, key_at_fault(pool, error))) from None
        if pool.tokenizer is None:
            message = "Pool %s has no tokenizer, so text is matched by its bytes against what this router sent."
            _log.warning(message, pool.name)
        elif pool.tokenizer != "engine" and not reader.has_template:
            _log.warning("Pool %s has no chat template, so its engines are asked to tokenize chats.", pool.name)
        elif reader.bypassed:
            routes = ", ".join(sorted(api.value for api in reader.bypassed))
            _log.info("The engines of pool %s use no template on %s, so they are asked to tokenize.", pool.name, routes)
        return reader
