"""What SGLang does to a chat request before its template. Keys keep SGLang's order, since templates print them."""

from itertools import groupby

from adp_router.config.releases import Release
from adp_router.prompts.bodies import TEXT_TYPES, Json, listed, parsed_arguments, text_part
from adp_router.prompts.conversions.traits import Thoughts, Traits
from adp_router.prompts.media import Media
from adp_router.prompts.releases import SGLANG_0_5_18, SGLANG_0_5_23, SGLANG_1
from adp_router.prompts.template import Templates

_MESSAGE_KEYS = ("tool_call_id", "name", "phase", "reasoning_content", "tool_calls", "tools")
_FUNCTION_KEYS = ("description", "name", "parameters", "strict", "defer_loading")
_THINKING_TYPES = ("thinking", "reasoning")
_NO_MEDIA = (*TEXT_TYPES, "tool_reference")


def render(body: Json, templates: Templates, media: Media, release: Release) -> list[str]:
    tools, template, given = _tools(body, release), templates.default, listed(body["messages"])
    messages = [_message(message, template.takes_parts_in_sglang, media, release) for message in given]
    if media.count and template.reads_call_ids:
        messages = _in_order_of_calls(messages, given)
    last, begun = messages[-1], []
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if body.get("continue_final_message"):
            begun.append(messages.pop()["content"])
        elif "reasoning_content" not in last:
            messages[-1] = {"role": "user", "content": last["content"]}
    variables = {**_variables(body, release), "tools": tools, "add_generation_prompt": True}
    try:
        return [template.render(messages, variables), *begun]
    except TimeoutError:
        raise
    except Exception:
        if not tools:
            raise
    # Some templates expect bare functions.
    return [template.render(messages, {**variables, "tools": [tool["function"] for tool in tools]}), *begun]


def local_traits(body: Json, templates: Templates, release: Release) -> Traits:
    """A template does not tell whether SGLang has a reasoning parser. But without one it refuses to think."""
    template = templates.default
    has_parser = (body.get("thinking") or {}).get("type") in ("enabled", "adaptive")
    if not has_parser or "</think>" not in template.source:
        return Traits(release, templates.prints_inline_system)
    thoughts = Thoughts.FIELD if template.reads_reasoning and release >= SGLANG_1 else Thoughts.THINK_TAGS
    return Traits(release, templates.prints_inline_system, switches_thinking=True, thoughts=thoughts)


def _variables(body: Json, release: Release) -> Json:
    reasoning = body.get("reasoning") or {}
    switch = body.get("thinking") if release >= SGLANG_1 else None
    efforts = (reasoning.get("effort"), reasoning.get("reasoning_effort"), body.get("reasoning_effort"))
    effort = (switch or {}).get("effort") or next((one for one in efforts if one is not None), None)
    variables: Json = {} if effort is None else {"reasoning_effort": effort}
    if switch and switch.get("type") is not None:
        variables["thinking"] = variables["enable_thinking"] = switch["type"] != "disabled"
    elif effort is not None or switch is not None or reasoning.get("enabled") or reasoning.get("enable"):
        variables["thinking"] = variables["enable_thinking"] = effort != "none"
    return {**variables, **(body.get("chat_template_kwargs") or {})}


def _tools(body: Json, release: Release) -> list[Json] | None:
    choice = body.get("tool_choice")
    if not body.get("tools") or choice == "none":
        return None
    tools = [normalise_tool(tool, release) for tool in listed(body["tools"])]
    if isinstance(choice, dict):
        return [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]] or None
    return tools


def normalise_tool(tool: Json, release: Release) -> Json:
    function, deferred = tool["function"], tool.get("defer_loading")
    if deferred is not None and function.get("defer_loading") is None:
        function = _function(function, release) | {"defer_loading": deferred}
    normal = {"type": tool.get("type", "function"), "function": _function(function, release)}
    if deferred is not None or SGLANG_0_5_18 <= release < SGLANG_1:
        normal["defer_loading"] = deferred
    return normal


def _function(given: Json, release: Release) -> Json:
    function = {key: given.get(key) for key in _FUNCTION_KEYS}
    if release >= SGLANG_0_5_23:
        function = {key: function[key] for key in (*given, *function) if key in function}
    elif function["strict"] is None:
        function["strict"] = False
    return {key: value for key, value in function.items() if value is not None or key in _FUNCTION_KEYS[:3]}


def _message(message: Json, as_parts: bool, media: Media, release: Release) -> Json:
    role, given = message["role"].lower(), message.get("content")
    content = given if type(given) is str else "" if given is None else _content(role, listed(given), as_parts, media)
    normal = {"role": role, "content": content}
    if role != "user" and (len(message) > 2 or type(given) is not str):
        details = {key: message.get(key) for key in _MESSAGE_KEYS}
        if role == "assistant" and details["reasoning_content"] is None and release >= SGLANG_1:
            details["reasoning_content"] = _thought(message)
        if details["tool_calls"]:
            details["tool_calls"] = [_tool_call(call) for call in listed(message["tool_calls"])]
        if details["tools"]:
            details["tools"] = [normalise_tool(tool, release) for tool in listed(message["tools"])]
        normal.update((key, value) for key, value in details.items() if value is not None)
    if as_parts and isinstance(given, list):
        normal["content"] = normal.pop("content")
    return normal


def _thought(message: Json) -> str | None:
    if isinstance(reasoning := message.get("reasoning"), str):
        return reasoning
    parts = content if isinstance(content := message.get("content"), list) else []
    thoughts = [part.get("thinking") or part.get("text") or "" for part in parts if part["type"] in _THINKING_TYPES]
    return "".join(thoughts) if thoughts else None


def _content(role: str, parts: list[Json], as_parts: bool, media: Media) -> str | list[Json]:
    if not as_parts or (role == "tool" and all(part["type"] in TEXT_TYPES for part in parts)):
        return " ".join([part["text"] for part in parts if part["type"] in TEXT_TYPES])
    normal = []
    for part in parts:
        if part["type"] == "tool_reference":
            normal.append({"type": "tool_reference", "name": part["name"]})
        elif part["type"] not in _THINKING_TYPES:
            normal.append(text_part(part["text"] if part["type"] in TEXT_TYPES else media.mark(part)))
    return normal


def _tool_call(call: Json) -> Json:
    arguments = None if call["function"].get("arguments") is None else parsed_arguments(call)
    function = {"name": call["function"].get("name"), "arguments": arguments}
    return {"id": call.get("id"), "index": call.get("index"), "type": "function", "function": function}


def _in_order_of_calls(messages: list[Json], given: list[Json]) -> list[Json]:
    """A template that reads the ids of calls may reorder their results. SGLang does so first, if they hold media."""
    ordered: list[Json] = []
    for are_results, run in groupby(zip(messages, given, strict=True), lambda pair: pair[0]["role"] == "tool"):
        results, originals = map(list, zip(*run, strict=True))
        parts = (part for one in originals if isinstance(one.get("content"), list) for part in one["content"])
        if are_results and ordered and any(part["type"] not in _NO_MEDIA for part in parts):
            places = {call["id"]: at for at, call in enumerate(ordered[-1].get("tool_calls", ()))}
            by_place = {places.get(result.get("tool_call_id"), -1): result for result in results}
            if len(by_place) == len(results) and -1 not in by_place:
                results = [by_place[place] for place in sorted(by_place)]
        ordered += results
    return ordered
