"""Conversations shaped like those of Claude Code and Codex, streamed by the SDKs of their APIs."""

from typing import NamedTuple

from anthropic import Anthropic

from tests.engines_real.processes import PATIENCE_S
from tests.engines_real.setups import MODEL
from tests.engines_real.traffic import connect, words

RULES = "You are a coding agent. Read before you write, and keep  2 spaces. " * 4
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


class Turn(NamedTuple):
    rank: str
    matched: int
    cached: int
    prompt_tokens: int


def _turn(headers, cached, prompt_tokens):
    return Turn(headers["x-adp-rank"], int(headers["x-adp-matched-tokens"]), cached, prompt_tokens)


def _text(text, kind="text", **fields):
    return {"type": kind, "text": text, **fields}


class ClaudeCode:
    route = "/v1/messages"

    def __init__(self, rng):
        self._rng, self._session = rng, f"{rng.getrandbits(64):x}"
        self._messages = [{"role": "user", "content": [_text("<system-reminder>"), _text(words(rng, 120))]}]

    def send(self, url):
        *earlier, last = self._messages
        marked = last | {"content": [*last["content"][:-1], last["content"][-1] | EPHEMERAL]}  # the mark moves on
        billing = _text(f"x-anthropic-billing-header: cc_version=2.1.0.{self._session[:3]}; cc_entrypoint=cli;")
        with (
            Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE_S) as client,
            client.messages.stream(
                model=MODEL,
                max_tokens=2,
                system=[billing, _text("You are in a terminal.", **EPHEMERAL), _text(RULES, **EPHEMERAL)],
                tools=[{"name": "Read", "description": "Reads a file.", "input_schema": SCHEMA}],
                messages=[*earlier, marked],
                extra_headers={"x-claude-code-session-id": self._session},
            ) as stream,
        ):
            usage, headers = stream.get_final_message().usage, stream.response.headers
        call = f"toolu_{len(self._messages)}"
        thought = {"type": "thinking", "thinking": words(self._rng, 8), "signature": "s"}
        use = {"type": "tool_use", "id": call, "name": "Read", "input": {"path": "a.py"}}
        result = {"type": "tool_result", "tool_use_id": call, "content": [_text(words(self._rng, 30))]}
        self._messages.append({"role": "assistant", "content": [thought, _text("I will read it."), use]})
        self._messages.append({"role": "user", "content": [result, _text("<system-reminder>")]})
        cached = usage.cache_read_input_tokens or 0
        return _turn(headers, cached, usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0))


class Codex:
    route = "/v1/responses"

    def __init__(self, rng):
        self._rng, self._session = rng, f"{rng.getrandbits(64):x}"
        self._items = [
            {"type": "message", "role": role, "content": [_text(text, "input_text")]}
            for role, text in (("developer", "The sandbox is read-only."), ("user", words(rng, 120)))
        ]

    def send(self, url):
        with connect(url) as client:
            raw = client.responses.with_raw_response.create(
                model=MODEL,
                instructions=RULES,
                input=self._items,
                tools=[
                    {"type": "function", "name": "read", "description": "Reads.", "strict": False, "parameters": SCHEMA}
                ],
                tool_choice="auto",
                parallel_tool_calls=False,
                max_output_tokens=4,
                store=False,
                stream=True,
                prompt_cache_key=self._session,
                extra_headers={"session-id": self._session, "thread-id": self._session},
            )
            usage = list(raw.parse())[-1].response.usage
        call = f"call_{len(self._items)}"
        self._items += [
            {
                "type": "reasoning",
                "id": f"rs_{call}",
                "summary": [],
                "content": [_text(words(self._rng, 8), "reasoning_text")],
            },
            {"type": "function_call", "call_id": call, "name": "read", "arguments": '{"path": "a.py"}'},
            {"type": "function_call_output", "call_id": call, "output": words(self._rng, 30)},
        ]
        return _turn(raw.headers, usage.input_tokens_details.cached_tokens, usage.input_tokens)
