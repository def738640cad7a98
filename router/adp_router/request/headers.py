"""Which of a client's headers go on to the engine, and which of them the router reads."""

import hmac
from collections.abc import Iterable, Sequence
from functools import lru_cache
from urllib.parse import quote, unquote

from aiohttp import web
from msgspec import Struct

from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import FrontChoice, Placement, PlacementRequest

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
OURS = b"x-adp-"
REQUEST_ID = b"x-request-id"
PIN, STRICT = b"x-data-parallel-rank", b"x-data-parallel-strict"
CONVERSATIONS = (b"x-session-id", b"x-correlation-id", b"x-session-affinity", b"x-multi-turn-session-id")
BARRED = b"x-adp-barred-engines"
"""It can only narrow where a request goes, so it counts from anyone."""
CREDENTIALS = (b"authorization", b"x-api-key")

# The body goes on whole and decoded, and the reply has to come back plain for its usage to be read.
_DROPPED = HOP_BY_HOP | {b"host", b"content-length", b"content-encoding", b"accept-encoding", b"expect", PIN, STRICT}
_READ = frozenset({REQUEST_ID, PIN, STRICT, b"connection", *CONVERSATIONS})
_quoted = lru_cache(64)(quote)
_MAX_COUNT = 2**31 - 1
_PRIORITY_OFFSET = 100  # so that the header holds a whole number


class Headers(Struct):
    passed: bytes
    """The lines that go on, less the credentials."""
    credentials: bytes
    read: dict[bytes, bytes]


class FromPeer(Struct):
    request_id: str
    model: str | None
    adapter: str | None
    prompt_tokens: int
    streams: bool
    priority: int
    choice: FrontChoice


def sort_headers(raw: Sequence[tuple[bytes, bytes]], also_dropped: frozenset[bytes] = frozenset()) -> Headers:
    passed = credentials = b""
    read: dict[bytes, bytes] = {}
    for header in raw:
        key = header[0].lower()
        if key in _READ or key.startswith(OURS):
            read[key] = read[key] + b"," + header[1] if key == b"connection" and key in read else header[1]
            if key not in _READ:
                continue
        if key in _DROPPED or key in also_dropped:
            continue
        if key in CREDENTIALS:
            credentials += b"%b: %b\r\n" % header
        else:
            passed += b"%b: %b\r\n" % header
    if (named := read.pop(b"connection", None)) and not also_dropped and (names := named_by_connection(named)):
        return sort_headers(raw, names)
    return Headers(passed, credentials, read)


def named_by_connection(value: bytes | None) -> frozenset[bytes]:
    """The further headers that a `Connection` header marks as meant for this hop alone."""
    if value is None or value in (b"keep-alive", b"close"):
        return frozenset()
    return frozenset(name.strip() for name in value.lower().split(b","))


def bearer_token(request: web.BaseRequest) -> bytes:
    scheme, _, text = request.headers.get("authorization", "").partition(" ")
    return text.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def is_among(token: bytes, tokens: Iterable[str]) -> bool:
    """Takes the same time wherever the texts differ."""
    return sum(hmac.compare_digest(token, known.encode()) for known in tokens) > 0


def for_sidecar(grant: Placement, router_id: str, ask: PlacementRequest) -> bytes:
    adapter = ask.prompt.scope.adapter
    of_adapter = "" if adapter is None else f"x-adp-adapter: {_quoted(adapter[:256])}\r\n"
    return (
        f"x-adp-peer-token: {grant.peer_token}\r\n"
        f"x-adp-router: {router_id}\r\n"
        f"x-adp-request-id: {ask.request_id}\r\n"
        f"x-adp-model: {_quoted(ask.prompt.scope.model[:256])}\r\n"
        f"x-adp-rank: {grant.pin}\r\n"
        f"x-adp-ticket: {grant.ticket}\r\n"
        f"x-adp-prompt-tokens: {ask.prompt.length}\r\n"
        f"x-adp-matched-tokens: {grant.matched_tokens}\r\n"
        f"x-adp-streams: {ask.streams:d}\r\n"
        f"x-adp-priority: {ask.priority + _PRIORITY_OFFSET}\r\n"
        f"x-adp-max-hold-ms: {int(grant.max_hold_s * 1000)}\r\n{of_adapter}"
    ).encode()


def from_peer(read: dict[bytes, bytes], peer_tokens: Sequence[str]) -> FromPeer | None:
    """What a front router says of the request. None if the sender is no peer, or has made no choice."""
    token = read.get(b"x-adp-peer-token")
    if token is None or b"x-adp-rank" not in read or not is_among(token, peer_tokens):
        return None

    def count(name: bytes, most: int = _MAX_COUNT, default: bytes = b"0") -> int:
        value = read.get(OURS + name, default)
        if not value.isdigit() or len(value) > 20:
            raise RefusedError(400, "bad_peer_header", f"The header x-adp-{name.decode()} is not a whole number.")
        return min(int(value), most)

    def word(name: bytes) -> str:
        return quote(read.get(OURS + name, b"")[:64])

    prompt_tokens = count(b"prompt-tokens")
    matched_tokens = count(b"matched-tokens", prompt_tokens)
    hold_s = count(b"max-hold-ms") / 1000
    choice = FrontChoice(word(b"router"), count(b"rank"), count(b"ticket", 2**64), matched_tokens, hold_s)
    model, adapter = (unquote(read.get(name, b"")) or None for name in (b"x-adp-model", b"x-adp-adapter"))
    priority = count(b"priority", 2 * _PRIORITY_OFFSET, b"%d" % _PRIORITY_OFFSET) - _PRIORITY_OFFSET
    return FromPeer(word(b"request-id"), model, adapter, prompt_tokens, bool(count(b"streams")), priority, choice)
