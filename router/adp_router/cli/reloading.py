"""Gives a running router its configuration again, on SIGHUP or when one of its files has changed."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from adp_router.config.document import ConfigError, Document, Stamps, stamp_of
from adp_router.config.load import load_config
from adp_router.proxy.worker import SetupError
from adp_router.server import Router

_log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, router: Router, document: Document, interval_s: float = 0.5) -> None:
        self.asked = asyncio.Event()
        self._router = router
        self._path = Path(document.name)
        self._taken = document.stamps
        self._interval_s = interval_s

    async def run(self) -> None:
        seen = self._taken
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.asked.wait(), self._interval_s)
            before, seen = seen, await asyncio.to_thread(_stamps, self._taken)
            # A file counts once it has stood still, as the first half of one may be valid too.
            if self.asked.is_set() or (seen != self._taken and seen == before):
                self.asked.clear()
                self._taken = seen
                await self._reload()

    async def _reload(self) -> None:
        try:
            await self._take(await asyncio.to_thread(Document.read, self._path))
        except ConfigError as error:
            _log.error("The new configuration is refused, and the old one stays. %s", error)
            self._router.scheduler.telemetry.reloaded(was_refused=True)
        except Exception:  # noqa: BLE001 - the next file must still be read
            _log.exception("The new configuration could not be taken on, and the old one stays.")
            self._router.scheduler.telemetry.reloaded(was_refused=True)
        else:
            _log.info("The configuration is reloaded.")
            self._router.scheduler.telemetry.reloaded(was_refused=False)

    async def _take(self, document: Document) -> None:
        try:
            config = await asyncio.to_thread(load_config, document)
            await self._router.reload(config)
        except SetupError as error:
            raise ConfigError(document.problem(error.location or (), error.message)) from None
        finally:
            self._taken = document.stamps
        logging.getLogger("adp_router").setLevel(config.log.level.upper())


def _stamps(paths: Iterable[Path]) -> Stamps:
    return {path: stamp_of(path) for path in paths}
