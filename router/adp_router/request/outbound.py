"""The headers that the router writes, as HTTP/1 lines: on a request to its rank, and on the reply to its client."""

from adp_router.messages.placement import Address, RankLease
from adp_router.peer import headers as peer
from adp_router.prompts.apis import Api
from adp_router.request.context import RequestContext
from adp_router.request.headers import REQUEST_ID


def passed_on(context: RequestContext) -> bytes:
    """The client's own, whatever the rank."""
    headers = context.headers
    if REQUEST_ID in headers.read:
        return headers.passed
    return b"%bx-request-id: %b\r\n" % (headers.passed, context.record.id.encode())


def authorization(address: Address) -> bytes:
    return b"authorization: Bearer %b\r\n" % address.api_key.encode() if address.api_key else b""


def for_rank(context: RequestContext, lease: RankLease, router_id: str, lease_s: float) -> bytes:
    """The credentials, the pin, and what a sidecar is told. The request has to be sent on within `lease_s`."""
    lines = authorization(lease.address) if lease.address.api_key else context.headers.credentials
    if lease.address.is_sidecar:
        lines += peer.write_request(lease, router_id, context.wanted, lease_s)
    return lines if lease.pin is None else b"%bX-data-parallel-rank: %d\r\n" % (lines, lease.pin)


def for_client(context: RequestContext, lease: RankLease) -> bytes:
    record = context.record
    added = f"x-request-id: {record.id}\r\nx-adp-rank: {lease.rank_id}\r\n"
    if context.route.family is Api.MESSAGES:
        added += f"request-id: {record.id}\r\n"
    if record.prefill_rank is not None:
        added += f"x-adp-prefill-rank: {record.prefill_rank}\r\n"
    lines = f"{added}x-adp-matched-tokens: {record.matched_tokens}\r\n".encode()
    return lines + peer.write_hold(lease.held_s) if lease.held_s and context.peer is not None else lines
