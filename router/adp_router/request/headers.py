"""Which of a client's headers go on to the engine, and which of them the router reads."""

import hmac
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct

from adp_router.peer.headers import OURS

RawHeaders = Sequence[tuple[bytes, bytes]]

MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 128
HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
REQUEST_ID = b"x-request-id"
OURS_IN_REPLIES = frozenset({REQUEST_ID, b"request-id"})
"""With those that start with `OURS`, the headers of a reply that the router sets in place of the engine's."""
PIN, STRICT = b"x-data-parallel-rank", b"x-data-parallel-strict"
ENGINES_CONVERSATIONS = (b"x-session-id", b"x-correlation-id", b"x-session-affinity", b"x-multi-turn-session-id")
"""Those that TensorRT-LLM reads too."""
CONVERSATIONS = (*ENGINES_CONVERSATIONS, b"x-claude-code-session-id", b"thread-id", b"session-id", b"session_id")
"""The first of these names the conversation. The last three are Codex's, whose subagents have threads of their own."""
SUBAGENT = b"x-claude-code-agent-id"
"""Tells a subagent's conversation from that of its session."""
CREDENTIALS = (b"authorization", b"x-api-key")

# The body goes on whole and decoded, and the reply has to come back plain for its usage to be read.
_DROPPED = HOP_BY_HOP | {b"host", b"content-length", b"content-encoding", b"accept-encoding", b"expect", PIN, STRICT}
_READ = frozenset({REQUEST_ID, PIN, STRICT, b"connection", SUBAGENT, *CONVERSATIONS})


class Headers(Struct, gc=False):
    passed: bytes
    """The lines that go on, less the credentials."""
    credentials: bytes
    read: dict[bytes, bytes]


def sort_headers(raw: RawHeaders, also_dropped: frozenset[bytes] = frozenset()) -> Headers:
    passed = credentials = b""
    read: dict[bytes, bytes] = {}
    for header in raw:
        key, is_read, goes_on = _kind_of(header[0])
        if is_read:
            read[key] = read[key] + b"," + header[1] if key in read and key == b"connection" else header[1]
        if not goes_on or key in also_dropped:
            continue
        if key in CREDENTIALS:
            credentials += b"%b: %b\r\n" % header
        else:
            passed += b"%b: %b\r\n" % header
    if (named := read.pop(b"connection", None)) and not also_dropped and (names := named_by_connection(named)):
        return sort_headers(raw, names)
    return Headers(passed, credentials, read)


@lru_cache(256)
def _kind_of(name: bytes) -> tuple[bytes, bool, bool]:
    """Its name in lower case, whether the router reads it, and whether it goes on."""
    key = name.lower()
    return key, key in _READ or key.startswith(OURS), key not in _DROPPED and not key.startswith(OURS)


def named_by_connection(value: bytes) -> frozenset[bytes]:
    """The further headers that a `Connection` header marks as meant for this hop alone."""
    if value in (b"keep-alive", b"close"):
        return frozenset()
    return frozenset(name.strip() for name in value.lower().split(b","))


def values_of(raw: RawHeaders, name: bytes) -> list[bytes]:
    return [value for key, value in raw if key.lower() == name]


def text_of(raw: RawHeaders, name: bytes) -> str | None:
    """Of the first header with that name."""
    return next((value.decode(errors="surrogateescape") for value in values_of(raw, name)), None)


def bearer_token(raw: RawHeaders) -> bytes:
    scheme, _, text = next(iter(values_of(raw, b"authorization")), b"").partition(b" ")
    return text.strip() if scheme.lower() == b"bearer" else b""


def is_among(token: bytes, tokens: Iterable[str]) -> bool:
    """Takes the same time wherever the texts differ."""
    is_known = False
    for known in tokens:
        is_known |= hmac.compare_digest(token, known.encode())
    return is_known
