"""What happened to one request: the source of its log line and its metrics."""

import time

from msgspec import Struct

from adp_router.messages.bills import Bill, Delivered, bill_for
from adp_router.messages.placement import Placement

CLIENT_LEFT = 499
BY_GATEWAY, BY_DEADLINE = UNSEEN = "gateway", "deadline"
"""How the lease of a reply that the router has not seen may end: with its gRPC stream, or by the clock."""


class RequestRecord(Struct, gc=False):
    id: str
    route: str
    arrived_s: float
    client_request_id: str | None = None
    tenant: str | None = None
    pool: str = ""
    rank: str = ""
    status: int = CLIENT_LEFT
    ended_by: str = "client"
    error: str | None = None
    prompt_tokens: int | None = None
    matched_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    fallback: str | None = None
    attempts: int = 0
    stale_connections: int = 0
    read_s: float | None = None
    """From arrival until its prompt was read."""
    placement_s: float | None = None
    ttft_s: float | None = None
    duration_s: float = 0.0
    arm: str | None = None
    prefill_rank: str | None = None
    unpaired: str | None = None
    prefill_s: float | None = None
    """From sending the prefill leg to its reply."""
    handover_s: float | None = None
    """From that reply to sending the decode leg."""
    transfer_s: float | None = None
    """From that reply to a stream's first token."""
    is_errand: bool = False
    """An engine was asked, but no policy chose it."""
    delivered: Delivered | None = None
    """Set if the request is this router's to bill."""

    def placed(self, placement: Placement, after_s: float) -> None:
        first = placement.leases[0]
        self.rank, self.matched_tokens = placement.leases[-1].rank_id, first.matched_tokens
        self.prefill_rank, self.unpaired = first.rank_id if placement.pairing else None, placement.unpaired
        self.cached_tokens = self.prefill_s = self.handover_s = self.transfer_s = None
        self.fallback = self.fallback or placement.fallback
        if self.placement_s is None:
            self.placement_s = after_s

    def bill(self) -> Bill | None:
        if (delivered := self.delivered) is None:
            return None
        cached = self.cached_tokens
        if cached is None and not self.is_paired:  # a decode rank counts all that it fetched
            cached = delivered.cached_tokens
        return bill_for(delivered, cached, self.prompt_tokens or 0, self.matched_tokens or 0)

    @property
    def is_paired(self) -> bool:
        return self.prefill_rank is not None and self.unpaired is None

    def line(self, why: str | None, held_s: float | None, bill: Bill | None) -> dict[str, object]:
        """`why` and `held_s` are what only the scheduler knows of the last attempt."""
        placement_ms, held_ms, ttft_ms, duration_ms = _in_ms(self.placement_s, held_s, self.ttft_s, self.duration_s)
        line: dict[str, object] = {
            "time": int(time.time() * 1000) / 1000,
            "request_id": self.id,
            "client_request_id": self.client_request_id,
            "tenant": self.tenant,
            "route": self.route,
            "pool": self.pool or None,
            "arm": self.arm,
            "rank": self.rank or None,
            "why": why,
            "status": self.status,
            "ended_by": self.ended_by,
            "error": self.error,
            "prompt_tokens": self.prompt_tokens,
            "matched_tokens": self.matched_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": (bill and bill.output) or self.output_tokens,
            "billed": bill and bill.tokens,
            "estimated": bill and list(bill.estimated),
            "fallback": self.fallback,
            "attempts": self.attempts,
            "placement_ms": placement_ms,
            "held_ms": held_ms,
            "ttft_ms": ttft_ms,
            "duration_ms": duration_ms,
        }
        if self.prefill_rank or self.unpaired:
            times = _in_ms(self.prefill_s, self.handover_s, self.transfer_s)
            line |= {"prefill_rank": self.prefill_rank, "unpaired": self.unpaired}
            line |= zip(("prefill_ms", "handover_ms", "transfer_ms"), times, strict=True)
        return line


def is_failure(status: int, ended_by: str) -> bool:
    return status >= 500 or ended_by in ("upstream", "timeout")


def _in_ms(*times_s: float | None) -> list[float | None]:
    return [None if seconds is None else int(seconds * 100_000) / 100 for seconds in times_s]
