"""The prefill legs of each rank in the order in which it works on them, so that its progress can be estimated."""

from adp_policies.latency import LatencyModel
from adp_router.dispatch.jobs import Job, Lease
from adp_router.fleet.ranks import GONE, Rank


class Lines:
    def __init__(self) -> None:
        self._of_rank: dict[Rank, dict[Lease, int]] = {}
        """Each lease with the length of its prompt."""

    def add(self, latency: LatencyModel, job: Job, lease: Lease) -> None:
        line = self._of_rank.setdefault(lease.rank, {})
        line[lease] = job.prompt.length
        if len(line) == 1:
            self._begin(latency, lease.rank, lease.placed_s)

    def remove(self, latency: LatencyModel, lease: Lease, now_s: float) -> None:
        line = self._of_rank[lease.rank]
        was_head = next(iter(line)) is lease
        del line[lease]
        if was_head:
            self._begin(latency, lease.rank, now_s)

    def lay_out(self) -> None:
        self._of_rank = {rank: line for rank, line in self._of_rank.items() if rank.index != GONE}

    def _begin(self, latency: LatencyModel, rank: Rank, now_s: float) -> None:
        head, length = next(iter(self._of_rank[rank].items()), (None, 0))
        tokens = 0 if head is None else head.uncached_tokens
        latency.set_head(rank.index, max(length - tokens, 0), tokens, now_s)
