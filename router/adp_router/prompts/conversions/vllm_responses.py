"""A Responses request as the chat request that vLLM makes of it."""

from adp_router.prompts.bodies import CUSTOM_TOOL_PARAMETERS, BuiltCall, Json, UnknownIdsError, input_items, listed
from adp_router.prompts.conversions.traits import Traits
from adp_router.prompts.releases import VLLM_0_32, VLLM_0_35


def as_chat(body: Json, traits: Traits) -> Json:
    if traits.release < VLLM_0_32 and body.get("tools"):
        raise UnknownIdsError("older releases show tools in other ways")
    items = input_items(body)
    messages: list[Json] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    for item in items:
        _add_item(messages, item, traits)
    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete")
    continued = unfinished and last.get("type", "message") in ("message", "reasoning")
    tools = [{"type": "function", "function": function} for function in _functions(body.get("tools") or [])]
    choice = body.get("tool_choice")
    return {
        "messages": messages,
        "tools": tools if body.get("tools") else None,
        "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
        "add_generation_prompt": not continued,
        "continue_final_message": continued,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def _add_item(messages: list[Json], item: Json, traits: Traits) -> None:
    match item.get("type"):
        case "function_call":
            name = f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]
            _add_call(messages, item["call_id"], name, item["arguments"])
        case "custom_tool_call":
            _add_call(messages, item["call_id"], item["name"], {"input": item.get("input") or ""})
        case "function_call_output" | "custom_tool_call_output":
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        case "reasoning":
            texts = item.get("content") or item.get("summary")
            _add_to_reply(messages, "reasoning_content", texts[0]["text"] if texts else "")
        case _ if "role" not in item:
            raise UnknownIdsError("an input item of an unknown type")
        case _ if item["role"] == "assistant" and (text := _first_text(item.get("content"))) is not None:
            _add_to_reply(messages, "content", text)
        case _ if item["role"] == "assistant" and traits.release >= VLLM_0_35:
            _add_to_reply(messages, "content", "")
        case _ if item["role"] == "assistant":  # a copy, since later items may add to it
            messages.append({**item, "tool_calls": list(item.get("tool_calls") or ())})
        case _:
            messages.append(item)


def _first_text(content: str | list[Json] | None) -> str | None:
    return content if isinstance(content, str) else content[0].get("text") if content else None


def _add_to_reply(messages: list[Json], key: str, text: str) -> None:
    """The items of one reply make one message, until a second of the same kind comes."""
    if messages and messages[-1]["role"] == "assistant" and messages[-1].get(key) is None:
        messages[-1][key] = text
    else:
        messages.append({"role": "assistant", key: text})


def _add_call(messages: list[Json], call_id: str, name: str, arguments: str | Json) -> None:
    call = BuiltCall(id=call_id, function={"name": name, "arguments": arguments}, type="function")
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    messages[-1].setdefault("tool_calls", []).append(call)


def _functions(tools: list[Json]) -> list[Json]:
    """The tools that the model is shown. Hosted ones, such as web search, are not."""
    functions: list[Json] = []
    for tool in listed(tools):
        match tool["type"]:
            case "function":
                functions.append({key: value for key, value in tool.items() if key != "type"})
            case "namespace":
                members = _functions([member for member in tool["tools"] if member["type"] == "function"])
                functions += [{**member, "name": f"{tool['name']}__{member['name']}"} for member in members]
            case "custom":
                function = {"name": tool["name"], "description": tool.get("description")}
                functions.append({**function, "parameters": CUSTOM_TOOL_PARAMETERS})
            case "tool_search" if tool.get("execution") == "client":
                raise UnknownIdsError("the engine writes this tool itself")
    return functions
