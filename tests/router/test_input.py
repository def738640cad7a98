"""What the public listener refuses, and what it forwards without understanding it."""

import asyncio
import gzip
import json

import pytest

from adp_policies.costs import ActiveRequests
from adp_router.request.bodies import MAX_VALUES
from tests.support.routers import CHAT, COMPLETIONS, running
from tests.support.stubs import Stub
from tests.support.waiting import until
from tests.support.wire import chunk, connect, exchange, post_head


@pytest.fixture
async def engine():
    async with Stub() as engine:
        yield engine


@pytest.mark.parametrize("body", [b"", b"{", b"hello", b'{"a": 1} x', b"\xff\xfe\xfd", b"[" * 2000 + b"]" * 2000])
async def test_a_body_that_is_not_json_gets_a_400_in_the_apis_shape(engine, body):
    async with running(engine.url) as router:
        openai, anthropic = await router.post(body, CHAT), await router.post(body, "/v1/messages")
    assert (openai.status, openai.error_code) == (400, "invalid_json")
    assert (anthropic.status, anthropic.json["type"]) == (400, "error")
    assert anthropic.json["error"]["type"] == "invalid_request_error"
    assert not engine.seen


async def test_odd_but_valid_bodies_are_forwarded(engine, emulated_tokenizer):
    readable = [{"messages": [{"role": "user", "content": None}]}, {"prompt": ["a", "b"]}]
    unreadable = [
        {"prompt": ""},
        {"messages": 5},
        {"prompt": [1, "a"]},
        {"prompt": "a", "cache_salt": 7},
        [1],
        {"prompt": [-1]},
    ]
    lenient = [b'\xef\xbb\xbf{"prompt": "a"}', b'{"prompt": "\\ud83d", "model": "\\ud83d", "n": NaN}']
    async with running(engine.url, pool={"tokenizer": emulated_tokenizer}) as router:
        for body in readable + unreadable:
            assert (await router.post(body)).status == 200
        assert await router.metric("adp_fallbacks_total", reason="unreadable") == len(unreadable)
        for body in lenient:
            assert (await router.post(body)).status == 200
    assert [seen.json for seen in engine.seen[:-2]] == readable + unreadable
    assert [seen.body for seen in engine.seen[-2:]] == lenient


async def test_a_cost_that_raises_fails_no_request(engine, monkeypatch):
    policy = {"costs": {"active_requests": {}}, "filters": {}}
    real, calls = ActiveRequests.cost, []

    def fail_every_other(self, choice):  # the fallback uses this term too
        calls.append(None)
        return real(self, choice) if len(calls) % 2 == 0 else 1 / 0

    async with running({"url": engine.url, "ranks": 2}, pool={"policy": policy}) as router:
        monkeypatch.setattr(ActiveRequests, "cost", fail_every_other)
        assert [(await router.complete("a")).status for _ in range(3)] == [200] * 3
        assert await router.metric("adp_fallbacks_total", reason="policy_error") == 3


@pytest.mark.parametrize(
    "path",
    [
        "/reset_prefix_cache",
        "/v1/probe",
        "/metrics",
        "/v1/completions/../../reset_prefix_cache",
        "/v1/completions/%2e%2e/load_lora_adapter",
        "/v1/completions%2f..%2fx",
        "/v1/%63ompletions",
        "//v1/completions",
        "/v1/completions/",
        "/v1/completions;x",
        "/V1/completions",
        "/tokenize/../sleep",
        "http://127.0.0.1/sleep",
    ],
)
async def test_no_path_passes_the_list_of_routes(engine, path):
    async with running(engine.url, forward_routes=["/tokenize"]) as router:
        assert (await exchange(router.url, post_head(2, path=path) + b"{}")).startswith(b"HTTP/1.1 404")
        assert not engine.seen
        assert [line["status"] for line in router.lines] == [404]
        assert (await router.post({"prompt": "a"}, "/tokenize")).status == 200
        assert (await router.call("GET", router.url + CHAT)).status == 405


async def test_a_body_over_the_limit_is_refused_however_it_comes(engine):
    large = b'{"prompt": "' + b"a" * 2**20 + b'"}'
    packed = gzip.compress(large)
    async with running(engine.url, limits={"body": "64KiB"}) as router:
        for request in (
            post_head(len(large)),
            post_head(len(large), "expect: 100-continue"),
            post_head(None, "transfer-encoding: chunked") + chunk(large),
            post_head(len(packed), "content-encoding: gzip") + packed,
        ):
            async with connect(router.url) as (reader, writer):
                writer.write(request)
                assert (await reader.readline()).startswith(b"HTTP/1.1 413")
        assert router.router.http_worker.reception.buffers.used_bytes == 0
    assert not engine.seen


async def test_a_body_with_too_many_values_is_not_parsed(engine):
    async with running(engine.url) as router:
        answer = await exchange(router.url, post_head(3 * MAX_VALUES + 3) + b"[" + b"[]," * MAX_VALUES + b"1]")
    assert answer.startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    "request_bytes",
    [
        post_head(2, "x-long: " + "a" * 40_000) + b"{}",
        post_head(2, *(f"x-{number}: 1" for number in range(200))) + b"{}",
        post_head(2, "transfer-encoding: chunked") + b"{}",
        post_head(2, "content-length: 3") + b"{}",
        post_head(2, "x-a: 1\nx-data-parallel-rank: 1") + b"{}",
        post_head(7, "content-encoding: gzip") + b"no gzip",
    ],
    ids=["long", "many", "two framings", "two lengths", "bare newline", "false encoding"],
)
async def test_a_malformed_request_gets_a_400(engine, request_bytes):
    async with running(engine.url) as router:
        answer = await exchange(router.url, request_bytes)
    assert answer[9:12] == b"400"
    assert b'{"error":{"message":' in answer
    assert not engine.seen


async def test_held_bodies_have_one_budget(engine):
    body = {"prompt": "a" * 40_000}
    engine.gate.clear()
    async with running(engine.url, limits={"body": "50kB", "buffered_bodies": "100kB"}) as router:
        held = [asyncio.create_task(router.post(body)) for _ in range(2)]
        await until(lambda: engine.active == 2)
        refused = await router.post(body)
        assert (refused.status, refused.error_code, refused.headers["retry-after"]) == (503, "buffers_full", "1")
        engine.gate.set()
        assert [reply.status for reply in await asyncio.gather(*held)] == [200, 200]
        assert (await router.post(body)).status == 200


async def test_a_client_that_stops_sending_is_let_go(engine):
    async with running(engine.url, timeouts={"client": "200ms"}) as router:
        assert await exchange(router.url, b"POST /v1/comple") == b""
        async with connect(router.url) as (reader, writer):
            writer.write(post_head(100) + b"{")
            assert (await reader.readline()).startswith(b"HTTP/1.1 408")


async def test_pools_are_chosen_by_model(engine):
    async with Stub() as other:
        pools = [
            {"model": "one", "adapters": ["tuned"], "endpoints": [{"name": "a", "url": engine.url}]},
            {"model": "two", "endpoints": [{"name": "b", "url": other.url}]},
        ]
        async with running(pools=pools) as router:
            assert [(await router.complete("x", model=name)).rank for name in ("one", "two", "tuned")] == [
                "a/0",
                "b/0",
                "a/0",
            ]
            assert (await router.complete("x", model="three")).error_code == "model_not_found"
            assert (await router.post({"prompt": "x"}, COMPLETIONS)).error_code == "model_required"


@pytest.mark.parametrize("header", ["content-encoding: br", "x-long: " + "a" * 40_000], ids=len)
async def test_a_head_that_cannot_be_parsed_gets_an_error_that_fits_both_apis(engine, header):
    async with running(engine.url) as router:
        answer = await exchange(router.url, post_head(2, header, path="/v1/messages") + b"{}")
    body = json.loads(answer.partition(b"\r\n\r\n")[2])
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["code"] == "invalid_request"
