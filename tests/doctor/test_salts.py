"""Doctor tries salts on each route, in that route's own shapes, and grades a leak by what tenants would get."""

import json
from itertools import cycle

import pytest
from aiohttp import web

from adp_router.doctor.examination import examine
from adp_router.doctor.findings import Grade
from adp_router.prompts.apis import Api
from tests.support.routers import configuration, load, running, through
from tests.support.stubs import Stub, usage

ROUTES = CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS = [api.value for api in Api]
FIELDS = {
    CHAT: {"messages", "max_tokens"},
    COMPLETIONS: {"prompt", "max_tokens"},
    RESPONSES: {"input", "max_output_tokens", "store"},
    MESSAGES: {"messages", "max_tokens"},
    EMBEDDINGS: {"input"},
}
OLD, NEW = "0.26.0", "0.27.0"


def usage_on(route, cached):
    """Of a prompt of 100 tokens. As in vLLM, Messages counts what it has just cached apart from the input."""
    if route == MESSAGES:
        return {"input_tokens": 4, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 96 - cached}
    if route == RESPONSES:
        return {"input_tokens": 100, "input_tokens_details": {"cached_tokens": cached}}
    return usage(100, cached)


def server(*, leaks=(), strict=(), mute=(), statuses=None, version=NEW, unpinned=None, shape=usage_on):
    """Each option names routes. `unpinned` gives the ranks that a route takes in turn. Cold prompts reuse a bit."""
    held = set()
    turns = {route: cycle(ranks) for route, ranks in (unpinned or {}).items()}

    async def answer(request):
        route, body = request.path, json.loads(request["body"])
        if status := (statuses or {}).get(route, None if route in FIELDS else 404):
            return web.Response(status=status)
        if body.keys() - {"model", "cache_salt"} != FIELDS[route] or (route in strict and "cache_salt" in body):
            return web.Response(status=400)
        rank = next(turns[route]) if route in turns else int(request.headers.get("x-data-parallel-rank", 0))
        salt = body.pop("cache_salt", None)
        key = rank, json.dumps(body), None if route in leaks else salt
        cached = 96 if key in held else 16
        held.add(key)
        return web.json_response({} if route in mute else {"usage": shape(route, cached)})

    return Stub(answer, {route: {"version": version} for route in ("/version", "/server_info") if version})


def tenants(*allowed):
    return {"tenants": {"secret": "s" * 32, "keys": [{"name": "a", "api_key": "k" * 32}], "allow_unsalted": allowed}}


async def salts(endpoint, **top):
    """The one finding that names each route."""
    data = configuration(endpoint, pool={"tokenizer": None}, **top)
    findings = [finding async for _, finding in examine(load(data), 0.05) if finding.check == "salt"]
    pairs = [(route, finding) for route in ROUTES for finding in findings if route in finding.verdict]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def learned(stub, engine="openai", **more):
    return {"url": stub.url, "engine": engine, "cache": {"source": "learned"}, **more}


def grades(findings):
    return {route: finding.grade for route, finding in findings.items()}


def ok_but(route, grade):
    return dict.fromkeys(ROUTES, Grade.OK) | {route: grade}


async def test_a_sound_server_passes_in_one_line_and_stores_no_response():
    async with server() as stub:
        findings = await salts(learned(stub), **tenants())
    assert grades(findings) == dict.fromkeys(ROUTES, Grade.OK)
    assert len(set(findings.values())) == 1
    assert {seen.json["store"] for seen in stub.seen if seen.path == RESPONSES} == {False}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("fault", "words"), [("leaks", "ignores cache_salt"), ("strict", "is refused")])
@pytest.mark.parametrize(("top", "grade"), [({}, Grade.WARNING), (tenants(), Grade.FAILURE)])
async def test_a_fault_on_one_route_is_named_for_that_route(route, fault, words, top, grade):
    async with server(**{fault: [route]}) as stub:
        findings = await salts(learned(stub), **top)
    assert grades(findings) == ok_but(route, grade)
    assert words in findings[route].verdict


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES, EMBEDDINGS])
@pytest.mark.parametrize(
    ("status", "grade", "words"),
    [*((status, Grade.SKIPPED, "not served") for status in (400, 404, 405, 501)), (500, Grade.WARNING, "untested")],
)
async def test_a_route_that_does_not_answer_leaves_the_others_tried(route, status, grade, words):
    async with server(statuses={route: status}) as stub:
        findings = await salts(learned(stub), **tenants())
    assert grades(findings) == ok_but(route, grade)
    assert words in findings[route].verdict


@pytest.mark.parametrize("route", ROUTES)
async def test_a_route_that_shows_no_reuse_is_not_ok(route):
    async with server(leaks=[route], mute=[route]) as stub:
        findings = await salts(learned(stub), **tenants())
    assert grades(findings) == ok_but(route, Grade.SKIPPED)
    assert "untested" in findings[route].verdict


async def test_a_response_with_the_usage_of_a_chat_is_read():
    async with server(leaks=[RESPONSES], shape=lambda _, cached: usage(100, cached)) as stub:
        assert grades(await salts(learned(stub), **tenants())) == ok_but(RESPONSES, Grade.FAILURE)


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 0, 1, 2, 1]])
@pytest.mark.parametrize(("leaks", "grade"), [([], Grade.OK), ([RESPONSES], Grade.FAILURE)])
async def test_a_route_that_ignores_the_pin_hides_no_leak(order, leaks, grade):
    async with server(leaks=leaks, unpinned={RESPONSES: order}) as stub:
        assert grades(await salts(learned(stub, ranks=3), **tenants())) == ok_but(RESPONSES, grade)


@pytest.mark.parametrize("through_sidecar", [False, True])
@pytest.mark.parametrize(
    ("engine", "version", "route", "allowed", "grade", "words"),
    [
        ("vllm", OLD, MESSAGES, [], Grade.WARNING, "get 403"),
        ("vllm", None, MESSAGES, [], Grade.WARNING, "get 403"),
        ("vllm", OLD, MESSAGES, ["sglang"], Grade.WARNING, "get 403"),
        ("vllm", OLD, MESSAGES, ["vllm"], Grade.WARNING, "tenants share one cache"),
        ("vllm", NEW, MESSAGES, [], Grade.FAILURE, "would send tenants"),
        ("vllm", OLD, RESPONSES, [], Grade.FAILURE, "would send tenants"),
        ("vllm", NEW, RESPONSES, ["vllm"], Grade.WARNING, "tenants share one cache"),
        ("sglang", "0.5.23", MESSAGES, [], Grade.WARNING, "get 403"),
        ("llamacpp", None, CHAT, [], Grade.WARNING, "get 403"),
        ("llamacpp", None, CHAT, ["llamacpp"], Grade.WARNING, "tenants share one cache"),
    ],
)
async def test_a_leak_is_graded_by_what_tenants_get(engine, version, route, allowed, grade, words, through_sidecar):
    async with server(leaks=[route], version=version) as stub, running(learned(stub, engine)) as sidecar:
        endpoint = through(sidecar) if through_sidecar else learned(stub, engine)
        findings = await salts(endpoint, **tenants(*allowed))
    assert grades(findings) == ok_but(route, grade)
    assert words in findings[route].verdict


@pytest.mark.parametrize(
    ("engine", "allowed", "grade", "words"),
    [
        ("trtllm", [], Grade.WARNING, "get 403"),
        ("trtllm", ["trtllm"], Grade.WARNING, "tenants share one cache"),
        ("llamacpp", ["llamacpp"], Grade.FAILURE, "would send tenants"),
    ],
)
async def test_a_refused_salt_fails_only_where_the_router_would_send_one(engine, allowed, grade, words):
    async with server(strict=[COMPLETIONS]) as stub:
        findings = await salts(learned(stub, engine), **tenants(*allowed))
    assert grades(findings) == ok_but(COMPLETIONS, grade)
    assert words in findings[COMPLETIONS].verdict


async def test_a_model_that_only_embeds_has_its_salts_tried():
    async with server(leaks=[EMBEDDINGS], statuses=dict.fromkeys(ROUTES[:-1], 404)) as stub:
        assert grades(await salts(learned(stub), **tenants())) == {EMBEDDINGS: Grade.FAILURE}
