"""Requests shaped like those of Claude Code, Codex and chat clients. The engines' ids for them are recorded."""

import base64
import zlib

from adp_router.prompts.apis import Api

MARK = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"required": ["path"], "properties": {"path": {"type": "string", "description": "<süß>"}}, "type": "object"}
THINK = {"type": "enabled", "budget_tokens": 1024}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def said(role, *content, **fields):
    return {"role": role, "content": content[0] if isinstance(content[0], str) else list(content), **fields}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "s"}


def use(id_):
    return {"type": "tool_use", "id": id_, "name": "Read", "input": {"path": "ü.py", "limit": 10}}


def result(id_, content, **fields):
    return {"tool_use_id": id_, "type": "tool_result", "content": content, **fields}


def billing(number):
    return text(f"x-anthropic-billing-header: cc_version=2.1.88.a3f; cc_entrypoint=cli; cch={number:05};")


def claude(*turns, **fields):
    system = [billing(len(turns)), text("You are a coding agent.", **MARK), text("Be brief. x =  1\n", **MARK)]
    tools = [
        {"input_schema": SCHEMA, "description": "Reads a file.", "name": "Read"},
        {"name": "Stop", "description": "Ends.", "input_schema": {"properties": {}}, **MARK},
    ]
    body = {"model": "smol", "max_tokens": 2048, "stream": True, "system": system, "tools": tools}
    return Api.MESSAGES, {**body, "messages": list(turns), "metadata": {"user_id": "u"}, **fields}


def item(role, *texts, **fields):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": words} for words in texts], **fields}


def reasoning(summary=(), content=(), **fields):
    summaries = [{"type": "summary_text", "text": words} for words in summary]
    contents = [{"type": "reasoning_text", "text": words} for words in content]
    return {"type": "reasoning", "id": "rs_1", "summary": summaries, "content": contents or None, **fields}


def call(id_, arguments='{"path": "ü.py"}', **fields):
    return {"type": "function_call", "name": "shell", "arguments": arguments, "call_id": id_, **fields}


def output(id_, content="ok"):
    return {"type": "function_call_output", "call_id": id_, "output": content}


def codex(*items, **fields):
    body = {"model": "smol", "instructions": "You are a coding agent.", "store": False, "stream": True}
    body |= {"tools": [SHELL], "tool_choice": "auto", "parallel_tool_calls": False, "prompt_cache_key": "k"}
    return Api.RESPONSES, {**body, "include": ["reasoning.encrypted_content"], "input": list(items), **fields}


def chat(*turns, **fields):
    return Api.CHAT, {"model": "smol", "messages": list(turns), **fields}


def function(**fields):
    return {"type": "function", "function": fields}


ASK = said("user", text("<system-reminder>Mind the tests.</system-reminder>"), text("Fix it.", **MARK))
HI, YES = said("user", "Hi"), said("assistant", "Yes?")
USED = [ASK, said("assistant", text("Looking."), use("t1")), said("user", result("t1", "1\tpass", **MARK))]
THOUGHT = [ASK, said("assistant", thought("First."), thought("Then."), text("Looking."), use("t1")), USED[2]]
NOTES = [HI, said("system", " Mind the date. "), YES, HI, said("system", text("One."), text("Two."))]
REFERENCE = {"type": "tool_reference", "tool_name": "Stop"}
FOUND = {"type": "search_result", "title": "T", "source": "https://example.com", "content": [text("a"), text("b")]}

SHELL = {"type": "function", "name": "shell", "description": "Runs.", "strict": False, "parameters": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
SPACE = {"type": "namespace", "name": "mcp", "description": "More.", "tools": [{**SHELL, "name": "find"}]}
OPENING = [item("developer", "Ask first.", "Stay inside."), item("user", "<environment/>"), item("user", "Fix it.")]
PATCHED = [
    {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "*** ü", "status": "completed"},
    {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done"},
]
PACKED = "sglang-reasoning-v1." + base64.urlsafe_b64encode(zlib.compress(b"Packed.")).decode()

READ = function(name="Read", description="Reads.", parameters=SCHEMA)
CALL = {"id": "c1", "type": "function", "function": {"name": "Read", "arguments": '{"path": "ü.py"}'}}
ANSWER = {"role": "tool", "tool_call_id": "c1", "content": [text("a"), text("b")]}

REQUESTS = {
    "messages: first turn": claude(ASK),
    "messages: plain": claude(HI, YES, HI, system="Be brief.", tools=None, stream=False),
    "messages: tool result": claude(*USED),
    "messages: text around results": claude(
        ASK,
        said("assistant", use("t1"), use("t2")),
        said("user", text("Before."), result("t2", [text("a"), text(""), text("b")]), result("t1", []), text("After.")),
    ),
    "messages: error result": claude(*USED[:2], said("user", result("t1", [text("No.")], is_error=True))),
    "messages: search result": claude(*USED[:2], said("user", result("t1", [FOUND]))),
    "messages: tool reference": claude(*USED[:2], said("user", result("t1", [text("Found."), REFERENCE]))),
    "messages: thinking": claude(*THOUGHT, thinking=THINK),
    "messages: thinking, later turn": claude(
        *THOUGHT, said("assistant", thought("So."), text("Done.")), HI, thinking=THINK
    ),
    "messages: adaptive": claude(*THOUGHT, thinking={"type": "adaptive"}, output_config={"effort": "xhigh"}),
    "messages: thoughts, no switch": claude(*THOUGHT),
    "messages: thinking disabled": claude(*THOUGHT, thinking={"type": "disabled"}),
    "messages: between tools": claude(ASK, thinking={"type": "between_tools"}),
    "messages: effort alone": claude(ASK, output_config={"effort": "high"}),
    "messages: inline system": claude(*NOTES),
    "messages: leading system": claude(said("system", "First."), HI),
    "messages: system after a result": claude(*USED, said("system", "Mind the date.")),
    "messages: cleared system": claude(HI, said("system", "Once.", clear_at="next_user_message"), YES, HI),
    "messages: odd tools": claude(
        ASK,
        tools=[
            {"name": "a", "input_schema": SCHEMA, "strict": True},
            {"name": "b", "input_schema": {}, "defer_loading": True},
        ],
    ),
    "messages: hosted tool": claude(ASK, tools=[{"type": "web_search_20250305", "name": "web_search"}]),
    "messages: named tool": claude(ASK, tool_choice={"type": "tool", "name": "Stop"}),
    "messages: any tool": claude(ASK, tool_choice={"type": "any"}),
    "messages: no tool": claude(ASK, tool_choice={"type": "none"}),
    "messages: format": claude(ASK, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}),
    "messages: prefill": claude(HI, said("assistant", text("{"))),
    "responses: first turn": codex(*OPENING),
    "responses: text": codex(input="x =  1", tools=[], instructions=None, stream=False),
    "responses: calls": codex(*OPENING, call("c1"), call("c2", "{}"), output("c1"), output("c2")),
    "responses: reasoning": codex(
        *OPENING,
        reasoning(content=["Hm."]),
        item("assistant", "Looking."),
        call("c1"),
        output("c1"),
        reasoning={"effort": "high", "summary": "auto"},
    ),
    "responses: summary": codex(
        *OPENING, reasoning(["A.", "B."], ["C."]), call("c1"), output("c1"), reasoning={"summary": "auto"}
    ),
    "responses: packed reasoning": codex(*OPENING, reasoning(encrypted_content=PACKED), call("c1"), output("c1")),
    "responses: foreign reasoning": codex(*OPENING, reasoning(encrypted_content="gAAAAB"), call("c1"), output("c1")),
    "responses: no effort": codex(*OPENING, reasoning={"effort": "none"}),
    "responses: phases": codex(
        *OPENING,
        item("assistant", "Looking.", phase="commentary"),
        call("c1"),
        output("c1"),
        item("assistant", "Done.", phase="final_answer"),
        item("user", "Thanks."),
    ),
    "responses: two replies": codex(HI, item("assistant", "One.", "Two.", id="msg_1", status="completed"), YES, HI),
    "responses: later developer": codex(*OPENING, item("assistant", "Done."), said("developer", "New rules."), HI),
    "responses: output parts": codex(HI, call("c1"), output("c1", item("user", "a", "b")["content"])),
    "responses: custom tool": codex(*OPENING, *PATCHED, tools=[SHELL, PATCH]),
    "responses: free-form tool": codex(HI, *PATCHED, tools=[{"type": "custom", "name": "apply_patch"}]),
    "responses: namespace": codex(HI, call("c1", name="find", namespace="mcp"), output("c1"), tools=[SPACE, SHELL]),
    "responses: hosted tool": codex(HI, tools=[SHELL, {"type": "web_search"}]),
    "responses: bare tool": codex(HI, tools=[{"type": "function", "name": "shell", "parameters": SCHEMA}]),
    "responses: named tool": codex(
        HI, tools=[SHELL, {**SHELL, "name": "b"}], tool_choice={"type": "function", "name": "shell"}
    ),
    "responses: no tool": codex(HI, tool_choice="none"),
    "chat: digits": chat(said("user", "x =  1\n\n2. 12345")),
    "chat: stream": chat(HI, stream=True, stream_options={"include_usage": True}),
    "chat: parts": chat(said("system", text("a"), text("b", **MARK)), said("user", text("c"), text("d"), name="n")),
    "chat: developer": chat(said("system", "a"), said("developer", "b"), HI),
    "chat: odd tools": chat(
        HI,
        tools=[
            function(parameters=SCHEMA, name="a"),
            {"function": {"name": "b", "x": 1}, "type": "function", **MARK},
            function(strict=True, name="c", description="C."),
        ],
    ),
    "chat: deferred tool": chat(HI, tools=[{**READ, "defer_loading": True}]),
    "chat: null in a tool": chat(HI, tools=[function(name="a", description=None, parameters=SCHEMA)]),
    "chat: reasoning_content": chat(
        HI, said("assistant", "", reasoning_content="Hm.", tool_calls=[CALL]), ANSWER, tools=[READ]
    ),
    "chat: reasoning": chat(HI, {"role": "assistant", "reasoning": "Hm.", "tool_calls": [CALL]}, ANSWER, tools=[READ]),
    "chat: thinking parts": chat(HI, said("assistant", thought("Hm."), text("So."), tool_calls=[CALL]), ANSWER),
    "chat: effort": chat(HI, reasoning_effort="high"),
    "chat: no effort": chat(HI, reasoning_effort="none"),
    "chat: effort as a variable": chat(HI, chat_template_kwargs={"reasoning_effort": "max", "thinking": True}),
    "chat: thinking object": chat(HI, thinking={"type": "disabled"}),
    "chat: documents": chat(HI, documents=[{"title": "a", "text": "b"}]),
    "chat: final reply": chat(HI, YES, add_generation_prompt=False),
    "chat: continued": chat(HI, YES, add_generation_prompt=False, continue_final_message=True),
}
