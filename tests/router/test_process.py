"""The real command: flags, signals, exit codes and what it prints."""

import asyncio
import json
import signal
import socket
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web
from typer.testing import CliRunner

from adp_router.cli.main import app
from tests.support.processes import serving
from tests.support.routers import COMPLETIONS, configuration, running
from tests.support.stubs import SSE, Stub
from tests.support.waiting import until


def two_events(second):
    async def reply(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await second.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    return reply


async def test_sighup_reloads_and_sigterm_drains_without_losing_a_stream(tmp_path):
    second = asyncio.Event()
    async with Stub(two_events(second)) as engine, serving(tmp_path, configuration(engine.url)) as router:
        async with router.session.post(router.url + COMPLETIONS, json={"prompt": "x"}) as stream:
            await stream.content.readuntil(b"\n\n")
            router.process.send_signal(signal.SIGHUP)
            await until(lambda: router.metric("adp_reloads_total", outcome="applied"))
            router.process.terminate()

            async def is_draining():
                return (await router.admin("/readyz")).status == 503

            await until(is_draining)
            assert (await router.admin("/healthz")).status == 200
            second.set()
            assert await stream.read() == b"data: [DONE]\n\n"
        assert await router.process.wait() == 0
    assert [(line["status"], line["ended_by"]) for line in router.lines] == [(200, "complete")]
    assert all(json.loads(message)["level"] != "error" for message in router.messages)


async def test_the_drains_deadline_ends_a_stream_visibly():
    async with Stub(two_events(asyncio.Event())) as engine, aiohttp.ClientSession() as session:
        async with running(engine.url, timeouts={"drain": "10ms"}) as router:
            stream = await session.post(router.url + COMPLETIONS, json={"prompt": "x"})
            await stream.content.readuntil(b"\n\n")
            event = asyncio.create_task(stream.content.readuntil(b"\n\n"))
            await router.router.drain()
        assert b"stream_cut" in await event
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()


async def test_the_drains_deadline_answers_a_request_whose_reply_has_not_begun():
    async with Stub() as engine, aiohttp.ClientSession() as session:
        engine.gate.clear()
        async with running(engine.url, timeouts={"drain": "10ms"}) as router:
            asking = asyncio.create_task(session.post(router.url + COMPLETIONS, json={"prompt": "x"}))
            await until(lambda: engine.active)
            await router.router.drain()
        async with await asking as reply:
            assert (reply.status, (await reply.json())["error"]["code"]) == (503, "shutting_down")
    assert router.lines[0]["ended_by"] == "router"


@pytest.mark.slow
async def test_flags_stand_in_for_a_file(tmp_path):
    flags = ["--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--ranks=2", "--policy=round-robin"]
    async with Stub() as engine, serving(tmp_path, None, "--endpoint", engine.url + "/v1/", *flags) as router:
        assert len({(await router.complete("x")).rank for _ in range(2)}) == 2
    assert any("has no tokenizer" in message for message in router.messages)


@pytest.mark.slow
def test_a_port_in_use_is_said_plainly():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        flags = [f"--endpoint=http://{address}", f"--listen={address}", "--admin-listen=127.0.0.1:0"]
        done = subprocess.run([sys.executable, "-m", "adp_router", "serve", *flags], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"Cannot listen on {address}: Address already in use." in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", [["check"], ["serve", "-c"]])
def test_a_wrong_file_gets_file_line_key_and_fix(command, tmp_path):
    path = tmp_path / "router.yaml"
    path.write_text("pools:\n  - endpoints:\n      - url: http://127.0.0.1:1\n        rank: 4\n")
    result = CliRunner().invoke(app, [*command, str(path)])
    assert result.exit_code == 2
    assert result.stderr == f"{path}:4: pools[0].endpoints[0].rank: unknown key\n  fix: did you mean ranks?\n"
