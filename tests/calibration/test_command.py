"""`calibrate` on real sockets. Nothing here depends on how long anything takes."""

import asyncio
import json
import re
import ssl

import pytest
import trustme
from aiohttp import web
from typer.testing import CliRunner

from adp_router.calibration.connecting import connect
from adp_router.calibration.target import Call
from adp_router.cli.main import app
from adp_router.cli.settings import from_file
from adp_router.engines.client import open_session
from adp_router.fleet.lockstep import Basis
from adp_router.sim.emulator import Emulator
from adp_router.sim.emulator.engine import Engine
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.inputs import load_fleet
from tests.support.mirrors import recorded
from tests.support.stubs import SSE, Stub

USAGE = 'data: {"choices": [], "usage": {"prompt_tokens": 200, "completion_tokens": 1}}\n\n'
TOKEN = 'data: {"choices": [{"text": "a"}]}\n\n'


async def run(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)))


def streaming(text, status=200):
    async def reply(request):
        return web.Response(text=text, status=status, headers=SSE)

    return reply


def configured(folder, *endpoints):
    (path := folder / "router.yaml").write_text(json.dumps({"pools": [{"model": "m", "endpoints": endpoints}]}))
    return path


async def test_it_writes_a_file_that_simulate_reads_within_the_budget_that_it_states(tmp_path, monkeypatch):
    served, running = [], Engine.running
    monkeypatch.setattr(Engine, "running", lambda *given: served.append(given[2]) or running(*given))
    fleet = FleetSpec.model_validate({"ranks": 2, "block_size": 32, "cache_blocks": 1000, "costs": {"step": "5ms"}})
    path = tmp_path / "fleet.yaml"
    async with Emulator(fleet=fleet, speed=2) as engine:
        result = await run("calibrate", path, "--endpoint", engine.url, "--requests", 250)
    assert result.exit_code == 0, result.output
    assert result.stderr.startswith("Sending at most 250 requests to 2 rank(s) of 'emulated' on vllm")
    assert result.stdout == path.read_text()
    assert len(served) <= int(re.search(r"with (\d+) requests", result.stdout)[1]) <= 250
    assert set(served) == {0, 1}
    found = load_fleet(str(path))
    assert (found.ranks, found.block_size, found.cache_blocks) == (2, 32, 1000)
    assert all(" # " in line for line in result.stdout.splitlines() if ": " in line and line[0] != "#")
    assert (await run("simulate", "--fleet", path, "--workload", "chat", "--requests", 10)).exit_code == 0


@pytest.mark.parametrize(("name", "reason"), [("taken.yaml", "exists"), ("no/fleet.yaml", "cannot write")])
async def test_a_file_that_cannot_be_made_is_refused_before_any_request(tmp_path, name, reason):
    (tmp_path / "taken.yaml").write_text("mine")
    async with Stub() as stub:
        result = await run("calibrate", tmp_path / name, "--endpoint", stub.url)
    assert (result.exit_code, reason in result.stderr, stub.seen) == (2, True, [])
    assert (tmp_path / "taken.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("reply", "flags", "advice"),
    [
        (streaming("", 401), [], "api_key"),
        (streaming("", 500), [], "answered 500"),
        (None, [], "must stream"),
        (streaming("data: <html>\n"), [], "no stream of completions"),
        (streaming("data: " + "x" * 2**21), [], "too long an event"),
        (streaming('data: {"error": {"message": "oom"}}\n\n'), [], "oom"),
        (streaming(TOKEN), [], "include_usage"),
        (streaming(TOKEN + USAGE), [], "ignore_eos"),
        (None, ["--requests", 10], "raise --requests"),
        (None, ["--engine", "adp-router"], "is a sidecar"),
    ],
)
async def test_an_engine_that_cannot_be_measured_gets_advice_and_no_file(tmp_path, reply, flags, advice):
    async with Stub(reply) as stub:
        result = await run("calibrate", tmp_path / "fleet.yaml", "--endpoint", stub.url, *flags)
    assert (result.exit_code, result.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert advice in result.stderr.splitlines()[-1]


async def test_a_split_pool_is_refused_before_any_request(tmp_path):
    async with Stub() as stub:
        path = configured(tmp_path, *({"name": role, "url": stub.url, "role": role} for role in ("prefill", "decode")))
        result = await run("calibrate", tmp_path / "fleet.yaml", "-c", path)
    assert (result.exit_code, "--endpoint URL" in result.stderr, stub.seen) == (2, True, [])


async def test_a_server_that_serves_only_one_leg_is_refused_before_any_request(tmp_path):
    async with Stub(routes={"/server_info": {"disaggregation_mode": "decode"}}) as stub:
        result = await run("calibrate", tmp_path / "fleet.yaml", "--endpoint", stub.url, "--engine", "sglang")
    assert (result.exit_code, "only one leg" in result.stderr, stub.seen) == (1, True, [])


async def test_an_engine_that_is_down_or_has_fewer_ranks_gets_advice(tmp_path):
    async with Emulator(ranks=2) as engine:
        fewer = await run("calibrate", tmp_path / "fleet.yaml", "--endpoint", engine.url, "--ranks", 3)
    down = await run("calibrate", tmp_path / "fleet.yaml", "--endpoint", engine.url)
    assert (fewer.exit_code, down.exit_code) == (1, 1)
    assert "has 2 rank(s), not 3" in fewer.stderr
    assert "check the URL" in down.stderr


async def test_the_urls_of_one_replica_are_its_ranks_each_with_its_key_and_authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
    async with Stub() as first, Stub(streaming(TOKEN + USAGE), ssl=context) as second, Stub() as other:
        guarded = {"url": second.url, "replica": "a", "api_key": "hunter2", "tls": {"ca": str(tmp_path / "ca.pem")}}
        _, config = from_file(configured(tmp_path, {"url": first.url, "replica": "a"}, guarded, other.url))
        async with open_session(1) as session:
            title, target = await connect(config, session)
            progress = [one async for one in target.generate(Call(1, " hello"))]
    assert (target.told.ranks, target.told.replicas, "hunter2" in title) == (2, 2, False)
    assert progress == [(1, None, None), (1, 200, None)]
    assert [(seen.headers["authorization"], seen.pin) for seen in second.seen] == [("Bearer hunter2", None)]


async def test_it_believes_what_sglang_tells(tmp_path):
    routes = recorded("sglang-dp-attention-routes.json")
    routes["/server_info"] |= {
        "chunked_prefill_size": 2048,
        "internal_states": [{"effective_max_running_requests_per_dp": 8}],
    }
    async with Stub(routes=routes) as stub, open_session(1) as session:
        _, target = await connect(from_file(configured(tmp_path, {"url": stub.url, "engine": "sglang"}))[1], session)
    told = target.told
    assert (told.ranks, told.step_tokens, told.max_running, told.lockstep) == (2, 2048, 8, (Basis.ENGINE, True))
