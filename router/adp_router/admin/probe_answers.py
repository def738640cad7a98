"""The sidecar's side of the probe: what this router tells others of its ranks."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from adp_policies import BoolArray, FloatArray, IntArray
from adp_policies.compiled import BOOLS, FLOATS, INTS, kernel
from adp_router.cache.keys import HASH_NAME, LOOKAHEAD_HASH_NAME
from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.lockstep import Basis, conclude
from adp_router.fleet.matching import Match, lookaheads
from adp_router.fleet.ranks import MIN_MATCH_BLOCK_SIZE
from adp_router.messages.table import RankTable
from adp_router.probe import frames

_FIRST_LOAD = frames.LOAD.start


def hello(fleet: Fleet, table: RankTable, peer_token: str | None) -> frames.Hello:
    needs_tokens = fleet.common_block_size < MIN_MATCH_BLOCK_SIZE or fleet.config.needs_tokens
    ahead = lookaheads(fleet)
    needs_tokens |= len(ahead) > frames.MAX_LOOKAHEADS
    # Its one rank may have siblings that only the front knows of.
    lockstep = conclude((endpoint.config.lockstep, endpoint.lockstep_signs) for endpoint in fleet.endpoints)
    is_one_replica = len(fleet.replicas) == 1
    return frames.Hello(
        version=frames.VERSION,
        ranks=len(fleet.ranks),
        hash=LOOKAHEAD_HASH_NAME if any(lookahead.tokens for lookahead in ahead) else HASH_NAME,
        lookaheads=() if needs_tokens else tuple(ahead),
        block_size=None if needs_tokens else fleet.common_block_size,
        model=fleet.fixed_model,
        adapters=fleet.adapters,
        peer_token=peer_token,
        lockstep=is_one_replica and lockstep.holds,
        is_independent=is_one_replica and not lockstep.holds and lockstep.basis is not Basis.NONE,
        table=table,
    )


def rows(dispatcher: Dispatcher, found: Match, asker: str | None) -> NDArray[np.int32]:
    """A row for each rank. The load that the router `asker` has placed here is left out."""
    fleet = dispatcher.fleet
    answer = np.empty((len(fleet.ranks), frames.FIELDS), np.int32)
    _fill(answer, found.matched, found.expected, fleet.available, dispatcher.load_apart_from(asker), fleet.kv_usage)
    return answer


@kernel(types.int32[:, ::1], INTS, INTS, BOOLS, types.int64[:, ::1], FLOATS)
def _fill(
    answer: NDArray[np.int32],
    matched: IntArray,
    expected: IntArray,
    available: BoolArray,
    load: IntArray,
    kv_usage: FloatArray,
) -> None:
    for rank in range(len(answer)):
        answer[rank, frames.MATCHED] = matched[rank]
        answer[rank, frames.PENDING] = expected[rank] if expected[rank] > matched[rank] else 0
        answer[rank, frames.FLAGS] = frames.ANSWERED | frames.HAS_LOAD | (0 if available[rank] else frames.DOWN)
        for column in range(load.shape[1]):
            answer[rank, _FIRST_LOAD + column] = min(load[rank, column], frames.LARGEST)
        answer[rank, frames.KV_USAGE] = kv_usage[rank] * frames.KV_USAGE_SCALE
