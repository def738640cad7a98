"""What SGLang does to a chat request before its template."""

from jinja2 import TemplateError

from adp_router.prompts.bodies import TEXT_TYPES, Json, listed, parsed_arguments
from adp_router.prompts.media import Media
from adp_router.prompts.template import Templates

_MESSAGE_KEYS = ("tool_call_id", "name", "phase", "reasoning_content")


def render(body: Json, templates: Templates, media: Media) -> list[str]:
    tools = _tools(body)
    template = templates.pick(tools)
    messages = [_message(message, template.takes_parts_in_sglang, media) for message in listed(body["messages"])]
    last, begun = messages[-1], []
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if body.get("continue_final_message"):
            begun.append(messages.pop()["content"])
        elif not last.get("reasoning_content"):
            messages[-1] = {"role": "user", "content": last["content"]}
    variables = {**_variables(body), "tools": tools, "add_generation_prompt": True}
    try:
        return [template.render(messages, variables), *begun]
    except (TemplateError, TypeError):
        if not tools:
            raise
    # Some templates expect bare functions.
    return [template.render(messages, {**variables, "tools": [tool["function"] for tool in tools]}), *begun]


def _variables(body: Json) -> Json:
    variables: Json = {}
    reasoning = body.get("reasoning") or {}
    effort = reasoning.get("effort", body.get("reasoning_effort"))
    if effort is not None:
        variables["reasoning_effort"] = effort
    if effort is not None or reasoning.get("enabled"):
        variables["thinking"] = variables["enable_thinking"] = effort != "none"
    return {**variables, **(body.get("chat_template_kwargs") or {})}


def _tools(body: Json) -> list[Json] | None:
    choice = body.get("tool_choice")
    if not body.get("tools") or choice == "none":
        return None
    tools = listed(body["tools"])
    if isinstance(choice, dict):
        return [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return tools


def _message(message: Json, as_parts: bool, media: Media) -> Json:
    role, content = message["role"].lower(), message.get("content") or ""
    if not isinstance(content, str):
        content = _content(role, listed(content), as_parts, media)
    normal = {"role": role, "content": content}
    if role != "user":
        normal.update((key, message[key]) for key in _MESSAGE_KEYS if message.get(key) is not None)
        if message.get("tool_calls") is not None:
            normal["tool_calls"] = [_tool_call(call) for call in listed(message["tool_calls"])]
        if message.get("tools") is not None:
            normal["tools"] = message["tools"]
    return normal


def _content(role: str, parts: list[Json], as_parts: bool, media: Media) -> str | list[Json]:
    if not as_parts or (role == "tool" and all(part["type"] in TEXT_TYPES for part in parts)):
        return " ".join([part["text"] for part in parts if part["type"] in TEXT_TYPES])
    normal = []
    for part in parts:
        if part["type"] == "tool_reference":
            normal.append(part)
        elif part["type"] not in ("thinking", "reasoning"):
            normal.append({"type": "text", "text": part["text"] if part["type"] in TEXT_TYPES else media.mark(part)})
    return normal


def _tool_call(call: Json) -> Json:
    function = {"name": call["function"].get("name"), "arguments": parsed_arguments(call)}
    return {"id": call.get("id"), "index": call.get("index"), "type": "function", "function": function}
