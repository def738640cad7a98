"""Tells which session a request continues: by its session header, or else by its prefix. Nobody says when one ends."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from adp_router.cache.kernels import Keys

_MAX_SESSIONS = 2**16
_MAX_TWINS = 256
_CHANGING_TOKENS = 16  # a chat template ends a prompt with words that the next turn may lack


def is_aside(tokens: int, history_tokens: int) -> bool:
    """Agents send short requests on the side, as for a title. Halve the history for each, as it may be compacted."""
    return 2 * tokens < history_tokens


@dataclass(slots=True, eq=False)
class Session:
    name: Hashable | None
    tokens: int = 0
    """Of its last prompt."""
    tail: int | None = None
    """The key of a block near the end of that prompt, which its next turn will have too."""
    tail_blocks: int = 0
    running: int = 0
    has_lost: bool = False
    """Its last turn found its history evicted."""
    unforeseen_loss: float = 0.0
    """The share of its last turn's expected match that the engine turned out not to have."""
    replied_s: float | None = None


class Sessions:
    def __init__(self) -> None:
        self._recent: OrderedDict[Session, None] = OrderedDict()
        self._named: dict[Hashable, Session] = {}
        self._by_tail: dict[int, dict[Session, None]] = {}
        """Samples of one prompt have the same tail until their second turns."""

    def take_turn(self, name: Hashable | None, keys: Keys, block_size: int, tokens: int) -> tuple[Session, int]:
        """Gives the prompt's session, and how many of its tokens that session has sent before."""
        session = (self._continued(keys, tokens) if name is None else self._named.get(name)) or self._start(name)
        self._recent.move_to_end(session)
        blocks = session.tail_blocks
        repeated = blocks * block_size if 0 < blocks <= len(keys) and keys.item(blocks - 1) == session.tail else 0
        if is_aside(tokens, session.tokens):
            session.tokens //= 2
            return session, repeated
        self._drop_tail(session)
        session.tokens = tokens
        session.tail_blocks = blocks = min(max(tokens - _CHANGING_TOKENS, 0) // block_size, len(keys))
        session.tail = keys.item(blocks - 1) if blocks else None
        if name is None and session.tail is not None:
            twins = self._by_tail.setdefault(session.tail, {})
            twins[session] = None
            if len(twins) > _MAX_TWINS:
                del twins[next(iter(twins))]
        return session, repeated

    def _continued(self, keys: Keys, tokens: int) -> Session | None:
        """One that still waits for its reply cannot have sent this."""
        for tail in filter(self._by_tail.__contains__, reversed(keys.tolist())):
            for session in self._by_tail[tail]:
                if not session.running and session.tokens < tokens:
                    return session
        return None

    def _start(self, name: Hashable | None) -> Session:
        session = Session(name)
        self._recent[session] = None
        if name is not None:
            self._named[name] = session
        if len(self._recent) > _MAX_SESSIONS:
            oldest, _ = self._recent.popitem(last=False)
            self._named.pop(oldest.name, None)
            self._drop_tail(oldest)
        return session

    def _drop_tail(self, session: Session) -> None:
        if session.tail is not None and (twins := self._by_tail.get(session.tail)) is not None:
            twins.pop(session, None)
            if not twins:
                del self._by_tail[session.tail]
