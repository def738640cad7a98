"""Sends one request as a prefill leg and a decode leg. Each call is a new transfer, with new parameters."""

import asyncio
import secrets
from typing import Any, NamedTuple

from adp_policies.legs import Leg
from adp_router.config.values import HostPort
from adp_router.doctor.layout import Seat
from adp_router.engines.client import CallError, SilenceError
from adp_router.engines.shapes import shaped
from adp_router.fleet.roles import Split, bootstrap_of
from adp_router.prompts.apis import Api
from adp_router.scheduler.targeting import pairing_of
from adp_router.transfer.base import BadReplyError, Next, Transfer
from adp_router.transfer.registry import TRANSFERS
from adp_router.transfer.vllm import PARAMS

_LINGER_S = 15.0  # for a prefill leg to end once its decode leg has


class BootstrapError(CallError):
    """The prefill server's bootstrap server gives no usable answer."""


class NoHandoverError(CallError):
    """The prefill leg was served as an ordinary request."""


class Replies(NamedTuple):
    prefill: dict[str, Any]
    decode: dict[str, Any]


class Pair(NamedTuple):
    """Its methods raise `CallError`. The clients of the two subjects bound each wait."""

    split: Split
    prefill: Seat
    decode: Seat

    def __str__(self) -> str:
        return f"{self.prefill.rank.id} to {self.decode.rank.id}"

    async def run(self, api: Api, body: dict[str, Any], headers: dict[str, str]) -> Replies:
        transfer = TRANSFERS[self.split.name](api, body, pairing_of(self.split, self.prefill.rank))
        headers = headers | {"x-request-id": f"doctor-{secrets.token_hex(8)}"}  # some connectors match legs by it
        if transfer.directory_url is not None:
            await self._look_up(transfer, transfer.directory_url)
        if self.split.protocol.is_concurrent:
            return await self._together(transfer, headers)
        reply = await self._send(Leg.PREFILL, api, transfer.prefill_body(), headers)
        if isinstance(params := reply.get(PARAMS), dict):  # or the decode rank would give this count for its own
            params.pop("remote_prefill_cached_tokens", None)
        try:
            if transfer.take_reply(reply) is not Next.TRANSFER:
                raise NoHandoverError("the prefill leg handed nothing over", 200)
        except BadReplyError as error:
            raise NoHandoverError(f"the reply of the prefill leg cannot be handed over, as {error}", 200) from None
        lines = (line.partition(": ") for line in transfer.decode_headers.decode().splitlines())
        headers |= {name: value for name, _, value in lines}
        return Replies(reply, await self._send(Leg.DECODE, api, transfer.decode_body(), headers))

    async def as_prefill(self, api: Api, body: dict[str, Any], headers: dict[str, str]) -> Any:
        """A `Detour` for the prefill rank."""
        if api is Api.EMBEDDINGS:
            raise CallError("a prefill server does not embed", 404)
        return (await self.run(api, body, headers)).prefill

    async def call_bootstrap(self) -> None:
        await self._get(f"http://{HostPort(*bootstrap_of(self.prefill.rank))}/health", is_json=False)

    async def _look_up(self, transfer: Transfer, url: str) -> None:
        try:
            transfer.take_directory(await self._get(url, is_json=True))
        except BadReplyError as error:
            raise BootstrapError(str(error), 200) from None

    async def _get(self, url: str, *, is_json: bool) -> Any:
        client = self.prefill.member.connect(url, None)
        try:
            return await (client.get_json if is_json else client.get)("")
        except CallError as error:
            raise BootstrapError(str(error), error.status) from None

    async def _together(self, transfer: Transfer, headers: dict[str, str]) -> Replies:
        prefill = asyncio.create_task(self._send(Leg.PREFILL, transfer.api, transfer.prefill_body(), headers))
        decode = asyncio.create_task(self._send(Leg.DECODE, transfer.api, transfer.decode_body(), headers))
        try:
            await asyncio.wait((prefill, decode), return_when=asyncio.FIRST_COMPLETED)
            if prefill.done():
                return Replies(prefill.result(), await decode)
            decoded = decode.result()
            return Replies(await asyncio.wait_for(prefill, _LINGER_S), decoded)
        except TimeoutError:
            raise SilenceError("the decode leg was answered while the prefill leg went on waiting") from None
        finally:
            prefill.cancel()
            decode.cancel()
            await asyncio.gather(prefill, decode, return_exceptions=True)

    async def _send(self, leg: Leg, api: Api, body: dict[str, Any], headers: dict[str, str]) -> dict[str, Any]:
        seat = self.prefill if leg is Leg.PREFILL else self.decode
        try:
            return shaped(await seat.subject.post_leg(api, body, seat.rank.number, headers, leg), dict[str, Any])
        except CallError as error:
            raise type(error)(f"the {leg} leg failed: {error}", error.status) from None
