"""The kinds of transfer, by their protocol's name."""

from adp_router.config.transfer import ProtocolName
from adp_router.transfer.base import Transfer
from adp_router.transfer.sglang import Rooms
from adp_router.transfer.trtllm import ContextFirst
from adp_router.transfer.vllm import Mooncake, Nixl

TRANSFERS: dict[ProtocolName, type[Transfer]] = {
    "nixl": Nixl,
    "mooncake": Mooncake,
    "sglang": Rooms,
    "trtllm": ContextFirst,
}
