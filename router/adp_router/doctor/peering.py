"""Speaks to a sidecar as a front router does: a probe on the stream, and then the request with that probe's ticket."""

import asyncio
from contextlib import suppress
from itertools import count
from urllib.parse import quote

from adp_policies.legs import Leg
from adp_router.cache.keys import Prompt
from adp_router.engines.client import CallError, Client
from adp_router.probe import frames, json_form
from adp_router.probe.rounds import Round
from adp_router.probe.stream_client import Stream

_ROUTER_ID = "doctor"
_TIMEOUT_S = 5.0


async def offered_token(probe: Client, model: str | None) -> str | None:
    return await json_form.ask_for_peer_token(probe, _ROUTER_ID, model)


class Peering:
    def __init__(self, token: str | None) -> None:
        self._token = token
        self._answered = asyncio.Event()
        self._stream = Stream(lambda _: None, lambda *_: self._answered.set())
        self._tickets = count(1)

    def anew(self) -> "Peering":
        """With a stream of its own."""
        return Peering(self._token)

    async def open(self, probe: Client, model: str | None, probe_token: str | None) -> frames.Hello | None:
        """None if the probe endpoint offers no stream."""
        with suppress(CallError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                await self._stream.open(probe.url, model, _ROUTER_ID, probe_token, probe.ssl)
        return self._stream.hello

    @property
    def lockstep(self) -> bool | None:
        """What the sidecar has concluded, once the stream is open."""
        hello = self._stream.hello
        return hello.lockstep if hello is not None and (hello.lockstep or hello.is_independent) else None

    def close(self) -> None:
        self._stream.close()

    async def headers(self, model: str, rank: int, prompt: Prompt | None, leg: Leg | None) -> dict[str, str]:
        if (token := self._token) is None:
            return {}
        hello, ticket = self._stream.hello, next(self._tickets)
        if hello is not None and prompt is not None:
            self._answered.clear()
            round_ = Round(ticket)
            round_.prompts.append(prompt)
            self._stream.send(round_.as_frames(hello))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), _TIMEOUT_S)
        values = {"peer-token": token, "router": _ROUTER_ID, "model": quote(model), "rank": rank, "ticket": ticket}
        values["prompt-tokens"] = prompt.length if prompt else 1
        if leg is not None:
            values["leg"] = leg
        return {f"x-adp-{name}": str(value) for name, value in values.items()}
