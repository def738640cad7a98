"""A Responses request as the chat request that SGLang makes of it."""

import base64
import zlib
from itertools import takewhile

from adp_router.prompts.bodies import (
    CUSTOM_TOOL_PARAMETERS,
    TEXT_TYPES,
    Json,
    UnknownIdsError,
    input_items,
    parsed_arguments,
    text_part,
)
from adp_router.prompts.conversions.traits import Traits, known
from adp_router.prompts.releases import SGLANG_0_5_23, SGLANG_1

_DEVELOPER_LABEL = "Developer instructions:"
_PACKED_REASONING = "sglang-reasoning-v1."
_MAX_UNPACKING = 16  # times its size; prose packs to about a third


def as_chat(body: Json, traits: Traits) -> Json:
    if traits.release < SGLANG_0_5_23:
        raise UnknownIdsError("this release converts in another way")
    given = body.get("tools") or ()
    if traits.loads_tools and any(t["type"] in ("tool_search", "namespace") or t.get("defer_loading") for t in given):
        raise UnknownIdsError("the model's encoder loads deferred tools")
    runs = [[{"role": "system", "content": body["instructions"]}]] if body.get("instructions") else []
    shape: Json = {}  # the keys, role and phase of the last run
    for item in input_items(body):
        if (message := _message(item, traits)) is None:
            continue
        if shape and _continues(shape, message, traits):
            runs[-1].append(message)
            shape |= {key: value for key, value in message.items() if value or key == "phase"}
        else:
            runs.append([message])
            shape = dict(message)
    messages = list(map(_merge, runs))
    chat = {"messages": _with_system_placed(messages, traits), "chat_template_kwargs": body.get("chat_template_kwargs")}
    if (reasoning := body.get("reasoning")) is not None:
        chat["reasoning_effort"] = reasoning.get("effort", "medium")
    if tools := [_tool(tool) for tool in given if tool["type"] in ("function", "custom")]:
        chat.update(tools=tools, tool_choice=_choice(body.get("tool_choice") or "auto"))
    return chat


def _message(item: Json, traits: Traits) -> Json | None:
    match item.get("type"):
        case "function_call":
            try:
                arguments = parsed_arguments({"function": item})
            except ValueError:
                arguments = {}
            return _call(item, arguments)
        case "custom_tool_call":
            return _call(item, {"input": item.get("input") or ""})
        case "function_call_output" | "custom_tool_call_output":
            content = _output(item.get("output", ""), traits)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        case "reasoning":
            thought = _joined(item.get("summary")) or _joined(item.get("content")) or _unpacked(item)
            return {"role": "assistant", "reasoning_content": thought} if thought else None
        case "message" | None:
            message = {k: value for k, value in item.items() if value is not None and k not in ("id", "status", "type")}
            if isinstance(message.get("content"), list):
                message["content"] = [_part(part) for part in message["content"]]
            if message["role"] == "developer":
                message.update(role="system", content=_labelled(message["content"]))
            return message
    raise UnknownIdsError("an input item of an unknown type")


def _call(item: Json, arguments: Json) -> Json:
    function = {"name": item["name"], "arguments": arguments}
    call = {"id": item.get("call_id") or item.get("id"), "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def _part(part: Json) -> Json:
    return text_part(part.get("text", "")) if part["type"] in TEXT_TYPES else part


def _output(output: str | list[Json], traits: Traits) -> str | list[Json]:
    if isinstance(output, str):
        return output
    if traits.release >= SGLANG_1 and any(part.get("type") in ("input_image", "image_url") for part in output):
        return [_part(part) for part in output]
    return "".join([part.get("text", "") for part in output])


def _joined(entries: list[Json] | None) -> str:
    return "\n".join([entry["text"] for entry in entries or () if entry.get("text")])


def _unpacked(item: Json) -> str:
    """What SGLang gives out as `encrypted_content` is only compressed. It ignores anyone else's."""
    blob = item.get("encrypted_content") or ""
    if not blob.startswith(_PACKED_REASONING):
        return ""
    unpacker = zlib.decompressobj()
    try:
        text = unpacker.decompress(base64.urlsafe_b64decode(blob[len(_PACKED_REASONING) :]), _MAX_UNPACKING * len(blob))
    except (ValueError, zlib.error):
        return ""
    if not unpacker.eof:
        raise UnknownIdsError("the reasoning is cut short, or too long to unpack")
    return text.decode()


def _labelled(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return f"{_DEVELOPER_LABEL}\n{content}"
    for at, part in enumerate(content):
        if part["type"] == "text":
            return [*content[:at], text_part(f"{_DEVELOPER_LABEL}\n{part['text']}"), *content[at + 1 :]]
    return [text_part(_DEVELOPER_LABEL), *content]


def _continues(reply: Json, message: Json, traits: Traits) -> bool:
    """Whether two items in a row are of one reply."""
    if not reply["role"] == message["role"] == "assistant":
        return False
    if reply.get("phase") == message.get("phase") or reply.keys() == {"role", "reasoning_content"}:
        return True
    is_call = message.keys() == {"role", "tool_calls"}
    return is_call and reply.get("phase") == "commentary" and traits.release >= SGLANG_1


def _merge(run: list[Json]) -> Json:
    """The items of one reply as one message."""
    if len(run) == 1:
        return run[0]
    reply = dict(run[0])
    if phases := [message["phase"] for message in run if "phase" in message]:
        reply["phase"] = phases[-1]
    if contents := [content for message in run if (content := message.get("content", "")) != ""]:
        texts = list(takewhile(lambda content: isinstance(content, str), contents))
        joined, rest = ["\n\n".join(texts)] if texts else [], contents[len(texts) :]
        reply["content"] = [part for content in joined + rest for part in _as_parts(content)] if rest else joined[0]
    if calls := [call for message in run for call in message.get("tool_calls") or ()]:
        reply["tool_calls"] = calls
    if thoughts := [thought for message in run if (thought := message.get("reasoning_content"))]:
        reply["reasoning_content"] = "\n".join(thoughts)
    return reply


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content


def _with_system_placed(messages: list[Json], traits: Traits) -> list[Json]:
    system = [message for message in messages if message["role"] == "system"]
    is_in_place = not system or (system == messages[:1] and isinstance(system[0]["content"], str))
    if is_in_place or known(traits.keeps_inline_system):
        return messages
    texts = [part["text"] for message in system for part in _as_parts(message["content"]) if "text" in part]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def _tool(tool: Json) -> Json:
    description, parameters = tool.get("description"), tool.get("parameters")
    if tool["type"] == "custom":
        form, grammar = tool.get("format") or {}, None
        if form.get("type") == "grammar":
            syntax, definition = form.get("syntax") or "lark", form.get("definition") or ""
            grammar = f"The payload must conform to this {syntax} grammar:\n{definition}"
        description, parameters = "\n\n".join(filter(None, (description, grammar))) or None, CUSTOM_TOOL_PARAMETERS
    function = {"name": tool["name"], "description": description, "parameters": parameters}
    return {"type": "function", "function": {**function, "strict": tool.get("strict", False)}}


def _choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    name = choice.get("name") or (choice.get("function") or {}).get("name")
    is_named = name and choice.get("type") in ("function", "custom")
    return {"type": "function", "function": {"name": name}} if is_named else "auto"
