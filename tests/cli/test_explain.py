"""`adp-router explain`, against a running router."""

import asyncio
import json
import re

import pytest
from aiohttp import web
from typer.testing import CliRunner

from adp_router.cli.main import app
from tests.support.arrays import b64
from tests.support.routers import ids, running
from tests.support.split_stubs import NOTHING_HANDED, split_pool
from tests.support.stubs import Stub
from tests.support.waiting import until


@pytest.fixture
async def router():
    tokens = {"read": ["reader"], "admin": ["keeper"]}
    async with Stub() as stub, running({"url": stub.url, "ranks": 2}, admin={"tokens": tokens}) as router:
        router.stub = stub
        yield router


async def explain(router, *arguments, token="keeper", stdin=None):
    arguments = ["explain", "--admin", router.admin_url, *map(str, arguments)]
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, stdin, {"ADP_TOKEN": token})


def rows(result):
    return [line.split() for line in result.stdout.splitlines() if line.startswith("a/")]


async def test_a_pair_is_a_table_for_each_leg_with_the_times_between():
    async with split_pool() as (router, prefill, _):
        reply = await router.complete(ids(65), stream=True)
        prefill.reply = NOTHING_HANDED
        whole = await router.complete(ids(65))
        await until(lambda: len(router.lines) == 2)
        paired, unpaired = [(await explain(router, one.headers["x-request-id"])).stdout for one in (reply, whole)]
    facts, first, second = paired.split("\n\n")
    assert re.findall(r"^(\w+) +[\d.]+ m?s from", facts, re.MULTILINE) == ["prefill", "handover", "transfer"]
    assert first.startswith(f"Prefill: {reply.headers['x-adp-prefill-rank']} (no_match")
    assert second.startswith(f"Decode: {reply.rank} (no_match")
    assert ("b/" in first, "a/" in second, "transfer" in second) == (False, False, True)
    assert "Left out for their role: 2" in first
    assert re.search(rf"Chosen: {whole.rank} \(\w+; not paired: no_transfer", unpaired)


async def test_a_past_request_is_a_table_with_the_chosen_rank_first(router):
    await router.complete(ids(65))
    reply = await router.complete(ids(65), headers={"x-request-id": "[red]x\x9b2J"})
    result = await explain(router, reply.headers["x-request-id"], token="reader")
    assert f"Chosen: {reply.rank} (best_match" in result.stdout
    assert [row[1] for row in rows(result)] == ["64", "0"]
    assert rows(result)[0][0] == reply.rank
    assert "Costs are in seconds." in result.stdout
    assert r"[red]x\x9b2J" in result.stdout


async def test_a_short_id_or_the_clients_gives_the_pickers_reason_and_calls_a_drained_rank_that():
    async with Stub() as stub, running({"url": stub.url, "ranks": 3}, pool={"policy": "round-robin"}) as router:
        await router.complete(ids(65))
        await router.admin("/v1/ranks/a/2/drain", {})
        reply = await router.complete(ids(65), {"x-request-id": "job/7"})
        await until(lambda: len(router.lines) == 2)
        short, named = [await explain(router, name) for name in (reply.headers["x-request-id"][:8], "job/7")]
    assert short.stdout == named.stdout
    assert "Chosen: a/1 (rotation)\nThe policy has no costs, and it was next in turn.\n" in short.stdout
    assert rows(short)[2][:6] == ["a/2", "0", "0", "0", "0", "drained"]


async def test_other_reuse_has_its_own_columns_and_is_not_taken_for_pending():
    async with Stub() as stub, running({"url": stub.url, "ranks": 2}, pool={"layers": {"total": 4}}) as router:
        await router.admin("/v1/layers", {"rank": "a/1", "model": "emulated", "layers": 1, "tokens_b64": b64(ids(400))})
        reply = await router.complete(ids(500))
        result = await explain(router, reply.headers["x-request-id"])
    assert "matched pending layer credited requests" in " ".join(result.stdout.split())
    assert rows(result)[0][:5] == ["a/1", "0", "0", "100", "100"]


async def test_a_body_comes_from_a_file_or_stdin_or_a_prompt(router, tmp_path):
    rank = (await router.complete(ids(65))).rank
    (path := tmp_path / "body.json").write_text(json.dumps({"model": "emulated", "prompt": ids(65)}))
    assert rows(await explain(router, "--body", path))[0][:2] == [rank, "64"]
    assert json.loads((await explain(router, "--body", "-", "--json", stdin=path.read_text())).stdout)["chosen"] == rank
    assert "no_match" in (await explain(router, "--prompt", "Hello")).stdout
    assert len(router.stub.seen) == 1


async def test_sglang_tokenizes_a_prompt_that_names_no_model():
    async def tokenize(request):
        is_valid = isinstance(json.loads(request["body"]).get("model", "default"), str)  # as in SGLang 0.5.23
        return web.json_response({"tokens": ids(10)}, status=200 if is_valid else 400)

    async with Stub(routes={"/server_info": {"version": "0.5.23", "dp_size": 2}, "/tokenize": tokenize}) as stub:
        async with running({"url": stub.url, "engine": "sglang"}, pool={"tokenizer": "engine"}) as router:
            decision = json.loads((await explain(router, "--prompt", "Hello", "--json")).stdout)
    assert (decision["fallback"], decision["prompt_tokens"]) == (None, 10)


@pytest.mark.parametrize(
    ("arguments", "token", "code", "advice"),
    [
        ([], "keeper", 2, "Give one of these"),
        (["id", "--prompt", "x"], "keeper", 2, "Give one of these"),
        (["id", "--tenant", "acme"], "keeper", 2, "--tenant with either"),
        (["--body", "missing.json"], "keeper", 2, "cannot be read"),
        (["id", "--admin", "127.0.0.1:8081"], "keeper", 2, "not an HTTP URL"),
        (["id"], "a\nb", 2, "cannot stand in a header"),
        (["id"], "", 1, "Put it in ADP_TOKEN"),
        (["../ranks"], "keeper", 1, "No recent request"),
        (["--prompt", "x"], "reader", 1, "does not open this route"),
        (["--body", "-"], "keeper", 1, "JSON"),
    ],
)
async def test_a_mistake_gets_advice(router, arguments, token, code, advice):
    result = await explain(router, *arguments, token=token)
    assert (result.exit_code, result.stdout) == (code, "")
    assert advice in result.stderr


async def test_another_listener_or_none_is_named_as_such(router):
    for url in (router.url, router.stub.url):
        assert "not a router's admin listener" in (await explain(router, "id", "--admin", url)).stderr
    await router.stub.close()
    assert "cannot be reached" in (await explain(router, "id", "--admin", router.stub.url)).stderr
