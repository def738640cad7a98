"""From a chat request to the body for which an engine's `/tokenize` gives the same ids. The route reads less."""

import json

from adp_router.config.releases import Release
from adp_router.prompts.bodies import TEXT_TYPES, Json, UnknownIdsError, listed
from adp_router.prompts.dialects import sglang, vllm
from adp_router.prompts.releases import VLLM_0_35

# SGLang's chat route ignores the first two, which `/tokenize` obeys. It refuses to stream.
_MISREAD_BY_SGLANG = ("add_generation_prompt", "add_special_tokens", "stream", "stream_options")


def for_sglang(body: Json, release: Release) -> Json:
    for tool in body.get("tools") or ():
        # The route validates a tool twice. A key that is null is dropped in between, and comes back at the end.
        once = sglang.normalise_tool(tool, release)["function"]
        given = {key: value for key, value in once.items() if value is not None}
        twice = sglang.normalise_tool({"function": given}, release)["function"] if len(given) < len(once) else once
        if list(twice) != list(once):
            raise UnknownIdsError("/tokenize would reorder the keys of a tool")
    return {key: value for key, value in body.items() if key not in _MISREAD_BY_SGLANG}


def for_vllm(chat: Json, release: Release) -> Json:
    question = {key: value for key, value in chat.items() if value is not None}
    question["messages"] = [_vllm_message(message) for message in listed(chat["messages"])]
    if release < VLLM_0_35 and (variables := vllm.request_variables(chat)):
        question["chat_template_kwargs"] = {**(chat.get("chat_template_kwargs") or {}), **variables}
    return question


def _vllm_message(message: Json) -> Json:
    if len(message) == 2 and type(message.get("content")) is str:
        return message
    message = dict(message)
    if (thought := message.pop("reasoning_content", None)) is not None and message.get("reasoning") is None:
        message["reasoning"] = thought
    if isinstance(content := message.get("content"), list):
        message["content"] = [_vllm_part(part) for part in content]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_vllm_call(call) for call in calls]
    return message


def _vllm_part(part: str | Json) -> str | Json:
    return {**part, "type": "text"} if isinstance(part, dict) and part.get("type") in TEXT_TYPES else part


def _vllm_call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if not isinstance(arguments, dict):
        return call
    return {**call, "function": {**call["function"], "arguments": json.dumps(arguments)}}
