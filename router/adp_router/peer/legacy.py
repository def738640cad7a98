"""All that is only for peers with no table of ranks: those of release 0.1.0, and a front that names no model.

Such a front knows nothing of the engines behind its sidecar, so the sidecar has to make some choices for it.
"""

import re

from adp_router.config.salts import bars_on
from adp_router.messages.catalog import Catalog
from adp_router.messages.placement import FrontChoice
from adp_router.messages.results import Result

FROZEN_HEADER = "x-adp-frozen"

_CODE = re.compile(rb'"code":"(\w{1,64})"')
_CODE_OF_MESSAGE = {b"can be reached": "upstream_unreachable"}  # the Messages API's errors have no code
_SMALLER_ANSWERS_IN_A_ROW = 8


# The sidecar's end.


def leaves_choices(choice: FrontChoice) -> bool:
    """Whether the sidecar takes another rank where the chosen one's engine lacks an adapter or a stored response."""
    return choice.rank_id is None


def searches_on(choice: FrontChoice, previous_response: str | None, result: Result) -> bool:
    """The front cannot ask each of this sidecar's engines for a stored response."""
    is_missed = result in (Result.RESPONSE_ELSEWHERE, Result.UNREACHABLE)
    return leaves_choices(choice) and previous_response is not None and is_missed


def health_headers(catalog: Catalog) -> dict[str, str]:
    """The front moves its requests when this says that all ranks have frozen."""
    return {FROZEN_HEADER: "1"} if _is_frozen(catalog) else {}


def ends_stalled(choice: FrontChoice, catalog: Catalog) -> bool:
    """If only some have, the front learns of it when the sidecar ends their requests."""
    return leaves_choices(choice) and not _is_frozen(catalog)


def completed_bars(choice: FrontChoice, route: str, bars: frozenset[str]) -> frozenset[str]:
    """Such a front may bar whole engines and know nothing of their releases."""
    if not leaves_choices(choice) or any("<" in bar for bar in bars):
        return bars
    return bars | {bar for bar in bars_on(route) if "<" in bar}


def _is_frozen(catalog: Catalog) -> bool:
    return all(listing.is_frozen for listing in catalog.pools.values())


# The front's end.


def own_error_code(headers: dict[bytes, bytes], body: bytes) -> str | None:
    """Such a sidecar marks the replies of its engines with their rank, and its own with an id alone."""
    if b"x-request-id" not in headers or b"x-adp-rank" in headers:
        return None
    if found := _CODE.search(body):
        return found[1].decode()
    return next((code for words, code in _CODE_OF_MESSAGE.items() if words in body), "")


class RankCount:
    """How many ranks a sidecar has, by its JSON probe. Those of its several models may differ in number."""

    def __init__(self) -> None:
        self._smaller: list[int] = []

    def follow(self, known: int, answered: int) -> int:
        self._smaller = [] if answered >= known else [*self._smaller, answered]
        if len(self._smaller) < _SMALLER_ANSWERS_IN_A_ROW:
            return max(known, answered)
        count, self._smaller = max(self._smaller), []
        return max(count, 1)
