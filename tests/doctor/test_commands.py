"""`init` and `doctor` as commands."""

import asyncio

import pytest
from aiohttp import web
from typer.testing import CliRunner

from adp_router.cli.main import app
from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.config.tls import ListenerTls
from adp_router.config.values import parse_host_port
from tests.support.mirrors import recorded
from tests.support.routers import running
from tests.support.stubs import Stub


async def run(*arguments, env=None):
    return await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)), env=env)


async def init(folder, *arguments, env=None):
    result = await run("init", *arguments, env=env)
    assert result.exit_code == 0, result.output
    (path := folder / "router.yaml").write_text(result.stdout)
    return path


@pytest.mark.parametrize("has_tokenizer", [False, True])
async def test_what_init_writes_passes_doctor(engine, tmp_path, emulated_tokenizer, has_tokenizer):
    path = await init(tmp_path, engine.url, *["--tokenizer", emulated_tokenizer] * has_tokenizer)
    result = await run("doctor", "-c", path)
    (pool,) = load_config(Document.read(path)).pools
    assert (pool.model, pool.tokenizer) == ("emulated", emulated_tokenizer if has_tokenizer else "engine")
    assert [(endpoint.engine, endpoint.source) for endpoint in pool.endpoints] == [("vllm", "events")]
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "0 failure(s), 0 warning(s).")


async def test_init_makes_a_pool_of_each_model_and_keeps_names_as_text(tmp_path):
    odd = "${HOME}\nlisten: 0.0.0.0:80 # 🙂"
    async with (
        Stub(routes=recorded("vllm-0.32.0-routes.json")) as vllm,
        Stub(routes=recorded("llama.cpp-b9222-routes.json")) as llamacpp,
        Stub(routes={"/v1/models": {"data": [{"id": odd, "root": odd}]}}) as other,
        Stub() as mute,
    ):
        config = load_config(Document.read(await init(tmp_path, vllm.url, other.url, llamacpp.url, mute.url)))
    pools = {pool.model: [endpoint.engine for endpoint in pool.endpoints] for pool in config.pools}
    assert pools == {"smol": ["vllm", "llamacpp"], odd: ["openai"], None: ["openai"]}


async def test_init_names_the_keys_variable_and_never_the_key(tmp_path):
    async def models(request):
        is_known = request.headers.get("authorization") == "Bearer hunter2"
        return web.json_response({"data": [{"id": "m"}]}, status=200 if is_known else 401)

    async with Stub(routes={"/v1/models": models}) as stub:
        refused, unset = await run("init", stub.url), await run("init", stub.url, "--api-key-env", "NO_SUCH_KEY")
        text = (await init(tmp_path, stub.url, "--api-key-env", "KEY", env={"KEY": "hunter2"})).read_text()
    assert [(result.exit_code, result.stdout) for result in (refused, unset)] == [(1, ""), (2, "")]
    assert "--api-key-env" in refused.stderr
    assert 'api_key: "${KEY}"' in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("listen", "admin_listen", "tokens"),
    [("0.0.0.0:9000", "localhost:9001", ()), ("[::]:9000", ":9001", ("hunter2",)), ("[::1]:80", "[::1]:81", ())],
)
async def test_init_writes_the_listeners_and_a_token_where_one_is_needed(
    tmp_path, listen, admin_listen, tokens, monkeypatch
):
    monkeypatch.setenv("ADP_TOKEN", "hunter2")
    async with Stub() as stub:
        path = await init(tmp_path, stub.url, "--listen", listen, "--admin-listen", admin_listen)
    config = load_config(Document.read(path))
    assert (config.listen, config.admin.listen) == (parse_host_port(listen), parse_host_port(admin_listen))
    assert config.admin.tokens.admin == tokens
    assert "hunter2" not in path.read_text()
    assert (await run("check", path)).exit_code == 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--listen", "8080"], "a host and a port"),
        (["--admin-listen", "0.0.0.0:8081"], "export ADP_TOKEN="),
        (["--listen", "127.0.0.1:8081"], "listen"),
    ],
)
async def test_init_writes_no_listeners_that_would_fail_check(flags, said):
    async with Stub() as stub:
        result = await run("init", stub.url, *flags, env={"ADP_TOKEN": None})
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


async def test_init_trusts_the_authority_that_it_is_given_and_writes_it_down(tmp_path, certificates):
    async with Stub(ssl=ListenerTls(cert=certificates["cert"], key=certificates["key"]).context()) as stub:
        untrusted = await run("init", stub.url)
        config = load_config(Document.read(await init(tmp_path, stub.url, "--ca", certificates["ca"])))
    assert (untrusted.exit_code, "--ca" in untrusted.stderr) == (1, True)
    assert config.pools[0].endpoints[0].tls.ca == certificates["ca"]


async def test_init_passes_over_a_nameless_model_and_points_out_further_ones(tmp_path):
    async with Stub(routes={"/v1/models": {"data": [{"id": name} for name in ("", "first", "other\nline")]}}) as stub:
        path = await init(tmp_path, stub.url)
    assert [pool.model for pool in load_config(Document.read(path)).pools] == ["first"]
    assert r'It also lists "other\nline"' in path.read_text()


async def test_doctor_takes_flags_and_exits_with_1_and_a_fix(engine):
    result = await run("doctor", "--endpoint", engine.url, "--ranks", 3)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert lines[2:4] == [
        "FAIL ranks the engine reports 2, but 3 are configured",
        "fix: set ranks: 2, or remove that key",
    ]


@pytest.mark.parametrize("arguments", [["doctor"], ["doctor", "--endpoint", "nowhere"], ["init", "ftp://x"]])
async def test_wrong_arguments_exit_with_2(arguments):
    result = await run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr


async def test_init_writes_lockstep_only_where_the_router_might_not_find_it(tmp_path):
    (tmp_path / "config.json").write_text('{"num_experts": 4}')
    listing = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm", "root": str(tmp_path)}]}}
    async with (
        Stub(routes=recorded("vllm-experts-routes.json") | listing) as vllm,
        Stub(routes=recorded("sglang-dp-attention-routes.json")) as sglang,
    ):
        by_model = (await run("init", vllm.url)).stdout
        by_engine = (await run("init", sglang.url, "--engine", "sglang")).stdout
    assert "  lockstep: true  # the model's config.json has experts" in by_model
    assert "# lockstep: true  # as it reports" in by_engine


async def test_a_name_that_no_engine_serves_and_an_administering_route_get_advice(engine, tmp_path):
    pool = f"{{model: prod, endpoints: ['{engine.url}']}}"
    (path := tmp_path / "router.yaml").write_text(f"forward_routes: [/flush_cache, /tokenize]\npools: [{pool}]")
    doctor, check = await run("doctor", "-c", path), await run("check", path)
    assert "model to 'emulated', and keep the clients' name by aliases: [prod]" in doctor.stdout
    assert (doctor.stdout.splitlines()[-1], check.exit_code) == ("1 failure(s), 1 warning(s).", 0)
    for text in (doctor.stdout, check.stdout):
        assert ("opens /flush_cache" in text, text.count("POST /v1/broadcast")) == (True, 1)


async def test_a_sidecar_is_suspected_though_it_tells_its_engines_release():
    async with Stub(routes=recorded("vllm-0.32.0-routes.json") | {"/version": {"version": "0.32.0"}}) as vllm:
        async with running(vllm.url) as sidecar:
            result = await run("doctor", "--endpoint", sidecar.url)
    assert "if it is a sidecar" in result.stdout
