"""Finds out how an engine renders, by having it tokenize made-up chats. Each answer is sought once, when needed."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from adp_router.config.releases import Release
from adp_router.prompts import questions
from adp_router.prompts.bodies import Json, text_part
from adp_router.prompts.conversions import sglang_messages, vllm_messages
from adp_router.prompts.conversions.traits import Thoughts, Traits
from adp_router.prompts.releases import SGLANG_1
from adp_router.prompts.template import THINKING_EFFORTS

Ask = Callable[[Json], Awaitable[Sequence[int] | None]]
"""The ids that `/tokenize` gives for a body, or None if the engine refuses it."""
Count = Callable[[Json], Awaitable[int | None]]
"""The same for `/v1/messages/count_tokens`, which converts as the real route does."""
_Answer = TypeVar("_Answer")

_MAX_AGE = 6  # about a minute, at the usual interval of health checks
_ASKED = {"role": "user", "content": "Hi"}
# A prompt's length shows whether such a note was moved, even if the template gathers system messages itself. The
# second is for a template with which the first happens to give the same length either way.
_NOTES = ([text_part("one \n \n "), text_part("two"), text_part("three")], "one")
_THOUGHT = [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "a1b2c3d4e", "name": "f", "input": {}}]
_RESULT = [{"type": "tool_result", "tool_use_id": "a1b2c3d4e", "content": "Done"}]
_WITH_THOUGHT = {"messages": [_ASKED, {"role": "assistant", "content": _THOUGHT}, {"role": "user", "content": _RESULT}]}
_HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>")
# SGLang's reasoning parsers that turn thinking on and off by a variable, if at all. Some others do it by the effort.
_USUAL_PARSERS = ("deepseek", "qwen3", "glm45", "kimi_k", "gpt-oss", "minimax", "step3", "mimo", "interns1")


class _Quirks:
    def __init__(self, release: Release) -> None:
        self.release = release
        self._searches: dict[str, asyncio.Future[Any]] = {}
        self._answers: dict[str, Any] = {}
        self._age = 0

    def renewed(self, release: Release) -> Self:
        """For each time that the engine tells its release. It may have been restarted with other flags."""
        self._age += 1
        if not self._age % _MAX_AGE:
            self._searches = {name: search for name, search in self._searches.items() if not search.done()}
        return self if release == self.release else type(self)(release)

    async def _once(self, name: str, find: Callable[[], Awaitable[_Answer]]) -> _Answer:
        """A search outlives the request that began it, and the last answer serves until it has ended."""

        def note(search: asyncio.Future[_Answer]) -> None:
            if search.cancelled() or search.exception() is not None:
                self._searches.pop(name, None)
            else:
                self._answers[name] = search.result()

        if name not in self._searches:
            self._searches[name] = asyncio.ensure_future(find())
            self._searches[name].add_done_callback(note)
        answer: _Answer = self._answers[name] if name in self._answers else await asyncio.shield(self._searches[name])
        return answer


class VllmQuirks(_Quirks):
    async def traits(self, ask: Ask, count: Count) -> Traits:
        async def find() -> Traits:
            async def ask_chat(chat: Json) -> Sequence[int] | None:
                return await ask(questions.for_vllm(chat, self.release))

            traits = Traits(self.release)
            keeps = await _keeps_inline_system(traits, vllm_messages.as_chat, ask_chat, count)
            chats = [{"messages": [_ASKED], "reasoning_effort": effort} for effort in ("none", *THINKING_EFFORTS)]
            none, *others = await asyncio.gather(*map(ask_chat, chats))
            return replace(traits, keeps_inline_system=keeps, honours_no_effort=none is not None and none not in others)

        return await self._once("traits", find)

    async def speaks_harmony(self, ask: Ask) -> bool:
        async def find() -> bool:
            ids = await ask({"prompt": "".join(_HARMONY_TOKENS), "add_special_tokens": False})
            return ids is not None and len(ids) == len(_HARMONY_TOKENS)

        return await self._once("harmony", find)

    async def prints_calls_whole(self, ask: Ask) -> bool:
        """Whether a call's keys are printed in the order that they have. `/tokenize` puts its arguments first."""

        async def find() -> bool:
            plain, renamed, changed = [await ask(_called(*call)) for call in (("f", "1"), ("g", "1"), ("f", "2"))]
            return bool(plain and renamed and changed and _shared(plain, changed) < _shared(plain, renamed))

        return await self._once("calls", find)

    async def prints_constraints(self, ask: Ask) -> bool:
        """Whether `tool_choice` or `response_format` is part of the prompt, as Kimi K3's is."""

        async def find() -> bool:
            chat = {"messages": [_ASKED], "tools": [{"type": "function", "function": {"name": "f"}}]}
            constraints = {"tool_choice": "required", "response_format": {"type": "json_object"}}
            return await ask(chat) != await ask({**chat, "chat_template_kwargs": constraints})

        return await self._once("constraints", find)


class SglangQuirks(_Quirks):
    async def model(self, get: Callable[[], Awaitable[Json]]) -> Json:
        return await self._once("model", get)

    async def traits(self, ask: Ask, count: Count, model: Json) -> Traits:
        """`model` is the reply of `/model_info`."""

        async def find() -> Traits:
            traits = Traits(self.release)
            keeps = await _keeps_inline_system(traits, sglang_messages.as_chat, ask, count)
            is_v41 = model.get("model_type") == "deepseek_v41" or model.get("tool_call_parser") == "deepseekv41"
            traits = replace(traits, keeps_inline_system=keeps, loads_tools=is_v41 and self.release >= SGLANG_1)
            if "reasoning_parser" not in model:
                return traits
            parser = str(model["reasoning_parser"] or "")
            is_usual = not parser or parser.startswith(_USUAL_PARSERS)
            switches = bool(parser) if is_usual else None
            traits = replace(traits, switches_thinking=switches)
            tokens = await count(_WITH_THOUGHT)
            for thoughts in await self._likely_thoughts(ask, parser):
                ids = await ask(sglang_messages.as_chat(_WITH_THOUGHT, replace(traits, thoughts=thoughts)))
                if ids is not None and len(ids) == tokens:
                    return replace(traits, thoughts=thoughts)
            return traits

        return await self._once("traits", find)

    async def _likely_thoughts(self, ask: Ask, parser: str) -> list[Thoughts]:
        """The likeliest first, since two ways may give prompts of one length."""
        likely = [Thoughts.CHANNEL if parser == "gpt-oss" else Thoughts.THINK_TAGS if parser else Thoughts.DROPPED]
        thinking = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
        one, other = [await ask({**_called("f", "1", reasoning_content=thought), **thinking}) for thought in "ab"]
        if one == other:
            return likely
        # Only a Jinja template lets the route choose whether to add a generation prompt.
        has_encoder = await ask({"messages": [_ASKED], "add_generation_prompt": True}) is None
        return [Thoughts.FIELD, *likely] if has_encoder or (parser and self.release >= SGLANG_1) else likely


async def _keeps_inline_system(
    traits: Traits, convert: Callable[[Json, Traits], Json], ask: Ask, count: Count
) -> bool | None:
    for note in _NOTES:
        body = {"system": "Be", "messages": [_ASKED, {"role": "system", "content": note}, _ASKED]}
        tokens = await count(body)
        kept, moved = [await ask(convert(body, replace(traits, keeps_inline_system=one))) for one in (True, False)]
        fitting = [keeps for keeps, ids in ((True, kept), (False, moved)) if ids is not None and len(ids) == tokens]
        if len(fitting) == 1:
            return fitting[0]
    return None


def _called(name: str, argument: str, **fields: str) -> Json:
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": f'{{"x": {argument}}}'}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call], **fields}
    return {"messages": [_ASKED, reply, {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]}


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    return next((at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right), len(one))
