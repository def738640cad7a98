"""What an engine's JSON parser accepts, the router accepts: half a surrogate pair above all."""

import copy
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from adp_router.request.bodies import raw_fields
from adp_router.request.members import join_members
from tests.support.processes import serving
from tests.support.routers import CHAT, COMPLETIONS, configuration, running
from tests.support.stubs import Stub

HALF = "\ud83d"
KEY = {"x-api-key": "k"}
TENANTS = {"secret": "s", "keys": [{"name": "acme", "api_key": "k"}], "allow_unsalted": ["sglang", "trtllm"]}
ROUTES = {"/version": {"version": "0.32.0"}}
IDS = {"cache_salt": "s", "extra_key": "e", "prompt_cache_key": "p", "conversation_params": {"conversation_id": "c"}}
COMMON = {"model": "m", "user": "u", "stream": True, "stream_options": {"other": "o"}, **IDS}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"title": "t"}}}]
PARTS = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
TURNS = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": PARTS, "name": "n"}], "tools": TOOLS},
    COMPLETIONS: {"prompt": ["one", "two"]},
    "/v1/responses": {"input": TURNS, "instructions": "i"},
    "/v1/messages": {"messages": TURNS, "system": "s"},
    "/v1/embeddings": {"input": [TURNS, TURNS]},
}


def with_a_half(value):
    """Each way to end one string of `value` in half a pair. An object also gets a key that does."""
    if isinstance(value, str):
        yield value + HALF
    elif isinstance(value, dict | list):
        if isinstance(value, dict):
            yield value | {HALF: 1}
        for key in value if isinstance(value, dict) else range(len(value)):
            for changed in with_a_half(value[key]) if key not in ("type", "role") else ():
                whole = copy.copy(value)
                whole[key] = changed
                yield whole


def without_ours(body):
    return {key: value for key, value in body.items() if key not in (*IDS, "stream_options")}


@pytest.mark.parametrize("top", [{}, {"tenants": TENANTS}], ids=["open", "tenants"])
@pytest.mark.parametrize(("kind", "has_tokenizer"), [("vllm", True), ("sglang", True), ("trtllm", False)])
async def test_any_string_may_hold_one(emulated_tokenizer, top, kind, has_tokenizer):
    pool = {"tokenizer": emulated_tokenizer if has_tokenizer else None, "request_usage": True}
    async with Stub(routes=ROUTES) as engine, running({"url": engine.url, "engine": kind}, pool=pool, **top) as router:
        for route, fields in BODIES.items():
            for body in with_a_half(COMMON | fields):
                assert (await router.post(body, route, KEY)).status == 200, body
                assert without_ours(engine.seen[-1].json) == without_ours(body)
                assert (await router.admin(f"/v1/explain?route={route}", body)).json["fallback"] is None, body
        assert (await router.admin("/v1/decisions")).status == 200


@pytest.mark.parametrize("has_tokenizer", [True, False])
async def test_a_chat_that_holds_one_stays_with_its_cache(emulated_tokenizer, has_tokenizer):
    turns = [{"role": "user", "content": "Some words. " * 50 + HALF + " More words." * 50}]
    pool = {"tokenizer": emulated_tokenizer if has_tokenizer else None}
    async with Stub() as engine, running({"url": engine.url, "ranks": 4}, pool=pool) as router:
        first = await router.post({"messages": turns})
        later = await router.post({"messages": [*turns, {"role": "assistant", "content": "Yes"}, *TURNS]})
    assert later.rank == first.rank
    assert later.matched > 0.8 * router.lines[0]["prompt_tokens"]


@pytest.mark.slow
async def test_an_engine_that_tokenizes_is_asked_about_it_through_a_worker(tmp_path):
    asked = []

    async def tokenize(request):
        asked.append(json.loads(request["body"])["prompt"])
        return web.json_response({"tokens": [1, 2, 3]})

    async with Stub(routes={"/tokenize": tokenize}) as engine:
        data = configuration({"url": engine.url, "engine": "sglang"}, pool={"tokenizer": "engine"}, workers=2)
        async with serving(tmp_path, data) as router:
            assert (await router.complete(HALF)).status == 200
    assert asked == [HALF]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
async def test_a_body_in_any_encoding_is_salted_and_asked_for_usage(encoding):
    body = f'{{"prompt": "é{HALF}", "n": NaN, "stream": true}}'.encode(encoding, "surrogatepass")
    for top in ({}, {"tenants": TENANTS}):
        async with Stub() as engine, running(engine.url, pool={"request_usage": True}, **top) as router:
            assert (await router.post(body, headers=KEY)).status == 200
        seen = engine.seen[0].json
        assert (seen["prompt"], seen["stream_options"]) == ("é" + HALF, {"include_usage": True})
        assert ("cache_salt" in seen) == bool(top)


@given(st.lists(st.sampled_from([*'{}[]:, \n"1', '"a"', '"\\ud83d"', '"a":', '"b":NaN', '"\\ud83d":{}']), max_size=6))
def test_members_are_found_as_an_engine_finds_them(pieces):
    body = ('{"a":NaN' + "".join(pieces) + "}").encode()
    try:
        expected = repr(json.loads(body))
    except ValueError:
        expected = None
    members = raw_fields(body)
    assert (members and repr(json.loads(join_members(members)))) == expected
