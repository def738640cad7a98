"""The recordings in tests/data/prompts/agents: how the engines were set up, and a client that answers from them."""

import hashlib
import json
import lzma
from functools import cache
from typing import NamedTuple

import pytest

from adp_router.engines.client import CallError
from adp_router.engines.tokenizing import SglangTokenizing, VllmTokenizing
from tests.support.paths import DATA

FOLDER = DATA / "prompts" / "agents"
RELEASES = [("sglang", "0.5.23"), ("sglang", "1.0.1"), ("vllm", "0.32.0"), ("vllm", "0.35.0")]


class Setup(NamedTuple):
    template: str | None = None
    reasoning_parser: str | None = None
    encoder: str | None = None

    def runs_on(self, engine, version):
        if engine == "vllm":  # its reasoning parser leaves prompts alone, so one set-up of a template is enough
            return self != SETUPS["thinking, no parser"]
        return self.encoder != "deepseek_v4"  # that encoder needs the model's own tokenizer

    def options(self):
        options = self._replace(template=self.template and str(FOLDER / self.template))._asdict()
        return {name: value for name, value in options.items() if value}


SETUPS = {
    "thinking": Setup("thinking.jinja", "qwen3"),
    "thinking, no parser": Setup("thinking.jinja"),
    "hoisting": Setup("hoisting.jinja", "deepseek-v3"),
    "string": Setup("../string.jinja", "qwen3"),
    "parts": Setup("../parts.jinja", "qwen3"),
    "DeepSeek V3.2": Setup(None, "deepseek-v3", "deepseek_v32"),
    "DeepSeek V4": Setup(None, "deepseek-v4", "deepseek_v4"),
}


class RecordedEngine:
    """In place of the router's client. `answer` gives the engine's reply, or None for its refusal."""

    def __init__(self, answer):
        self._answer = answer

    async def pass_on(self, route, body):
        if route.endswith("/render"):
            raise CallError("vLLM runs without --enable-scale-out", 403)
        if (reply := self._answer(route, body)) is None:
            raise CallError("the engine refused", 400)
        return reply

    async def get_json(self, route):
        return await self.pass_on(route, None)


def key_of(route, body):
    return f"{route} {hashlib.sha256(json.dumps(body).encode()).hexdigest()[:16]}"


def tokenizing(engine, version, client):
    asker = {"sglang": SglangTokenizing, "vllm": VllmTokenizing}[engine](client)
    asker.follow(version)
    return asker


@cache
def recording(engine, version):
    return json.loads(lzma.decompress((FOLDER / f"{engine}-{version}.json.xz").read_bytes()))


def replayed(engine, version, setup):
    """What asks that engine for ids."""
    calls = recording(engine, version)[setup]["calls"]

    def answer(route, body):
        if key_of(route, body) not in calls:
            pytest.fail(f"the engine was never sent this call of {route}; record again")
        return calls[key_of(route, body)]

    return tokenizing(engine, version, RecordedEngine(answer))
