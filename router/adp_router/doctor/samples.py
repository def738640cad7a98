"""A small request for each API."""

from typing import Any

from adp_router.doctor.replies import Served, served_of
from adp_router.doctor.subject import Subject
from adp_router.prompts.apis import Api

NOT_SERVED = (404, 405, 501)
INVALID = (400, 422)
_FEWEST_RESPONSE_TOKENS = 16  # some servers refuse fewer, and SGLang 0.5.10 takes two off
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_CALL_ID = "a1b2c3d4e"


async def send(subject: Subject, api: Api, body: dict[str, Any], rank: int = 0) -> Served:
    """Raises `CallError`."""
    return served_of(await subject.post(api, body, rank))


def plain_request(subject: Subject, api: Api) -> dict[str, Any]:
    text = subject.new_words()
    match api:
        case Api.CHAT | Api.MESSAGES:
            return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
        case Api.COMPLETIONS:
            return {"prompt": text, "max_tokens": 1}
        case Api.RESPONSES:
            return {"input": text, "max_output_tokens": _FEWEST_RESPONSE_TOKENS, "store": False}
        case Api.EMBEDDINGS:
            return {"input": text}


def agents_request(subject: Subject, api: Api) -> dict[str, Any] | None:
    """A second turn as Claude Code or Codex sends it. It starts with new words, wherever a template puts tools."""
    rules, about, task = subject.new_words(), subject.new_words(), subject.new_words()
    if api is Api.MESSAGES:
        return plain_request(subject, api) | {
            "system": _texts("text", "x-anthropic-billing-header: cc_version=2.1.0; cch=00000;", rules, "Be brief."),
            "tools": [{"name": "read", "description": about, "input_schema": _SCHEMA}],
            "messages": [
                {"role": "user", "content": _texts("text", "A reminder.", task)},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "I need the file.", "signature": "s"},
                        {"type": "tool_use", "id": _CALL_ID, "name": "read", "input": {"path": "a.py"}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": _CALL_ID, "content": "x =  1"}]},
            ],
        }
    if api is Api.RESPONSES:
        return plain_request(subject, api) | {
            "instructions": rules,
            "tools": [
                {"type": "function", "name": "read", "description": about, "strict": False, "parameters": _SCHEMA}
            ],
            "input": [
                {"type": "message", "role": "developer", "content": _texts("input_text", "Be brief.")},
                {"type": "message", "role": "user", "content": _texts("input_text", task)},
                {"type": "reasoning", "id": "rs_1", "summary": [], "content": _texts("reasoning_text", "The file.")},
                {"type": "function_call", "call_id": _CALL_ID, "name": "read", "arguments": '{"path": "a.py"}'},
                {"type": "function_call_output", "call_id": _CALL_ID, "output": "x =  1"},
            ],
        }
    return None


def _texts(kind: str, *texts: str) -> list[dict[str, str]]:
    return [{"type": kind, "text": text} for text in texts]
