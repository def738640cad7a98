"""`serve --empty`, `endpoint` and `broadcast`, against a router."""

import asyncio
import json
import math

import pytest
from typer.testing import CliRunner

from adp_router.cli.main import app
from adp_router.sim.emulator import Emulator
from tests.support.processes import serving
from tests.support.routers import running
from tests.support.stubs import Stub
from tests.support.waiting import until


async def command(router, *arguments, **environment):
    return await asyncio.to_thread(CliRunner().invoke, app, [*arguments, "--admin", router.admin_url], env=environment)


@pytest.mark.slow
async def test_a_router_with_no_file_is_filled_and_keeps_its_endpoints(tmp_path):
    flags = "--empty", "--state", str(tmp_path / "state"), "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"
    async with Emulator(ranks=2, speed=math.inf) as emulator:
        async with serving(tmp_path, None, *flags, wait=False) as router:
            added = await command(router, "endpoint", "add", "a", emulator.url, "--wait", "30s")
            assert added.stdout == "Endpoint a of pool * is up, with 2 rank(s) and 0 request(s).\n"
        async with serving(tmp_path, None, *flags) as router:
            listed = await command(router, "endpoint", "list")
            assert listed.stdout.splitlines()[1].split() == ["a", "*", "up", "2", "0", "-", "-", "api", emulator.url]
            flushed = await command(router, "broadcast", "flush")
            assert (flushed.exit_code, flushed.stdout.splitlines()[-1]) == (0, "1 of 1 engine(s) of pool * succeeded.")
            assert "removed" in (await command(router, "endpoint", "remove", "a")).stdout


async def test_a_drain_waits_for_the_requests_and_says_when_they_have_not_ended():
    async with Stub() as one, running(one.url) as router:
        one.gate.clear()
        request = asyncio.create_task(router.complete("x"))
        await until(lambda: one.active)
        late = await command(router, "endpoint", "drain", "a", "--wait", "10ms")
        assert (late.exit_code, "1 request(s)" in late.stderr) == (1, True)
        drain = asyncio.create_task(command(router, "endpoint", "drain", "a", "--wait", "30s"))
        one.gate.set()
        assert ((await drain).exit_code, (await request).status) == (0, 200)
        assert "is up" in (await command(router, "endpoint", "resume", "a")).stdout


async def test_the_key_and_other_keys_reach_the_endpoint():
    async with Stub() as one, running(wait=False) as router:
        flags = "--api-key-env", "ENGINE_KEY", "--keys", '{"ranks": 3}', "--wait", "30s"
        assert "3 rank(s)" in (await command(router, "endpoint", "add", "a", one.url, *flags, ENGINE_KEY="k")).stdout
        await router.complete("x")
        assert one.seen[0].headers["authorization"] == "Bearer k"


async def test_a_failed_broadcast_names_the_engine_and_its_words_do_not_steer_the_terminal():
    async with Stub() as good, Stub({"success": False, "why": "\x1b[2J"}) as bad, running(good.url, bad.url) as router:
        result = await command(router, "broadcast", "/update", "--body", '{"step": 1}')
        as_json = await command(router, "broadcast", "/update", "--json")
    assert (result.exit_code, as_json.exit_code, json.loads(as_json.stdout)["ok"]) == (1, 1, False)
    assert result.stdout.splitlines()[1].startswith("b: FAILED")
    assert "\x1b" not in result.stdout
    assert good.seen[0].json == {"step": 1}


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("broadcast flsh", 2, "did you mean flush?"),
        ("broadcast /x --body [1]", 2, "--body"),
        ("broadcast /x --timeout 5", 2, "--timeout"),
        ("endpoint add a nowhere", 1, "expected an HTTP URL"),
        ("endpoint add a http://127.0.0.1:1 --api-key-env NOT_SET", 2, "NOT_SET"),
        ("endpoint add a http://127.0.0.1:1 --wait 10ms", 1, "down (unreachable)"),
        ("endpoint remove z", 1, "no such endpoint"),
    ],
)
async def test_a_mistake_is_named(arguments, code, words):
    async with running(wait=False) as router:
        result = await command(router, *arguments.split())
    assert (result.exit_code, words in result.stderr) == (code, True), result.stderr


async def test_a_drain_does_not_hide_that_the_engine_is_dead():
    async with running("http://127.0.0.1:1", wait=False) as router:
        await command(router, "endpoint", "drain", "a")
        assert (await command(router, "endpoint", "add", "a", "http://127.0.0.1:1", "--wait", "10ms")).exit_code == 1
