"""What TensorRT-LLM does to a chat request before its template."""

from adp_router.config.releases import Release
from adp_router.prompts.bodies import TEXT_TYPES, Json, listed, parsed_arguments, text_part
from adp_router.prompts.dialects.vllm import normalise_tools
from adp_router.prompts.media import Media
from adp_router.prompts.template import Templates


def render(body: Json, templates: Templates, media: Media, release: Release) -> list[str]:
    tools = normalise_tools(body)
    template = templates.pick(tools)
    messages = [_message(message, template.loops_over_content, media) for message in listed(body["messages"])]
    variables = {
        "tools": tools,
        "documents": body.get("documents"),
        "add_generation_prompt": body.get("add_generation_prompt", True),
        **(body.get("chat_template_kwargs") or {}),
    }
    return [template.render(messages, variables)]


def _message(message: Json, as_parts: bool, media: Media) -> Json:
    role, content = message["role"], message.get("content") or ""
    normal = {"role": role, "content": content if isinstance(content, str) else _content(content, as_parts, media)}
    if role == "assistant":
        for key in ("reasoning_content", "reasoning"):
            if message.get(key) is not None:
                normal["reasoning_content"] = message[key]
        if message.get("tool_calls") is not None:
            normal["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": parsed_arguments(call)}}
                for call in listed(message["tool_calls"])
            ]
    elif role == "tool" and "tool_call_id" in message:
        normal["tool_call_id"] = message["tool_call_id"]
    return normal


def _content(content: object, as_parts: bool, media: Media) -> str | list[Json]:
    """Only a message with media is ever given as parts."""
    texts, marks, in_order = [], [], []
    for part in listed(content):
        if not isinstance(part, str) and part["type"] not in TEXT_TYPES:
            marks.append(media.mark(part))
            in_order.append(marks[-1])
        elif text := part if isinstance(part, str) else part.get("text"):
            texts.append(text)
            in_order.append(text)
    if marks and as_parts:
        return [text_part(text) for text in in_order]
    return "\n".join(marks + texts)
