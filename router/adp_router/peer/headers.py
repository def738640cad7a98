"""The headers by which a front tells its sidecar what it has decided, and the sidecar what came of it."""

from contextlib import suppress
from functools import lru_cache
from math import inf
from urllib.parse import quote, unquote

from msgspec import Struct

from adp_policies.legs import Leg
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import FrontChoice, PlacementRequest, RankLease
from adp_router.messages.results import Result
from adp_router.peer import legacy

OURS = b"x-adp-"
TOKEN = b"x-adp-peer-token"
BARRED = b"x-adp-barred-engines"
"""It can only narrow where a request goes, so it counts from anyone."""
RESULT = "x-adp-result"

_HELD = b"x-adp-held-ms"
_RESULT_OF_CODE = {
    "upstream_unreachable": Result.UNREACHABLE,
    "upstream_failed": Result.RESET,
    "upstream_closed": Result.STALE,
    "upstream_timeout": Result.TIMEOUT,
    "transfer_failed": Result.TRANSFER_FAILED,
}
_TOLD = {result.encode(): result for result in (*_RESULT_OF_CODE.values(), Result.REFUSED)}
_LEGS = {leg.encode(): leg for leg in Leg}
_quoted = lru_cache(1024)(quote)
_MAX_COUNT = 2**31 - 1
_PRIORITY_OFFSET = 100  # so that the header holds a whole number
_MAX_DIGITS = 20
_COUNTS = {
    OURS + name: b"%d" % _PRIORITY_OFFSET if name == b"priority" else b"0"
    for name in b"prompt-tokens matched-tokens max-hold-ms rank ticket priority streams lease-ms".split()
}
"""The headers that hold whole numbers, each with its default."""
_MOST = [{b"x-adp-ticket": 2**64, b"x-adp-priority": 2 * _PRIORITY_OFFSET}.get(name, _MAX_COUNT) for name in _COUNTS]


class FromPeer(Struct, gc=False):
    request_id: str
    model: str | None
    adapter: str | None
    prompt_tokens: int
    streams: bool
    priority: int
    choice: FrontChoice
    leg: Leg | None
    lease_s: float
    """For how long the transfer parameters in its body may still be sent on."""


def write_request(lease: RankLease, router_id: str, request: PlacementRequest, lease_s: float) -> bytes:
    text = f"{BARRED.decode()}: {','.join(request.barred_engines)}\r\n" if request.barred_engines else ""
    if lease.address.peer_token is None:
        return text.encode()
    if (adapter := request.prompt.scope.adapter) is not None:
        text += f"x-adp-adapter: {_quoted(adapter[:256])}\r\n"
    if lease.leg is not None:
        text += f"x-adp-leg: {lease.leg}\r\n"
    if lease_s < inf:
        text += f"x-adp-lease-ms: {int(lease_s * 1000)}\r\n"
    if lease.remote_id is not None:
        text += f"x-adp-rank-id: {_quoted(lease.remote_id)}\r\n"
    return (
        f"x-adp-peer-token: {lease.address.peer_token}\r\n"
        f"x-adp-router: {router_id}\r\n"
        f"x-adp-request-id: {request.request_id}\r\n"
        f"x-adp-model: {_quoted(request.prompt.scope.model[:256])}\r\n"
        f"x-adp-rank: {lease.pin}\r\n"
        f"x-adp-ticket: {lease.ticket}\r\n"
        f"x-adp-prompt-tokens: {request.prompt.length}\r\n"
        f"x-adp-matched-tokens: {lease.matched_tokens}\r\n"
        f"x-adp-streams: {1 if request.streams and lease.leg is not Leg.PREFILL else 0}\r\n"
        f"x-adp-priority: {request.priority + _PRIORITY_OFFSET}\r\n"
        f"x-adp-max-hold-ms: {int(lease.max_hold_s * 1000)}\r\n{text}"
    ).encode()


def read_request(read: dict[bytes, bytes]) -> FromPeer | None:
    """Call this only for a peer. None if it has made no choice."""
    if b"x-adp-rank" not in read:
        return None
    texts = list(map(read.get, _COUNTS, _COUNTS.values()))
    if not all(map(bytes.isdigit, texts)) or max(map(len, texts)) > _MAX_DIGITS:
        name = next(name for name, text in zip(_COUNTS, texts, strict=True) if not text.isdigit() or text[_MAX_DIGITS:])
        raise RefusedError(400, "bad_peer_header", f"The header {name.decode()} is not a whole number.")
    prompt_tokens, matched, hold_ms, rank, ticket, priority, streams, lease_ms = map(min, map(int, texts), _MOST)
    model, adapter, rank_id = map(_name, map(read.get, (b"x-adp-model", b"x-adp-adapter", b"x-adp-rank-id")))
    router, request_id = _word(read.get(b"x-adp-router", b"")), _word(read.get(b"x-adp-request-id", b""))
    choice = FrontChoice(router, rank, rank_id, ticket, min(matched, prompt_tokens), hold_ms / 1000)
    leg, lease_s = _LEGS.get(read.get(b"x-adp-leg", b"")), lease_ms / 1000 if b"x-adp-lease-ms" in read else inf
    priority -= _PRIORITY_OFFSET
    return FromPeer(request_id, model, adapter, prompt_tokens, bool(streams), priority, choice, leg, lease_s)


@lru_cache(256)
def _name(quoted: bytes | None) -> str | None:
    return unquote(quoted) if quoted else None


def _word(text: bytes) -> str:
    return text[:64].decode() if text.isalnum() else quote(text[:64])


def result_of_error(status: int, code: str) -> Result | None:
    """What a sidecar's own error means to its front. None where the status means what it would from an engine."""
    is_unsent = status in (429, 503) and code != "shutting_down"  # which also ends requests that an engine has
    return _RESULT_OF_CODE.get(code) or (Result.REFUSED if is_unsent else None)


def read_result(status: int, headers: dict[bytes, bytes], body: bytes) -> Result | None:
    """None if the reply is an engine's own."""
    if (told := headers.get(RESULT.encode())) is not None:
        return _TOLD.get(told)
    code = legacy.own_error_code(headers, body)
    return None if code is None else result_of_error(status, code)


def write_hold(held_s: float) -> bytes:
    return b"%b: %d\r\n" % (_HELD, held_s * 1000)


def read_hold(headers: dict[bytes, bytes]) -> float:
    if _HELD in headers:
        with suppress(ValueError):
            return min(max(int(headers[_HELD]), 0), _MAX_COUNT) / 1000
    return 0.0
