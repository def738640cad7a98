"""Keeps a conversation with its cache at the turn where its prompt passes from ids to stand-ins, or back.

A turn with an image, say, is matched by its bytes, and so matches nothing of the turns before it.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from adp_policies import IntArray
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.sessions import is_aside
from adp_router.fleet.ranks import GONE, Rank

_MAX_CONVERSATIONS = 2**16


class _Turn(NamedTuple):
    rank: Rank
    tokens: int
    is_exact: bool


class Trail:
    def __init__(self) -> None:
        self._last: OrderedDict[Hashable, _Turn] = OrderedDict()

    def note(self, job: Job, rank: Rank) -> None:
        turn, last = _Turn(rank, job.prompt.length, job.prompt.exact), self._last.pop(job.conversation, None)
        if last is not None and is_aside(turn.tokens, last.tokens):
            turn = last._replace(tokens=last.tokens // 2)
        self._last[job.conversation] = turn
        if len(self._last) > _MAX_CONVERSATIONS:
            self._last.popitem(last=False)

    def credit(self, job: Job, expected: IntArray) -> None:
        last = self._last.get(job.conversation)
        if last is not None and last.is_exact != job.prompt.exact and last.rank.index != GONE:
            expected[last.rank.index] = max(expected[last.rank.index], min(last.tokens, job.prompt.length - 1))
