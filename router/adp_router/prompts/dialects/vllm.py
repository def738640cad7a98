"""What vLLM does to a chat request before its template. Keys keep vLLM's order, since templates print them."""

from operator import itemgetter

from adp_router.config.releases import Release
from adp_router.prompts.bodies import BILLING_HEADER, BuiltCall, Json, UnreadableError, listed, parsed_arguments
from adp_router.prompts.conversions.traits import Traits
from adp_router.prompts.media import Media
from adp_router.prompts.template import Templates

_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
_OWN_PART_KEYS = frozenset({"type", "uuid", "closed", *_TEXT_FIELDS.values()})
_ROLE = itemgetter("role")
_UNSET = (None, "auto")


def render(body: Json, templates: Templates, media: Media, release: Release) -> list[str]:
    tools = normalise_tools(body)
    template = templates.pick(tools)
    messages = normalise_messages(body, template.loops_over_content, media)
    if not template.knows_developer and "developer" in map(_ROLE, messages):
        messages = _without_developer(messages)
    variables = _variables(body, tools)
    if body.get("continue_final_message"):
        if variables["add_generation_prompt"]:
            raise UnreadableError("a message cannot be both continued and followed by a new one")
        return [template.render_open(messages, variables)]
    return [template.render(messages, variables)]


def normalise_tools(body: Json) -> list[Json] | None:
    tools = body.get("tools")
    return None if tools is None else [_tool(tool) for tool in listed(tools)]


def normalise_messages(body: Json, as_parts: bool, media: Media) -> list[Json]:
    messages = []
    for message in listed(body["messages"]):
        role, content = message["role"], message.get("content")
        if as_parts or type(content) is not str or (role == "system" and content.startswith(BILLING_HEADER)):
            content = _content(role, content, as_parts, media)
        normal = {"role": role, "content": content}
        if len(message) > 2 or "content" not in message or role == "developer":
            _add_details(normal, message)
        messages.append(normal)
    return messages


def request_variables(body: Json) -> Json:
    """What a template is told of the request's own fields."""
    variables: Json = {}
    if (documents := body.get("documents")) is not None:
        variables["documents"] = documents
    if (effort := body.get("reasoning_effort")) is not None:
        variables["reasoning_effort"] = effort
        if "enable_thinking" not in (body.get("chat_template_kwargs") or {}):
            variables["enable_thinking"] = effort != "none"
    return variables


def local_traits(body: Json, templates: Templates, release: Release) -> Traits:
    return Traits(release, templates.takes_inline_system, templates.honours_no_effort)


def _variables(body: Json, tools: list[Json] | None) -> Json:
    asked = body.get("chat_template_kwargs") or {}
    variables: Json = {} if tools is None else {"tools": tools}
    if asked:
        variables.update((name, value) for name, value in asked.items() if value not in _UNSET)
    variables["add_generation_prompt"] = body.get("add_generation_prompt", True)
    if "documents" in body or "reasoning_effort" in body:
        variables.update(request_variables(body))
    return variables


def _tool(tool: Json) -> Json:
    given = tool["function"]
    function = {"name": given["name"], "description": given.get("description"), "parameters": given.get("parameters")}
    normal: Json = {"type": "function", "function": function}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    if tool.get("defer_loading") is not None:
        function["defer_loading"] = normal["defer_loading"] = tool["defer_loading"]
    if given.get("defer_loading") is not None:
        function["defer_loading"] = given["defer_loading"]
    return normal


def _content(role: str, content: object, as_parts: bool, media: Media) -> str | list[Json]:
    parts: list[Json] = []
    marks: list[str] = []
    for given in [] if content is None else [content] if isinstance(content, str) else listed(content):
        part = {"type": "text", "text": given} if isinstance(given, str) else given
        kind = part.get("type")
        if kind not in _TEXT_FIELDS:
            marks.append(media.mark(part))
            if as_parts:
                parts.append({"type": "text", "text": marks[-1]})
            continue
        text = part.get(_TEXT_FIELDS[kind])
        if role == "system" and kind == "text" and text and text.startswith(BILLING_HEADER):
            text = text.partition("\n")[2] or None
        if text is None:
            continue
        if as_parts and kind == "tool_reference":
            parts.append({"type": kind, "name": text})
        else:
            extras = {key: value for key, value in part.items() if key not in _OWN_PART_KEYS} if len(part) > 2 else {}
            parts.append({"type": "text", "text": text, **extras})
    if not as_parts:
        return "\n".join(marks + [part["text"] for part in parts if part["text"]])
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join([part["text"] for part in parts])
    return parts


def _add_details(normal: Json, message: Json) -> None:
    role = message["role"]
    if role == "assistant":
        if calls := message.get("tool_calls"):
            normal["tool_calls"] = [_tool_call(call) for call in listed(calls)]
        for key in ("reasoning", "reasoning_content"):
            if message.get(key) is not None:
                normal["reasoning"] = normal["reasoning_content"] = message[key]
                break
    elif role == "tool" and "tool_call_id" in message:
        normal["tool_call_id"] = message["tool_call_id"]
    for key in ("name", "task"):
        if isinstance(message.get(key), str):
            normal[key] = message[key]
    if role == "developer":
        normal["tools"] = message.get("tools")


def _tool_call(call: Json) -> Json:
    try:
        arguments = parsed_arguments(call)
    except ValueError:
        arguments = {}
    if isinstance(call, BuiltCall):
        return {**call, "function": {**call["function"], "arguments": arguments}}
    function = {"arguments": arguments, "name": call["function"]["name"]}
    return {"id": call.get("id"), "function": function, "type": "function"}


def _without_developer(messages: list[Json]) -> list[Json]:
    """Make developer messages system messages, and of all those one, at the front."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        kept = {key: value for key, value in messages[0].items() if key != "tools"}
        return [{**kept, "role": "system"}, *others]
    texts = [
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
        for content in (message["content"] for message in instructions)
    ]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]
