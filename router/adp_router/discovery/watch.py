"""Objects of the Kubernetes API: listed, then watched, and listed again whenever in doubt."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Generic, Literal, TypeVar

import aiohttp
import msgspec

from adp_router.config.discovery import DiscoverConfig
from adp_router.discovery.cluster import ExpiredError, Subject, ask, failure
from adp_router.discovery.found import DiscoveryError

_PAGE_OBJECTS = 250
_MAX_PAGE_BYTES = 64 * 2**20
_MAX_OBJECTS = 10_000
_LIST_TIMEOUT_S = 30.0
_WATCH_S = 60  # the server ends a watch after this, so a longer silence is a dead connection
_WATCH_GRACE_S = 15.0
_WATCHES_FOR_EACH_LIST = 10
_MIN_WATCH_S = 1.0


class Metadata(msgspec.Struct, rename="camel"):
    name: Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9.-]{0,253}\Z")] = ""
    resource_version: str = ""
    next_page: str | None = msgspec.field(default=None, name="continue")


class Object(msgspec.Struct):
    metadata: Metadata


class _Page(Object):
    items: list[msgspec.Raw] | None


class _Event(msgspec.Struct):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _Refusal(msgspec.Struct):
    code: int = 500


_T = TypeVar("_T")
_Shape = TypeVar("_Shape", bound=Object)
_Gist = TypeVar("_Gist")


class Watch(Generic[_Shape, _Gist]):
    """Keeps what `gist_of` makes of each object, by name. None leaves one out. Its methods raise `DiscoveryError`."""

    def __init__(
        self, config: DiscoverConfig, subject: Subject, shape: type[_Shape], gist_of: Callable[[_Shape], _Gist | None]
    ) -> None:
        self._config = config
        self._subject = subject
        self._shape = shape
        self._gist_of = gist_of
        self._gists: dict[str, _Gist] = {}
        self._version = ""

    async def look(self) -> Mapping[str, _Gist]:
        self._gists, query = {}, dict[str, str]()
        for _ in range(_MAX_OBJECTS):
            async with ask(self._config, self._subject, _LIST_TIMEOUT_S, limit=_PAGE_OBJECTS, **query) as body:
                page = self._decode(await self._read_page(body), _Page)
            for item in page.items or ():
                self._note(self._decode(item, self._shape))
            if not page.metadata.next_page:
                self._version = page.metadata.resource_version
                return self._gists
            query = {"_continue": page.metadata.next_page}
        raise self._too_many()

    async def follow(self, report: Callable[[Mapping[str, _Gist]], None]) -> None:
        """Report after each list, and after each change. Ends only by failing."""
        while True:
            report(await self.look())
            with suppress(ExpiredError):
                for _ in range(_WATCHES_FOR_EACH_LIST):
                    began_s = time.monotonic()
                    await self._watch(report)
                    await _pace(began_s)
            await _pace(began_s)

    async def _watch(self, report: Callable[[Mapping[str, _Gist]], None]) -> None:
        query = {"resource_version": self._version, "allow_watch_bookmarks": True, "timeout_seconds": _WATCH_S}
        async with ask(self._config, self._subject, _WATCH_S + _WATCH_GRACE_S, watch=True, **query) as body:
            async for line in body:
                event = self._decode(line, _Event)
                if event.type == "ERROR":
                    raise failure(self._decode(event.object, _Refusal).code, self._subject)
                changed = self._decode(event.object, self._shape)
                self._version = changed.metadata.resource_version
                if event.type != "BOOKMARK" and self._note(changed, is_deleted=event.type == "DELETED"):
                    report(self._gists)
                await asyncio.sleep(0)  # lines that are buffered come without a turn of the loop

    def _note(self, one: _Shape, *, is_deleted: bool = False) -> bool:
        """True if that changes anything."""
        name, gist = one.metadata.name, None if is_deleted else self._gist_of(one)
        if gist is None:
            return self._gists.pop(name, None) is not None
        earlier, self._gists[name] = self._gists.get(name), gist
        if len(self._gists) > _MAX_OBJECTS:
            raise self._too_many()
        return gist != earlier

    async def _read_page(self, body: aiohttp.StreamReader) -> bytearray:
        page = bytearray()
        async for chunk in body.iter_any():
            page += chunk
            if len(page) > _MAX_PAGE_BYTES:
                raise self._too_many()
        return page

    def _decode(self, data: bytes | bytearray | msgspec.Raw, shape: type[_T]) -> _T:
        try:
            return msgspec.json.decode(data, type=shape)
        except (msgspec.DecodeError, RecursionError):
            fix = "check that this is a Kubernetes API server"
            raise DiscoveryError(f"the answer is not about {self._subject.plural}; {fix}") from None

    def _too_many(self) -> DiscoveryError:
        return DiscoveryError(f"too many {self._subject.plural} match; narrow {self._subject.chosen_by}")


async def _pace(began_s: float) -> None:
    """A server that ends each watch at once must not be called in a tight loop."""
    await asyncio.sleep(max(began_s + _MIN_WATCH_S - time.monotonic(), 0))
