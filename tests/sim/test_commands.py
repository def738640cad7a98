import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from itertools import takewhile
from urllib.request import urlopen

import aiohttp
import psutil
import pytest
import typer
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from adp_router.cli.commands.demo import demo
from adp_router.cli.commands.emulate import emulate
from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.sim.demo.compare import busy_warning
from adp_router.sim.demo.deployment import deployment, late_probes
from adp_router.sim.demo.traffic import DemoError, make_chats, send_chats
from tests.sim.calls import cached_tokens
from tests.support.routers import ids, running
from tests.support.stubs import Stub, never
from tests.support.waiting import until


@contextmanager
def command(*arguments, folder):
    environment = {**os.environ, "TMPDIR": str(folder), "COLUMNS": "120"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", "adp_router", *arguments], cwd=folder, env=environment, **pipes
    ) as run:
        try:
            yield run
        finally:
            run.terminate()


def invoke(function, *arguments):
    app = typer.Typer()
    app.command()(function)
    return CliRunner().invoke(app, arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "source"), [(signal.SIGTERM, "probe"), (signal.SIGINT, "events")])
async def test_emulate_prints_a_configuration_for_itself_and_stops_cleanly(tmp_path, stop, source):
    options = ["--listen=127.0.0.1:0", "--ranks=2", "--adapter=a", "--tokenizer-dir=words", "--speed=inf"]
    with command("emulate", *options, *["--events-port=0"] * (source == "events"), folder=tmp_path) as run:
        url = run.stderr.readline().split()[-1]
        async with aiohttp.ClientSession(url) as client:
            assert [await cached_tokens(client, range(20), model="a") for _ in range(2)] == [0, 16]
        run.send_signal(stop)
        printed, complaints = run.communicate(timeout=60)
    assert (run.returncode, complaints) == (0, "")
    (tmp_path / "router.yaml").write_text(printed)
    (pool,) = load_config(Document.read(tmp_path / "router.yaml")).pools
    assert (pool.model, pool.adapters, pool.tokenizer) == ("emulated", ("a",), str(tmp_path / "words"))
    assert [(endpoint.url, endpoint.ranks, endpoint.source) for endpoint in pool.endpoints] == [(url, 2, source)]


@pytest.mark.slow
async def test_emulate_starts_both_sides_of_a_split_fleet(tmp_path):
    (tmp_path / "fleet.yaml").write_text("{ranks: 3, prefill: {ranks: 2}, transfer: {conditional: false}}")
    options = ["--listen=127.0.0.1:0", "--fleet=fleet.yaml", "--speed=inf", "--events-port=0"]
    with command("emulate", *options, folder=tmp_path) as run:
        assert "3 emulated decode ranks" in run.stderr.readline()
        assert "2 emulated prefill ranks" in run.stderr.readline()
        printed = yaml.safe_load(os.read(run.stdout.fileno(), 2**16))
        async with running(**printed) as router:
            reply = await router.complete(ids(600))
            assert (reply.headers["x-adp-prefill-rank"][:-1], reply.rank[:-1]) == ("prefill/", "decode/")


async def test_emulate_serves_a_fleet_file_and_flags_replace_its_keys(tmp_path):
    (tmp_path / "fleet.yaml").write_text("{replicas: 2, ranks: 8, block_size: 4, lockstep: true}")
    options = ["--listen=127.0.0.1:0", "--fleet=fleet.yaml", "--ranks=3", "--speed=inf"]
    with command("emulate", *options, folder=tmp_path) as run:
        async with aiohttp.ClientSession(run.stderr.readline().split()[-1]) as client:
            assert [await cached_tokens(client, range(14)) for _ in range(2)] == [0, 12]
        run.terminate()
        printed, _ = run.communicate(timeout=60)
    assert "ranks: 3\n        lockstep: true" in printed


@pytest.mark.parametrize(
    ("function", "option"),
    [
        (emulate, "--listen=8000"),
        (emulate, "--ranks=0"),
        (emulate, "--reuse=all"),
        (emulate, "--role=encode"),
        (emulate, "--protocol=mooncake"),
        (emulate, "--speed=nan"),
        (emulate, "--cache-blocks=0"),
        (emulate, "--events-port=65535"),
        (emulate, "--adapter=emulated"),
        (emulate, f"--tokenizer-dir={__file__}"),
        (demo, "--chats=0"),
    ],
    ids=lambda value: value.partition("=")[0] if isinstance(value, str) else None,
)
def test_bad_input_gets_one_line(function, option):
    result = invoke(function, option)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert option.partition("=")[0] in result.stderr


def test_an_unknown_fleet_is_refused():
    result = invoke(emulate, "--fleet=unheard-of")
    assert (result.exit_code, "--fleet" in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_taken_port_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with command("emulate", f"--listen={address}", folder=tmp_path) as run:
            _, complaints = run.communicate(timeout=60)
    assert (run.returncode, complaints.count("\n")) == (1, 1)
    assert complaints.startswith(f"cannot listen on {address}")


@pytest.mark.slow
def test_a_small_demo_hits_more_than_round_robin_and_predicts_its_hits(tmp_path):
    with command("demo", "--chats=4", "--keep", folder=tmp_path) as run:
        printed = "".join(takewhile(lambda line: "Configuration:" not in line, run.stdout))
        with urlopen(re.search(r"Status page: +(\S+)", printed)[1]) as page:
            assert b"adp-router" in page.read()
        run.send_signal(signal.SIGINT)
        _, complaints = run.communicate(timeout=200)
    assert (run.returncode, complaints) == (130, "")
    rows = re.findall(r"(default|round-robin) +\S +([\d.]+)%.* (\d+) of 20", printed)
    (_, default_hits, exact), (_, round_robin_hits, _) = rows
    assert float(default_hits) > float(round_robin_hits)
    assert int(exact) >= 16  # a chat's first turn may race another for the tenant's system prompt
    assert "ranks are emulated" in printed
    assert list(tmp_path.iterdir()) == []


async def test_the_demo_warns_of_a_busy_machine_when_probes_were_late():
    async with Stub(routes={"/v1/probe": never}) as stub:
        async with running(
            {"url": stub.url, "ranks": 2, "cache": {"source": "probe"}}, pool={"probe_timeout": "10ms"}
        ) as router:
            assert busy_warning({"default": await late_probes(router.admin_url)}) is None
            await router.complete(ids(65))
            late = await late_probes(router.admin_url)
    warning = busy_warning({"round-robin": 0, "default": late})
    assert ("too busy" in warning, "1 time(s) under default" in warning, "round-robin" in warning) == (
        True,
        True,
        False,
    )


@pytest.mark.slow
async def test_an_interrupted_demo_leaves_nothing_behind(tmp_path):
    with command("demo", folder=tmp_path) as run:
        parent = psutil.Process(run.pid)
        await until(lambda: len(parent.children()) == 2)
        children = parent.children()
        run.send_signal(signal.SIGINT)
        _, complaints = run.communicate(timeout=60)
    assert (run.returncode, complaints) == (130, "")
    assert [child for child in children if child.is_running()] == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
async def test_a_router_that_does_not_start_is_quoted(tmp_path):
    with pytest.raises(DemoError, match=r"(?s)did not start.*adp-router serve said:.*policy"):
        async with deployment("no-such-policy", tmp_path):
            pass


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [(503, "no rank", "status 503, no rank"), (200, 'data: {"error": "oom"}\n\n', "oom"), (200, "", "ended early")],
)
async def test_a_failed_request_ends_the_demo(status, body, reason):
    async def answer(request):
        return web.Response(status=status, text=body)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app) as server:
        with pytest.raises(DemoError, match=f"a request failed: .*{reason}"):
            await send_chats(str(server.make_url("")), "emulated", make_chats(2), lambda: None)
