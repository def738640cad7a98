"""What llama.cpp does to a chat request before its template."""

from adp_router.config.releases import Release
from adp_router.prompts.bodies import TEXT_TYPES, Json, listed, parsed_arguments, text_part
from adp_router.prompts.media import Media
from adp_router.prompts.template import Template, Templates

_MESSAGE_KEYS = ("reasoning_content", "name", "tool_call_id")


def render(body: Json, templates: Templates, media: Media, release: Release) -> list[str]:
    tools = [_tool(tool["function"]) for tool in listed(body["tools"])] if body.get("tools") else None
    template = templates.pick(tools)
    messages = [_message(message, template, media) for message in listed(body["messages"])]
    variables = {"tools": tools, "add_generation_prompt": body.get("add_generation_prompt", True)}
    begun = ""
    if messages[-1]["role"] == "assistant":  # always continued, asked or not
        content = messages.pop()["content"]
        begun = content if isinstance(content, str) else "".join([part["text"] for part in content])
        variables["add_generation_prompt"] = True
    return [template.render(messages, {**variables, **(body.get("chat_template_kwargs") or {})}) + begun]


def _tool(given: Json) -> Json:
    function = {
        "name": given["name"],
        "description": given.get("description", ""),
        "parameters": given.get("parameters", {}),
    }
    return {"type": "function", "function": function}


def _message(message: Json, template: Template, media: Media) -> Json:
    role = "system" if message["role"] == "developer" and not template.knows_developer else message["role"]
    content = message.get("content") or ""
    if not isinstance(content, str):
        texts = [part["text"] if part["type"] in TEXT_TYPES else media.mark(part) for part in listed(content)]
        content = [text_part(text) for text in texts] if template.loops_over_content else "\n".join(texts)
    elif template.refuses_strings:
        content = [text_part(content)]
    normal = {"role": role, "content": content}
    normal.update((key, message[key]) for key in _MESSAGE_KEYS if message.get(key))
    if message.get("tool_calls"):
        normal["tool_calls"] = [_tool_call(call) for call in listed(message["tool_calls"])]
    return normal


def _tool_call(call: Json) -> Json:
    normal = {"type": "function", "function": {"name": call["function"]["name"], "arguments": parsed_arguments(call)}}
    return {**normal, "id": call["id"]} if call.get("id") else normal
