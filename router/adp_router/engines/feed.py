"""A feed keeps one rank's mirror true to the engine, and says so when it cannot."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from adp_router.cache.changes import Changes
from adp_router.cache.mirror import Cleared, Event, Mirror
from adp_router.engines.events import ReuseEvent


class Sink(NamedTuple):
    mirror: Mirror
    on_outcome: Callable[[str, int], None]
    """Takes an outcome (applied, orphaned, unreadable, replayed, gap or restart), and how often it came about."""
    on_change: Callable[[], None]
    """Called when the mirror's block size or completeness has changed."""
    on_forget: Callable[[], None]
    """Called when what was known of the rank no longer holds."""
    on_adapter: Callable[[str], None]
    on_reuse: Callable[[ReuseEvent], object] = lambda event: True
    """Takes the events of other cache groups and tiers, and says whether it could place them."""
    on_break: Callable[[bool], None] = lambda has_restarted: None
    """Called when events were missed, or the engine has restarted. A flush is none, unless it is replayed."""


class Feed(ABC):
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.is_connected = False
        self.is_replaying = False
        self.heard_s: float | None = None
        """When events last came, by the monotonic clock."""

    @abstractmethod
    async def run(self) -> None:
        """Follow the engine until cancelled."""

    async def follow(self) -> None:
        """`run`, for a caller that starts it again if it fails. A failure may have cost events."""
        try:
            await self.run()
        except Exception:
            self.lose()
            raise

    def apply(self, events: Iterable[Event | ReuseEvent | None], until_s: float = math.inf) -> bool:
        """False if it stopped because the monotonic clock had passed `until_s`, so that events may be left."""
        self.heard_s = time.monotonic()
        sink = self.sink
        mirror = sink.mirror
        before = mirror.block_size, mirror.partial, mirror.epoch
        readable = orphaned = unreadable = 0
        is_done = True
        for event in events:
            if event is None:
                unreadable += 1
            elif isinstance(event, Changes):
                readable += len(event.events)
                orphaned += mirror.apply(event)
                for adapter in event.adapters:
                    sink.on_adapter(adapter)
            else:
                readable += 1
                orphaned += mirror.apply(event) if isinstance(event, Event) else not sink.on_reuse(event)
                if self.is_replaying and isinstance(event, Cleared):
                    sink.on_break(False)  # a flush may have emptied the other tiers too, and no event says so
            if time.monotonic() > until_s:
                is_done = False
                break
        for outcome, count in (("applied", readable - orphaned), ("orphaned", orphaned), ("unreadable", unreadable)):
            if count:
                sink.on_outcome(outcome, count)
        if mirror.epoch != before[2]:
            sink.on_forget()
        if (mirror.block_size, mirror.partial, mirror.epoch) != before:
            sink.on_change()
        return is_done

    def restart(self) -> None:
        """The engine has started afresh."""
        self.sink.on_outcome("restart", 1)
        self._forget(partial=False)

    def lose(self) -> None:
        """Events were missed. Any of them may have been a removal, so no block can be vouched for."""
        if self.sink.mirror.block_size is not None or not self.sink.mirror.partial:
            self.sink.on_outcome("gap", 1)
            self._forget(partial=True)

    def _forget(self, *, partial: bool) -> None:
        self.sink.mirror.forget(partial=partial)
        self.sink.on_break(not partial)
        self.sink.on_forget()
        self.sink.on_change()
