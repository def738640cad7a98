"""Coding agents' requests, against what each release of vLLM and SGLang made of them."""

import pytest

from adp_router.config.schema import PoolConfig
from adp_router.prompts.apis import Api
from adp_router.prompts.dialects import DIALECTS
from adp_router.prompts.reader import PromptReader
from adp_router.prompts.releases import release_to_follow
from adp_router.prompts.token_cache import TokenCache
from tests.prompts import agent_requests as made
from tests.prompts.agent_requests import REQUESTS
from tests.prompts.readers import SMOL, assert_exact, decode, make_reader, read, shared_tokens
from tests.prompts.recordings import RELEASES, SETUPS, RecordedEngine, key_of, recording, replayed, tokenizing

RUNS = [(*release, name) for release in RELEASES for name, setup in SETUPS.items() if setup.runs_on(*release)]
# `/tokenize` changes the order of keys: SGLang's in a tool that lacks one, and vLLM's in a call.
NULL_KEYS = {"responses: free-form tool", "responses: bare tool", "chat: null in a tool"}
CALLS = {case for case, (_, body) in REQUESTS.items() if case.startswith("responses") and "call_id" in str(body)}


async def unknown_cases(reader, recorded):
    """Those that were matched by their bytes. Every other must have the engine's ids."""
    unknown = set()
    assert len(recorded) > 0.7 * len(REQUESTS)  # the engine refused the rest
    for case, ids in recorded.items():
        api, body = REQUESTS[case]
        reading = await read(reader, body, api)
        if reading.fallback is None:
            assert decode(reading.prompt.tokens) == decode(ids[:-1]), case  # for a failure that can be read
            assert_exact(reading, ids)
        else:
            assert (reading.fallback, reading.prompt.known) == ("unknown_ids", 0), case
            assert len(reading.prompt.tokens), case
            unknown.add(case)
    return unknown


def local_reader(threads, engine, version, setup, remote):
    endpoints = [{"url": "http://127.0.0.1:1", "engine": engine}]
    pool = PoolConfig(tokenizer=SMOL, chat_template=SETUPS[setup].options()["template"], endpoints=endpoints)
    return PromptReader.load(pool, TokenCache(2**20), threads, remote, lambda: release_to_follow(version))


@pytest.mark.parametrize(("engine", "version", "setup"), RUNS)
async def test_an_engine_that_is_asked_gives_the_ids_of_its_real_route(threads, engine, version, setup):
    recorded = recording(engine, version)[setup]["ids"]
    reader = PromptReader(DIALECTS[engine], threads, remote=replayed(engine, version, setup).ids)
    if engine == "sglang":
        expected = NULL_KEYS | ({"messages: odd tools"} if version == "1.0.1" else set())
    else:
        expected = CALLS & recorded.keys() if setup in ("string", "parts") else set()
    assert await unknown_cases(reader, recorded) == expected


@pytest.mark.parametrize(("engine", "version", "setup"), [run for run in RUNS if SETUPS[run[2]].template])
async def test_a_local_tokenizer_gives_the_engines_ids_and_asks_only_about_thinking(threads, engine, version, setup):
    asker, asked = replayed(engine, version, setup), []

    async def remote(api, body):
        asked.append(body)
        return await asker.ids(api, body)

    reader = local_reader(threads, engine, version, setup, remote)
    assert not await unknown_cases(reader, recording(engine, version)[setup]["ids"])
    assert all(engine == "sglang" and "signature" in str(body["messages"]) for body in asked)
    if setup in ("thinking", "hoisting"):
        assert all(body.get("thinking") in (None, {"type": "disabled"}) for body in asked)


def refusing(engine, version):
    return tokenizing(engine, version, RecordedEngine(lambda route, body: None)).ids


async def test_claude_codes_next_turn_extends_what_was_sent(threads):
    reader = PromptReader(DIALECTS["sglang"], threads, remote=refusing("sglang", "0.5.18"))
    _, first = made.claude(*made.THOUGHT)
    unmarked = made.said("user", made.result("t1", "1\tpass"))
    _, second = made.claude(*made.USED[:2], unmarked, made.YES, made.said("user", made.text("Go on.", **made.MARK)))
    second["tools"] = [{key: value for key, value in tool.items() if key != "cache_control"} for tool in first["tools"]]
    _, other = made.claude(*made.USED[:2], made.said("user", made.result("t1", "2\tfail")))
    assert first["system"] != second["system"]
    (one, _), (two, _), (three, _) = [await read(reader, body, Api.MESSAGES) for body in (first, second, other)]
    assert shared_tokens(one, two) == len(one.tokens) < len(two.tokens)
    assert shared_tokens(one, three) < len(one.tokens)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_an_item_that_we_do_not_know_is_matched_by_what_was_sent(threads, engine):
    novel = {"type": "local_shell_call", "call_id": "c1", "action": {"command": ["ls"]}}
    api, first = made.codex(
        made.HI, made.reasoning(encrypted_content="gAAA"), {**novel, "id": "a", "status": "completed"}
    )
    _, second = made.codex(made.HI, made.reasoning(encrypted_content="gBBB"), novel, made.output("c1"))
    for remote in (None, replayed(engine, dict(RELEASES)[engine], "thinking").ids):
        reader = make_reader(threads, dialect=engine, remote=remote)
        one, two = [await read(reader, body, api) for body in (first, second)]
        assert (one.fallback, two.fallback, one.prompt.known) == ("unknown_ids", "unknown_ids", 0)
        assert 0 < shared_tokens(one.prompt, two.prompt) == len(one.prompt.tokens) < len(two.prompt.tokens)


@pytest.mark.parametrize(
    ("engine", "version", "untold"),
    [
        ("vllm", "0.32.0", {Api.CHAT, Api.MESSAGES, Api.RESPONSES}),
        ("vllm", "0.35.0", {Api.RESPONSES}),
        ("sglang", "1.0.1", {Api.RESPONSES}),
    ],
)
async def test_harmony_is_not_asked_of_a_route_that_would_use_the_template(threads, engine, version, untold):
    def answer(route, body):  # five tokens for anything, as for the five marks of Harmony
        return {"tokens": [1, 2, 3, 4, 5], "input_tokens": 5, "model_type": "gpt_oss"}

    reader = PromptReader(DIALECTS[engine], threads, remote=tokenizing(engine, version, RecordedEngine(answer)).ids)
    for api, body in (made.chat(made.HI), made.claude(made.HI), made.codex(made.HI)):
        assert (await read(reader, body, api)).fallback == ("unknown_ids" if api in untold else None)


async def test_a_request_for_an_unknown_model_does_not_spoil_what_is_found_out(threads):
    recorded = recording("vllm", "0.35.0")["thinking"]

    def answer(route, body):
        return recorded["calls"][key_of(route, body)] if body["model"] == "smol" else None

    reader = PromptReader(DIALECTS["vllm"], threads, remote=tokenizing("vllm", "0.35.0", RecordedEngine(answer)).ids)
    api, body = REQUESTS["messages: inline system"]
    assert (await read(reader, {**body, "model": "other"}, api)).fallback == "tokenize_failed"
    assert_exact(await read(reader, body, api), recorded["ids"]["messages: inline system"])
