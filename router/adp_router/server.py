"""Puts a router together from its configuration, and takes it through start, reload, drain and close."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Self

from adp_router.admin.gauges import Gauges
from adp_router.admin.listener import AdminListener
from adp_router.admin.rank_speeds import RankSpeeds
from adp_router.config.changes import keys_that_need_a_restart
from adp_router.config.schema import Config
from adp_router.config.values import HostPort
from adp_router.control.broadcast import Broadcaster
from adp_router.control.keeper import Keeper
from adp_router.control.roster import ConflictError, Roster
from adp_router.control.state import StateError, StateFolder
from adp_router.observe.recording import Recorder
from adp_router.observe.requests import RequestTelemetry
from adp_router.proxy.http import HttpServer, bind
from adp_router.proxy.worker import Certificates, HttpWorker, Prepared, SetupError
from adp_router.reuse.stores import Stores
from adp_router.scheduler.scheduler import Scheduler
from adp_router.telemetry.logs import LineWriter
from adp_router.telemetry.metrics import Metrics
from adp_router.telemetry.tasks import Tasks
from adp_router.workers.supervisor import WorkerSupervisor

_log = logging.getLogger(__name__)

_OPEN_PICKER = (
    "The endpoint picker tells the endpoints' keys to all who can reach %s. "
    "Let only the gateway reach it, or set extproc.tls.client_ca."
)


class Router:
    """Serves while it is entered. Entering raises `SetupError`."""

    def __init__(
        self, config: Config, request_log: LineWriter | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.config = config
        """Once it has started, with what the admin API has changed."""
        self.metrics = Metrics()
        self.lmcache_url: str | None = None
        self.extproc_address: HostPort | None = None
        self._stores = Stores()
        self._is_serving = False
        self._supervisor: WorkerSupervisor | None = None
        self._request_log = request_log
        self._clock = clock
        self._own_peer_token = secrets.token_hex(16)
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._stack.aclose()

    async def reload(self, config: Config) -> None:
        """Take on all of a configuration, or raise `SetupError` and take on none of it."""
        for location in keys_that_need_a_restart(self.config, config):
            raise SetupError("this cannot change while the router runs; restore it, or restart the router", location)
        with _as_setup_errors():
            await self._keeper.reload(config)

    @asynccontextmanager
    async def _taking_on(self, config: Config) -> AsyncIterator[None]:
        peer_tokens = self._peer_tokens(config)
        async with nullcontext() if self._supervisor is None else self._supervisor.changing:
            await asyncio.to_thread(self._stores.provide_for, config)
            prepared = await self.http_worker.prepare(config, peer_tokens)
            if self._supervisor is not None:
                await self._supervisor.prepare(config, peer_tokens)
            yield
            self.scheduler.configure(config, prepared.certificates.endpoints)
            self._apply(prepared)
            if self._supervisor is not None:
                self._supervisor.apply()

    async def drain(self) -> None:
        """Take no more requests, and return when the last has ended or the deadline has come."""
        self._is_serving = False
        _log.info("Draining.")
        if left := await (self._supervisor or self.http_worker).drain():
            _log.warning("The drain's deadline cuts off %d request(s).", left)

    async def _start(self, stack: AsyncExitStack) -> None:
        written = self.config
        with _as_setup_errors():
            folder, roster, config = await _open_state(written, stack)
        certificates = await asyncio.to_thread(Certificates.load, config)
        await asyncio.to_thread(self._stores.provide_for, config)
        telemetry = RequestTelemetry(self.metrics, self._request_log, await self._open_recorder(stack))
        stack.enter_context(telemetry.logged.listening())
        self.scheduler = scheduler = Scheduler(config, certificates.endpoints, telemetry, self._clock)
        stack.push_async_callback(scheduler.close)
        self.metrics.registry.register(Gauges(scheduler, self._stores))
        self.metrics.registry.register(RankSpeeds(scheduler))
        self.http_worker = http_worker = HttpWorker(config, scheduler, self._clock)
        """With several workers it serves no client, and only reads the prompts that the admin listener explains."""
        stack.push_async_callback(http_worker.close)
        self._keeper = keeper = Keeper(scheduler, written, roster, folder, self._taking_on)
        stack.push_async_callback(keeper.close)
        broadcaster = Broadcaster(keeper)
        stack.push_async_callback(broadcaster.close)
        self._admin = AdminListener(scheduler, self._stores, keeper, broadcaster, self._is_ready)
        self._admin_http = HttpServer(self._admin.handle, config.timeouts.client, certificates.admin)
        self._apply(await http_worker.prepare(config, self._peer_tokens(config)))

        admin_socket, self.admin_url = await _bind(config.admin.listen, certificates.admin is not None, stack)
        public_socket, self.url = await _bind(config.listen, certificates.public is not None, stack)
        await self._admin_http.start(admin_socket)
        stack.push_async_callback(self._admin_http.close)
        if config.lmcache is not None:
            await self._serve_lmcache(config.lmcache.listen, stack)
        if config.extproc is not None:
            self.extproc_address = await _free_address(config.extproc.listen)
            if not config.extproc.listen.is_loopback and not (config.extproc.tls and config.extproc.tls.client_ca):
                _log.warning(_OPEN_PICKER, self.extproc_address)
        scheduler.start()
        if config.workers == 1:
            await http_worker.serve(public_socket, self.extproc_address)
        else:
            self._supervisor = WorkerSupervisor(
                scheduler, public_socket, self.extproc_address, config, self._peer_tokens(config)
            )
            stack.push_async_callback(self._supervisor.close)
            await self._supervisor.start()
        keeper.start()
        self._is_serving = True
        _log.info("listening on %s, admin on %s", self.url, self.admin_url)
        if self.extproc_address is not None:
            _log.info("The endpoint picker is on %s.", self.extproc_address)

    async def _serve_lmcache(self, address: HostPort, stack: AsyncExitStack) -> None:
        from adp_router.lmcache.listener import LmcacheListener

        assert self._stores.chunks is not None
        listener, tasks = LmcacheListener(self._stores.chunks.directory, self._served_by, self._clock), Tasks()
        server = HttpServer(listener.handle, self.config.timeouts.client, None)
        bound, self.lmcache_url = await _bind(address, False, stack)
        await server.start(bound)
        stack.push_async_callback(server.close)
        stack.push_async_callback(tasks.close)
        tasks.keep(listener.run)
        level = logging.INFO if address.is_loopback else logging.WARNING
        _log.log(level, "LMCache's directory is on %s, open to all who can reach it.", self.lmcache_url)

    def _served_by(self, instance: str) -> list[str]:
        """An LMCache server goes by the name of the endpoint or the replica whose ranks load from it."""
        return [
            fleet.reuse.holder(rank)
            for fleet in (pool.fleet for pool in self.scheduler.pools)
            if fleet.reuse is not None
            for endpoint in fleet.endpoints
            if instance in (endpoint.name, endpoint.replica)
            for rank in endpoint.ranks
        ]

    def _is_ready(self) -> bool:
        return (
            self._is_serving
            and self.scheduler.catalog.is_ready
            and (self._supervisor is None or self._supervisor.is_serving)
        )

    def _apply(self, prepared: Prepared) -> None:
        self.config = config = prepared.intake.config
        for pool in self.scheduler.pools:
            pool.fleet.stores = self._stores
        self.http_worker.apply(prepared)
        self._admin.configure(prepared.intake, None if config.admin.tokens.are_set else self._own_peer_token)
        self._admin_http.ssl = prepared.certificates.admin
        self.scheduler.telemetry.logs_requests = config.log.requests
        self.scheduler.telemetry.billing.configure(config)

    def _peer_tokens(self, config: Config) -> Sequence[str]:
        tokens = config.admin.tokens
        return tokens.of_peers if tokens.are_set else (self._own_peer_token,)

    async def _open_recorder(self, stack: AsyncExitStack) -> Recorder | None:
        if (settings := self.config.record) is None:
            return None
        try:
            recorder = await asyncio.to_thread(Recorder, settings.file, settings.max_size, settings.secret, self._clock)
        except OSError as error:
            raise SetupError(f"cannot be written ({error.strerror}); check the path", ("record", "file")) from None
        stack.push_async_callback(asyncio.to_thread, recorder.close)
        return recorder


@contextmanager
def _as_setup_errors() -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise SetupError(str(error), ("state", "folder")) from None
    except ConflictError as error:
        raise SetupError(f"with the endpoints that the admin API has added, {error}", ("pools",)) from None


async def _open_state(written: Config, stack: AsyncExitStack) -> tuple[StateFolder | None, Roster, Config]:
    """The roster is saved at once, so that a folder which takes no file is found now."""
    if written.state is None:
        return None, *Roster().laid_over(written)
    folder = await asyncio.to_thread(StateFolder, Path(written.state.folder))
    stack.callback(folder.close)
    roster, config = (await asyncio.to_thread(folder.read)).laid_over(written)
    await asyncio.to_thread(folder.write, roster)
    return folder, roster, config


async def _free_address(address: HostPort) -> HostPort:
    """gRPC binds its own sockets, one for each worker, and would share the port with another router's."""
    async with AsyncExitStack() as stack:
        bound, _ = await _bind(address, False, stack)
        return HostPort(*bound.getsockname()[:2])


async def _bind(address: HostPort, is_secure: bool, stack: AsyncExitStack) -> tuple[socket.socket, str]:
    try:
        listener = await asyncio.to_thread(bind, address)
    except OSError as error:
        raise SetupError(f"Cannot listen on {address}: {str(error.strerror).partition(' (')[0]}.") from None
    stack.callback(listener.close)
    return listener, f"{'https' if is_secure else 'http'}://{HostPort(address.host, listener.getsockname()[1])}"
