"""Which blocks the active requests of each rank have in common. Kept only for a policy that reads it."""

import numpy as np

from adp_policies import IntArray
from adp_router.cache.kernels import Keys
from adp_router.dispatch.jobs import Job
from adp_router.fleet.fleet import Fleet


class Sharing:
    """For one layout of the fleet."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._match_block_size = fleet.match_block_size
        self._lanes = np.array([fleet.table.open_lane() for _ in fleet.ranks], np.int64)
        self._blocks = np.zeros_like(self._lanes)
        self._repeated_blocks = np.zeros_like(self._lanes)
        self._keys: dict[Job, Keys] = {}

    def close(self) -> None:
        for lane in self._lanes.tolist():
            self._fleet.table.close_lane(lane)

    def add(self, job: Job, rank: int) -> None:
        self._keys[job] = keys = self._keys_of(job)
        self._fleet.table.store(int(self._lanes[rank]), keys, keys)
        self._count(rank, len(keys))

    def remove(self, job: Job, rank: int) -> None:
        keys = self._keys.pop(job)
        self._fleet.table.remove(int(self._lanes[rank]), keys)
        self._count(rank, -len(keys))

    def repeated_tokens(self, job: Job) -> IntArray:
        """With the job added to each rank: the tokens by which the sum of the prompts overstates their memory."""
        tokens = np.zeros_like(self._lanes)
        self._fleet.table.extend_matches(self._lanes, self._keys_of(job), self._match_block_size, tokens)
        return tokens + self._repeated_blocks * self._match_block_size

    def _keys_of(self, job: Job) -> Keys:
        return job.prompt.keys(self._match_block_size, self._fleet.key_model(job.prompt.scope))

    def _count(self, rank: int, blocks: int) -> None:
        self._blocks[rank] += blocks
        self._repeated_blocks[rank] = self._blocks[rank] - self._fleet.table.size(int(self._lanes[rank]))
