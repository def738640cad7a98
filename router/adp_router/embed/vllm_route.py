"""The half of the vLLM plugin that runs in the API server: `POST /v1/probe`, as a plain ASGI application."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from adp_router.embed.vllm_core import METHOD, PLUGIN_NAME, Lora, UnknownVllmError
from adp_router.embed.wire import MAX_BODY_BYTES, PATH, MalformedProbeError, Query, Reply, answer, read_query, refusal

MAX_WAITING_PROBES = 64

logger = logging.getLogger("adp_router.embed")
_Receive = Callable[[], Awaitable[Mapping[str, Any]]]
_Send = Callable[[Mapping[str, Any]], Awaitable[None]]
_Answers = list[dict[str, float]]


class ProbeRoute:
    """The `vllm.endpoint_plugins` entry. Its path is under `/v1`, so vLLM's own API key guards it."""

    name = PLUGIN_NAME
    required_tasks = ("generate",)

    def __init__(self, timeout_s: float = 30.0) -> None:
        self._timeout_s = timeout_s
        self._waiting: set[asyncio.Future[_Answers]] = set()

    def attach_router(self, app: Any) -> None:
        app.add_route(PATH, self, methods=["POST"], name=PLUGIN_NAME, include_in_schema=False)

    async def init_state(self, engine_client: Any, state: Any, args: object) -> None:
        """Probe once, so that a rank that cannot answer stops the start and not the first real probe."""
        try:
            self._ask_every_rank = engine_client.engine_core.call_utility_all_async
            self._max_tokens: int = engine_client.model_config.max_model_len
            self._models = state.openai_serving_models
            await self._ask_every_rank(METHOD, *self._arguments(Query(PLUGIN_NAME, None, None, [])))
        except Exception as error:
            raise UnknownVllmError(f"its first probe failed with {error!r}") from error

    async def __call__(self, scope: object, receive: _Receive, send: _Send) -> None:
        status, body = await self._reply(receive)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _reply(self, receive: _Receive) -> Reply:
        try:
            async with asyncio.timeout(self._timeout_s):
                body = await _read_body(receive)
                if body is None:
                    return refusal(413, f"the body is over {MAX_BODY_BYTES} bytes")
                return await self._probe(read_query(body))
        except MalformedProbeError as error:
            return refusal(422, str(error))
        except TimeoutError:
            return refusal(504, f"the probe took over {self._timeout_s:g} s")
        except Exception as error:
            logger.exception("A probe failed")
            return refusal(500, f"the probe raised {type(error).__name__}; see the engine's log")

    async def _probe(self, query: Query) -> Reply:
        if len(self._waiting) >= MAX_WAITING_PROBES:
            return refusal(503, "too many probes are waiting for the engine's step to end")
        # A call cannot be taken out of the engine's queue, so it keeps its place until every rank has answered.
        call: asyncio.Future[_Answers] = asyncio.ensure_future(self._ask_every_rank(METHOD, *self._arguments(query)))
        self._waiting.add(call)
        call.add_done_callback(self._waiting.discard)
        return answer(await asyncio.shield(call))

    def _arguments(self, query: Query) -> tuple[list[int], str | None, Lora | None]:
        """What to ask the ranks. A name that vLLM does not serve matches nothing, and is asked for the load alone."""
        tokens = query.tokens[: self._max_tokens]
        lora = self._models.lora_requests.get(query.model if query.adapter is None else query.adapter)
        if lora is not None:
            return tokens, query.salt, (lora.lora_name, lora.lora_int_id, lora.lora_path)
        is_base = query.adapter is None and (not query.model or self._models.is_base_model(query.model))
        return tokens if is_base else [], query.salt, None


async def _read_body(receive: _Receive) -> bytes | None:
    """None if the body is too large."""
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            return None
        if not message.get("more_body"):
            return bytes(body)
