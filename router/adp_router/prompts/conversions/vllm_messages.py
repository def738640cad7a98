"""An Anthropic Messages request as the chat request that vLLM makes of it."""

from adp_router.prompts.bodies import (
    BILLING_HEADER,
    Json,
    UnknownIdsError,
    listed,
    object_schema,
    plain_content,
    text_part,
)
from adp_router.prompts.conversions.traits import Traits, known
from adp_router.prompts.releases import VLLM_0_32, VLLM_0_35

_UNRENDERED_BLOCKS = frozenset({"redacted_thinking", "tool_reference"})


def as_chat(body: Json, traits: Traits) -> Json:
    system = body.get("system") or ""
    system = system if isinstance(system, str) else _system_text(system)
    messages: list[Json] = []
    for message in listed(body["messages"]):
        role, content = message["role"], message["content"]
        if role != "system":
            messages += [{"role": role, "content": content}] if isinstance(content, str) else _turn(message, traits)
        elif not known(traits.keeps_inline_system):
            system += _system_text(content)
        elif text := _system_text(content):
            messages.append({"role": "system", "content": text})
    effort = (body.get("output_config") or {}).get("effort")
    if (body.get("thinking") or {}).get("type") in ("disabled", "between_tools"):
        if traits.release < VLLM_0_32:
            raise UnknownIdsError("older releases ignore it")
        effort = "none" if known(traits.honours_no_effort) else "low"
    choice = body.get("tool_choice") or {}
    return {
        "messages": [{"role": "system", "content": system}, *messages] if system else messages,
        "tools": _tools(body),
        "tool_choice": {"function": choice} if choice.get("type") == "tool" else choice.get("type"),
        "reasoning_effort": effort,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def _system_text(content: str | list[Json]) -> str:
    texts = [content] if isinstance(content, str) else [b.get("text") for b in listed(content) if b["type"] == "text"]
    return "".join([text for text in texts if text and not text.startswith(BILLING_HEADER)])


def _turn(turn: Json, traits: Traits) -> list[Json]:
    """The messages for one turn: its tool results, then the rest."""
    role = turn["role"]
    messages: list[Json] = []
    parts: list[Json] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    for block in listed(turn["content"]):
        match block["type"]:
            case "text":
                parts += [text_part(block["text"])] if block.get("text") else []
            case "thinking":
                thoughts += [] if block.get("thinking") is None else [block["thinking"]]
            case "tool_use":
                function = {"name": block.get("name") or "", "arguments": block.get("input") or {}}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case "tool_result" if role == "user":
                messages += _tool_result(block, traits)
            case "tool_result":
                parts.append(text_part(f"Tool result: {block.get('content') or ''}"))
            case kind if kind not in _UNRENDERED_BLOCKS:
                parts.append(block)  # media
    message: Json = {"role": role}
    if parts:
        message["content"] = plain_content(parts)
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return [*messages, message] if parts or role != "user" else messages


def _tool_result(block: Json, traits: Traits) -> list[Json]:
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    content = block.get("content") or ""
    if isinstance(content, str):
        return [{**result, "content": content}]
    text = "\n".join([item.get("text", "") for item in listed(content) if item.get("type") == "text"])
    messages: list[Json] = [{**result, "content": text}]
    if images := [item for item in content if item.get("type") == "image"]:
        messages.append({"role": "user", "content": images})
    names = (item.get("tool_name") or item.get("name") for item in content if item.get("type") == "tool_reference")
    references = [{"type": "tool_reference", "name": name} for name in names if name]
    if references and traits.release >= VLLM_0_35:
        messages[0]["content"] = [*references, text_part(text)] if text else references
    elif references:
        messages.append({**result, "content": references})
    return messages


def _tools(body: Json) -> list[Json] | None:
    """The tools in effect at the end of the conversation, whose system messages may add and remove some."""
    tools = body.get("tools")
    blocks = (m["content"] for m in body["messages"] if m["role"] == "system" and not isinstance(m["content"], str))
    changes = [block for content in blocks for block in content if block["type"] in ("tool_addition", "tool_removal")]
    if changes:
        by_name = {tool["name"]: tool for tool in tools or ()}
        removed = {}
        for change in changes:
            tool = change["tool"].get("definition") or {**by_name[change["tool"]["name"]], "defer_loading": None}
            by_name[tool["name"]] = tool
            removed[tool["name"]] = change["type"] == "tool_removal"
        tools = [tool for name, tool in by_name.items() if not removed.get(name)]
    return None if tools is None else [_tool(tool) for tool in listed(tools)]


def _tool(tool: Json) -> Json:
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": object_schema(tool)}
    function.update((key, tool[key]) for key in ("strict", "defer_loading") if tool.get(key) is not None)
    return {"type": "function", "function": function}
