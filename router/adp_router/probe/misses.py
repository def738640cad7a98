"""The recent probes of requests that one target has left without an answer in time."""

from collections import deque

_LASTS_S = 60.0
_KEPT = 32
_LEAST_QUERIES = 3
_LEAST_SHARE = 0.05


class Misses:
    """Only a miss is written down. Tickets count up, so they tell how many queries there were meanwhile."""

    def __init__(self) -> None:
        self._rounds: deque[tuple[float, int, int]] = deque(maxlen=_KEPT)

    def add(self, now_s: float, first_ticket: int, queries: int) -> None:
        self._rounds.append((now_s, first_ticket, queries))

    def are_frequent(self, now_s: float, last_ticket: int) -> bool:
        recent = [(ticket, queries) for at_s, ticket, queries in self._rounds if now_s - at_s < _LASTS_S]
        missed = sum(queries for _, queries in recent)
        return missed >= _LEAST_QUERIES and missed >= _LEAST_SHARE * (last_ticket - min(recent)[0] + 1)
