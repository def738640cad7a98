"""A few facts of the decisions that have made way, so that a search can tell an expired id from an unknown one."""

from collections import deque
from typing import NamedTuple

from adp_router.messages.record import RequestRecord

MAX_EXPIRED = 16_384
SHORT_ID = 8
"""So many characters of an id are listed, and are enough to find it."""


class Remains(NamedTuple):
    request_id: str
    client_id_hash: int | None
    """A client's own id may be long."""
    unix_s: float
    rank: str | None
    status: int | None
    ttft_s: float | None


class Expired:
    def __init__(self) -> None:
        # Plain tuples, which are quicker to make, and which the garbage collector soon stops visiting.
        self._remains: deque[tuple[str, int | None, float, str | None, int | None, float | None]]
        self._remains = deque(maxlen=MAX_EXPIRED)

    def add(self, request_id: str, unix_s: float, rank: str | None, record: RequestRecord | None) -> None:
        """With no record, the request still runs."""
        if record is None:
            self._remains.append((request_id, None, unix_s, rank, None, None))
        else:
            named = hash(record.client_request_id) if record.client_request_id else None
            self._remains.append((request_id, named, unix_s, rank, record.status, record.ttft_s))

    def find(self, wanted: str) -> Remains | None:
        named, may_be_short = hash(wanted), len(wanted) >= SHORT_ID
        for remains in reversed(self._remains):
            if remains[1] == named or (may_be_short and remains[0].startswith(wanted)):
                return Remains(*remains)
        return None
