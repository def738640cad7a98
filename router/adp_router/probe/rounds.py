"""The probes of one turn of the loop, which go out and come back together."""

import asyncio
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson
from numba import types

from adp_policies import BoolArray, IntArray
from adp_policies.compiled import kernel
from adp_router.cache.keys import HASH_NAME, LOOKAHEAD_HASH_NAME, NO_LOOKAHEAD, Lookahead, Prompt
from adp_router.fleet.matching import ProbeReport
from adp_router.probe import frames, json_form

if TYPE_CHECKING:
    from adp_router.reuse.chunks import Search

_PLAIN = frames.ANSWERED | frames.HAS_LOAD


class RowLayout(NamedTuple):
    """Where the rows of each rank are in a round's answers, which hold all of one target's before the next one's."""

    layout: int
    spans: dict[object, tuple[int, int]]
    """For each target: the rows of the targets before it, and its own, for one query."""
    seats: IntArray
    """For each rank: those two numbers of its target, and its place there. It has no rows if it has no target."""


class Round:
    """Queries with consecutive tickets. Each form of them is written once, however many targets take it."""

    extras: "dict[int, tuple[IntArray | None, Search | None]] | None" = None
    """By query, for the pools that have them: the reuse that was reported, and the search of the chunk directory."""

    def __init__(self, first_ticket: int) -> None:
        self.first_ticket = first_ticket
        self.prompts: list[Prompt] = []
        self.futures: list[asyncio.Future[ProbeReport | None]] = []
        self.asked: BoolArray | None = None
        """The ranks whose endpoints are asked, if not all."""
        self.is_refresh = False
        """No request is behind it."""
        self.due: dict[Any, int] = {}
        """How many answers each target still owes."""
        self.timer: asyncio.TimerHandle | None = None
        self._json: dict[int, orjson.Fragment] = {}
        self._written: dict[object, bytes] = {}

    def begin(self, row_layout: RowLayout, own: IntArray) -> None:
        self.row_layout = row_layout
        self.own = own
        """This router's load when the queries left."""
        self.queries = len(self.prompts)
        self._answers = bytearray(self.queries * len(row_layout.seats) * frames.ROW_BYTES)

    def as_frames(self, hello: frames.Hello) -> bytes:
        """A prompt that is too long for a frame is asked about in part."""
        form = hello.block_size, hello.hash, hello.model, hello.lookaheads
        if (written := self._written.get(form)) is None:
            block_size = hello.block_size if hello.hash in (HASH_NAME, LOOKAHEAD_HASH_NAME) else None
            parts = []
            for ticket, prompt in enumerate(self.prompts, self.first_ticket):
                known = min(prompt.known, frames.MAX_QUERY_TOKENS)
                last_token = prompt.last_token if known == prompt.known else None
                model = prompt.scope.model if hello.model is None else hello.model
                if block_size is None:
                    parts.append(frames.write_tokens(ticket, prompt.scope, prompt.tokens[:known], last_token))
                elif hello.lookaheads:
                    most = (known + (last_token is not None)) // block_size
                    wanted = NO_LOOKAHEAD, *map(Lookahead._make, hello.lookaheads)
                    sets = {lookahead: prompt.keys(block_size, model, lookahead)[:most] for lookahead in wanted}
                    parts.append(frames.write_key_sets(ticket, block_size, sets))
                else:
                    keys = prompt.keys(block_size, model)
                    parts.append(frames.write_keys(ticket, block_size, keys[: known // block_size]))
            written = self._written[form] = b"".join(parts)
        return written

    def as_json(self, at: int) -> orjson.Fragment:
        if at not in self._json:
            self._json[at] = orjson.Fragment(json_form.write_query(self.prompts[at]))
        return self._json[at]

    def take(self, target: object, at: int, queries: int, rows: bytes) -> None:
        """The answers to `queries` queries from the one at `at` on. Ranks beyond the target's own are passed over."""
        before, own = self.row_layout.spans[target]
        start = (before * self.queries + at * own) * frames.ROW_BYTES
        if len(rows) != queries * (size := own * frames.ROW_BYTES):
            given = len(rows) // queries
            rows = b"".join(rows[n * given :][: min(given, size)].ljust(size, b"\0") for n in range(queries))
        self._answers[start : start + len(rows)] = rows

    def take_reuse(self, target: object, at: int, reuse: IntArray) -> None:
        before, own = self.row_layout.spans[target]
        seats, self.extras = self.row_layout.seats, self.extras or {}
        known, search = self.extras.get(at, (None, None))
        if known is None:
            known = np.zeros((len(reuse), len(seats)), np.int64)
        is_its = (seats[:, 0] == before) & (seats[:, 1] == own) & (seats[:, 2] < min(own, reuse.shape[1]))
        prompt = self.prompts[at]
        known[:, is_its] = reuse[:, seats[is_its, 2]].clip(0, prompt.known + (prompt.last_token is not None))
        self.extras[at] = known, search

    def take_search(self, at: int, search: "Search | None") -> None:
        self.extras = self.extras or {}
        self.extras[at] = self.extras.get(at, (None, None))[0], search

    def complete(self, reports: list[ProbeReport]) -> list[ProbeReport]:
        if self.extras is not None:
            for at, (reuse, search) in self.extras.items():
                reports[at].reuse, reports[at].search = reuse, search
        return reports

    def answers(self) -> tuple[IntArray, bool]:
        """By query, field and rank. Also whether every rank answered each as a healthy sidecar does."""
        table = np.empty((self.queries, frames.FIELDS, len(self.row_layout.seats)), np.int64)
        known = np.array([prompt.known for prompt in self.prompts])
        return table, _spread(np.frombuffer(self._answers, np.int32), self.row_layout.seats, known, table)


@kernel(types.int32[::1], types.int64[:, ::1], types.int64[::1], types.int64[:, :, ::1])
def _spread(answers: IntArray, seats: IntArray, known: IntArray, table: IntArray) -> bool:
    """No count is below 0, and no match longer than its prompt."""
    queries, fields, ranks = table.shape
    is_plain = True
    for query in range(queries):
        for rank in range(ranks):
            before, own, place = seats[rank, 0], seats[rank, 1], seats[rank, 2]
            start = (before * queries + query * own + place) * fields
            for field in range(fields):
                table[query, field, rank] = max(answers[start + field], 0) if own else 0
            for field in (frames.MATCHED, frames.PENDING):
                table[query, field, rank] = min(table[query, field, rank], known[query])
            is_plain &= table[query, frames.FLAGS, rank] == _PLAIN
    return is_plain
