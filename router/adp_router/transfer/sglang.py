"""SGLang's rooms. Both legs are sent at once, and meet in a room on the prefill server's bootstrap server."""

import secrets
from typing import Any

from adp_router.messages.placement import Pairing
from adp_router.prompts.apis import Api
from adp_router.transfer.base import BadReplyError, Members, Next, Transfer

_ROOMS = 2**63


class Rooms(Transfer):
    holds_blocks = False

    def __init__(self, api: Api, body: Members, pairing: Pairing) -> None:
        super().__init__(api, body, pairing)
        self._meeting = {
            "bootstrap_host": f"[{pairing.host}]" if ":" in pairing.host else pairing.host,
            "bootstrap_port": pairing.port,
            # A request that is retracted runs again on the room's rank, whatever its pin was.
            "bootstrap_room": (1 + secrets.randbelow(_ROOMS // pairing.ranks - 1)) * pairing.ranks + pairing.rank,
            "disagg_prefill_dp_rank": pairing.rank,
        }

    def prefill_body(self) -> Members:
        """The server stops after one token by itself."""
        return self._unstreamed() | self._meeting

    def take_reply(self, reply: dict[str, Any]) -> Next:
        """A server that aborts a request, as for a pause, may answer 200. Its decode leg would wait for minutes."""
        match reply:
            case {"choices": [{"finish_reason": "abort"}]} | {"error": dict() | str()} | {"object": "error"}:
                raise BadReplyError("the request was aborted")
        return Next.TRANSFER

    def decode_body(self) -> Members:
        return self.body | self._meeting
