"""How each engine is asked for the token ids of a request."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from adp_router.engines.client import CallError, Client
from adp_router.engines.shapes import Count, shaped
from adp_router.prompts import questions
from adp_router.prompts.apis import Api
from adp_router.prompts.bodies import Json, UnknownIdsError, UnreadableError
from adp_router.prompts.conversions import sglang_messages, sglang_responses, vllm_messages, vllm_responses
from adp_router.prompts.conversions.traits import Traits
from adp_router.prompts.quirks import SglangQuirks, VllmQuirks
from adp_router.prompts.releases import NEWEST, VLLM_0_35, release_to_follow

_MODEL_KEYS = ("model_type", "reasoning_parser", "tool_call_parser")
# SGLang converts for these by rules of their own.
_OWN_RESPONSES = ("gpt_oss", "beam", "minicpm5_moe")
_OWN_PARSERS = ("muse", "ergo")


class UntoldError(CallError, UnknownIdsError):
    """The engine has no route that would give the ids of this request."""


class _Rendered(msgspec.Struct):
    token_ids: list[Count]


class _Applied(msgspec.Struct):
    prompt: str


class _Tokenized(msgspec.Struct):
    tokens: list[Count]


class _Counted(msgspec.Struct):
    input_tokens: Count


class Tokenizing:
    """That of a server with no route for it."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def follow(self, version: str | None) -> None:
        """The engine has been asked about itself again, and may be another one now."""

    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        raise CallError("this kind of engine has no route that tokenizes", 404)

    async def _tokenize(self, body: Json) -> Sequence[int]:
        return shaped(await self._client.pass_on("/tokenize", body), _Tokenized).tokens

    async def _tokenize_input(self, body: Json) -> Sequence[int]:
        """Of an embedding."""
        if not isinstance(body.get("input"), str):
            raise UntoldError("no route tokenizes an embedding's messages; give the pool a local tokenizer")
        special = body.get("add_special_tokens", True)
        return await self._tokenize(_model_of(body) | {"prompt": body["input"], "add_special_tokens": special})

    async def _try_tokenize(self, model: Json, body: Json) -> Sequence[int] | None:
        with _unless_refused():
            return await self._tokenize(model | body)
        # The refusal must be about the made-up chat, and not about the client's model.
        await self._tokenize(model | {"prompt": "Hi"})
        return None

    async def _try_count(self, model: Json, body: Json) -> int | None:
        with _unless_refused():
            reply = await self._client.pass_on("/v1/messages/count_tokens", model | body)
            return shaped(reply, _Counted).input_tokens
        return None


class VllmTokenizing(Tokenizing):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._unrendered = {Api.EMBEDDINGS}
        self._quirks = VllmQuirks(NEWEST)

    def follow(self, version: str | None) -> None:
        self._unrendered = {Api.EMBEDDINGS}
        self._quirks = self._quirks.renewed(release_to_follow(version))

    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """By the render route where it is switched on, since that runs the very code of the real one."""
        if api not in self._unrendered:
            try:
                rendered = await self._client.pass_on(f"{api.value}/render", body)
                return shaped(rendered[0] if isinstance(rendered, list) and rendered else rendered, _Rendered).token_ids
            except CallError as error:
                if error.status not in (403, 404, 405):  # 403 without --enable-scale-out
                    raise
        if api is Api.EMBEDDINGS:
            return await self._tokenize_input(body)
        with _converting():
            question = body if api is Api.COMPLETIONS else await self._question(api, body)
        tokens = await self._tokenize(question)
        self._unrendered.add(api)  # the refusal was about the route, not about the request's model
        return tokens

    async def _question(self, api: Api, body: Json) -> Json:
        quirks, model = self._quirks, _model_of(body)
        ask, count = partial(self._try_tokenize, model), partial(self._try_count, model)
        if (quirks.release < VLLM_0_35 or api is Api.RESPONSES) and await quirks.speaks_harmony(ask):
            raise UnknownIdsError("/tokenize does not render this in Harmony; start vLLM with --enable-scale-out")
        chat = body
        if api is Api.MESSAGES:
            chat = await asyncio.to_thread(vllm_messages.as_chat, body, await quirks.traits(ask, count))
        elif api is Api.RESPONSES:
            chat = await asyncio.to_thread(vllm_responses.as_chat, body, Traits(quirks.release))
            chat["add_special_tokens"] = True
            if any(message.get("tool_calls") for message in chat["messages"]) and await quirks.prints_calls_whole(ask):
                raise UnknownIdsError("/tokenize would reorder the keys of a call; start vLLM with --enable-scale-out")
        has_format = chat.get("response_format") or (body.get("output_config") or {}).get("format")
        if (has_format or chat.get("tool_choice") not in (None, "auto")) and await quirks.prints_constraints(ask):
            raise UnknownIdsError("/tokenize would drop a constraint; start vLLM with --enable-scale-out")
        return model | questions.for_vllm(chat, quirks.release)


class SglangTokenizing(Tokenizing):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._quirks = SglangQuirks(NEWEST)

    def follow(self, version: str | None) -> None:
        self._quirks = self._quirks.renewed(release_to_follow(version))

    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if api is Api.EMBEDDINGS:
            return await self._tokenize_input(body)
        with _converting():
            chat = await self._as_chat(api, body) if api in (Api.MESSAGES, Api.RESPONSES) else body
            question = questions.for_sglang(chat, self._quirks.release)
        return await self._tokenize(question)

    async def _as_chat(self, api: Api, body: Json) -> Json:
        quirks, model = self._quirks, _model_of(body)
        info = await quirks.model(self._model_info)
        is_own = any(info.get(parser) in _OWN_PARSERS for parser in ("reasoning_parser", "tool_call_parser"))
        if is_own or (api is Api.RESPONSES and info.get("model_type") in _OWN_RESPONSES):
            raise UnknownIdsError("SGLang makes no ordinary chat of this API for this model")
        traits = await quirks.traits(partial(self._try_tokenize, model), partial(self._try_count, model), info)
        convert = sglang_messages.as_chat if api is Api.MESSAGES else sglang_responses.as_chat
        return model | await asyncio.to_thread(convert, body, traits)

    async def _model_info(self) -> Json:
        with _unless_refused():
            info = shaped(await self._client.get_json("/model_info"), dict[str, Any])
            return {key: info[key] for key in _MODEL_KEYS if key in info}
        return {}


class LlamaCppTokenizing(Tokenizing):
    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if api is Api.CHAT:
            text = shaped(await self._client.pass_on("/apply-template", body), _Applied).prompt
        elif api is Api.COMPLETIONS:
            text = shaped(body.get("prompt"), str)
        else:
            return await super().ids(api, body)
        reply = await self._client.pass_on("/tokenize", {"content": text, "add_special": True})
        return shaped(reply, _Tokenized).tokens


def _model_of(body: Json) -> Json:
    return {"model": body["model"]} if body.get("model") else {}


@contextmanager
def _unless_refused() -> Iterator[None]:
    """Ends the block if the engine refuses a call. One that is down or busy has not answered the question."""
    try:
        yield
    except CallError as error:
        if error.status is None or error.status in (401, 408, 429) or error.status > 501:
            raise


@contextmanager
def _converting() -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise UntoldError(str(error)) from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:  # any body may come
        raise UntoldError(f"the request cannot be converted ({type(error).__name__})") from None
