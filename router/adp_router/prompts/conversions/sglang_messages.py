"""An Anthropic Messages request as the chat request that SGLang makes of it."""

from adp_router.prompts.bodies import Json, UnknownIdsError, listed, object_schema, plain_content, text_part
from adp_router.prompts.conversions.traits import Thoughts, Traits, known
from adp_router.prompts.releases import SGLANG_0_5_23, SGLANG_1

_HOSTED_TOOLS = ("web_search_", "computer_", "bash_", "text_editor_")


def as_chat(body: Json, traits: Traits) -> Json:
    if traits.release < SGLANG_0_5_23:
        raise UnknownIdsError("this release converts in another way")
    tools = [_tool(tool, traits) for tool in body.get("tools") or () if not _is_hosted(tool)]
    if traits.loads_tools and any(tool.get("defer_loading") for tool in tools):
        raise UnknownIdsError("the model's encoder loads deferred tools")
    chat = {"messages": _messages(body, traits), **_reasoning(body, traits)}
    if tools:
        choice = body.get("tool_choice") or {"type": "auto"}
        named = {"type": "function", "function": {"name": choice.get("name")}}
        chat.update(tools=tools, tool_choice={"tool": named, "any": "required"}.get(choice["type"], choice["type"]))
    if schema := ((body.get("output_config") or {}).get("format") or {}).get("schema"):
        described = {"name": "response", "schema": schema, "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    return chat


def _messages(body: Json, traits: Traits) -> list[Json]:
    system = body.get("system") or ""
    if isinstance(system, str):
        instructions = [system] if system.strip() else []
    else:
        instructions = [text for text in _texts(system) if text]
    messages: list[Json] = []
    notes: list[str] = []
    is_leading = True
    for message in _uncleared(listed(body["messages"])) if traits.release >= SGLANG_1 else listed(body["messages"]):
        role, content = message["role"], message["content"]
        if role != "system" or known(traits.keeps_inline_system):
            is_leading = False
            _add_notes(messages, notes)
            messages += [{"role": role, "content": content}] if isinstance(content, str) else _turn(message, traits)
        elif note := "\n".join(filter(None, map(str.strip, _texts(content)))):
            if is_leading or traits.release < SGLANG_1:
                instructions.append(note)
            else:
                notes.append(f"<system>{note}</system>")
    _add_notes(messages, notes)
    return [{"role": "system", "content": "\n".join(instructions)}, *messages] if instructions else messages


def _uncleared(messages: list[Json]) -> list[Json]:
    """A system message may be meant only until the user's next."""
    last_user = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [one for at, one in enumerate(messages) if at >= last_user or one.get("clear_at") != "next_user_message"]


def _texts(content: str | list[Json]) -> list[str]:
    if isinstance(content, str):
        return [content]
    if any(block["type"] in ("tool_addition", "tool_removal") for block in listed(content)):
        raise UnknownIdsError("the tools change within the conversation")
    return [block["text"] for block in content if block["type"] == "text"]


def _add_notes(messages: list[Json], notes: list[str]) -> None:
    """Moves them all to the last message."""
    if not notes:
        return
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": ""})
    if isinstance(content := messages[-1]["content"], str):
        messages[-1]["content"] = "\n\n".join([content, *notes] if content else notes)
    else:
        content += map(text_part, notes)
    notes.clear()


def _turn(turn: Json, traits: Traits) -> list[Json]:
    """The messages for one turn, in the order of its blocks."""
    role, blocks = turn["role"], listed(turn["content"])
    messages: list[Json] = []
    parts: list[Json] = []
    rest: Json = {"role": role}
    if role == "assistant" and (thought := "\n".join(filter(None, (block.get("thinking") for block in blocks)))):
        if known(traits.thoughts) is Thoughts.FIELD:
            rest["reasoning_content"] = thought
        elif traits.thoughts is not Thoughts.DROPPED:
            parts.append(text_part(known(traits.thoughts).value.format(thought)))
    for block in blocks:
        match block["type"]:
            case "tool_use":
                function = {"name": block["name"], "arguments": block.get("input") or {}}
                rest.setdefault("tool_calls", []).append({"id": block["id"], "type": "function", "function": function})
            case "tool_result" if role == "user":
                messages += [{"role": role, "content": plain_content(parts)}] if parts else []
                parts = []
                result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or block.get("id") or ""}
                messages += [{**result, "content": content} for content in _results(block.get("content") or "")]
            case "tool_result" | "tool_addition" | "tool_removal":
                raise UnknownIdsError("a block that only some models take here")
            case _:
                parts += _parts(block)
    if parts or role != "user":
        messages.append({**rest, "content": plain_content(parts) if parts else None if "tool_calls" in rest else ""})
    return messages


def _parts(block: Json) -> list[Json]:
    match block["type"]:
        case "text":
            return [text_part(block["text"])]
        case "image":
            return [{"type": "image_url", "image_url": block["source"]}]
        case "search_result":
            source, content = block.get("source"), block.get("content")
            fields = {
                "Title": block.get("title"),
                "Source": source.get("url") or source.get("text") if isinstance(source, dict) else source,
                "Content": "\n".join(filter(None, _texts(content or ""))),
            }
            text = "\n".join([f"{label}: {value}" for label, value in fields.items() if value])
            return [text_part(text)] if text else []
    return []


def _results(content: str | list[Json]) -> list[str | list[Json]]:
    """References to tools never share a message with the rest of a result."""
    if isinstance(content, str):
        return [content]
    runs: list[list[Json]] = []
    for block in listed(content):
        is_reference = block["type"] == "tool_reference"
        name = block.get("tool_name") or block.get("name")
        for part in [{"type": "tool_reference", "name": name}] if is_reference and name else _parts(block):
            if part.get("text") == "":
                continue
            if not runs or (runs[-1][0]["type"] == "tool_reference") != is_reference:
                runs.append([])
            runs[-1].append(part)
    return [plain_content(run) for run in runs] or [""]


def _reasoning(body: Json, traits: Traits) -> Json:
    variables: Json = {}
    if (thinking := body.get("thinking")) and known(traits.switches_thinking):
        # SGLang sets the one of them that the template reads.
        variables["thinking"] = variables["enable_thinking"] = thinking["type"] != "disabled"
    effort = (body.get("output_config") or {}).get("effort")
    effort = "max" if effort == "xhigh" else effort
    if effort is None or variables:
        return {"chat_template_kwargs": variables, "reasoning_effort": effort}
    # As a field of a chat request, it would turn thinking on.
    return {"chat_template_kwargs": {"reasoning_effort": effort}}


def _is_hosted(tool: Json) -> bool:
    return str(tool.get("type")).startswith(_HOSTED_TOOLS)


def _tool(tool: Json, traits: Traits) -> Json:
    function = {"name": tool["name"]}
    if tool.get("description") is not None or traits.release < SGLANG_1:
        function["description"] = tool.get("description") or ""
    function.update(parameters=object_schema(tool), strict=tool.get("strict", False))
    return {"type": "function", "function": function, "defer_loading": tool.get("defer_loading")}
