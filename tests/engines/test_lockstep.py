"""Lockstep is read from the engine or its model, and `/v1/ranks` says from which."""

import json
from contextlib import asynccontextmanager

import pytest

from adp_router.health.lockstep import has_experts
from adp_router.sim.tokenizer import write_tokenizer
from tests.support.mirrors import recorded, until_ranks
from tests.support.routers import running, through
from tests.support.stubs import Stub

EXPERTS, DENSE = {"model_type": "qwen3_moe", "num_experts": 4}, {"model_type": "qwen3"}


def routes_of(setup):
    return recorded(f"{setup}-routes.json")


def model_in(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return {"/v1/models": {"data": [{"id": "m", "root": str(folder)}]}}


@asynccontextmanager
async def concluding(holds, source, routes, pool=None, **keys):
    endpoint = {"ranks": 2, "cache": {"source": "learned"}, **keys}
    async with Stub(routes=routes) as engine, running({"url": engine.url, **endpoint}, pool=pool) as router:
        await until_ranks(router, "lockstep_source", [source] * endpoint["ranks"])
        assert {rank["lockstep"] for rank in (await router.ranks()).values()} == {holds}
        yield router, engine


@pytest.mark.parametrize(
    ("engine", "setup", "holds"),
    [
        ("sglang", "sglang-dp-attention", True),
        ("sglang", "sglang", False),
        ("vllm", "vllm-linear", True),
        ("vllm", "vllm-window", False),
    ],
)
async def test_recorded_engines_tell_it_and_waves_follow(engine, setup, holds):
    async with concluding(holds, "engine", routes_of(setup), engine=engine) as (router, _):
        assert bool(router.router.scheduler.pools[0].dispatcher.latency.timed_groups) == holds


@pytest.mark.parametrize(("info", "holds"), [({"attn_dp_size": 2}, True), ({"dp_size": 2, "attn_dp_size": 1}, False)])
async def test_sglang_with_no_flag_for_dp_attention_tells_by_its_size_whatever_the_model(tmp_path, info, holds):
    async with concluding(holds, "engine", {"/server_info": info} | model_in(tmp_path, EXPERTS), engine="sglang"):
        pass


@pytest.mark.parametrize(("config", "holds"), [(EXPERTS, True), (DENSE, False)])
async def test_with_no_development_route_the_model_tells(tmp_path, config, holds):
    async with concluding(holds, "model", model_in(tmp_path, config)):
        pass


async def test_the_tokenizers_folder_is_the_last_resort(tmp_path):
    write_tokenizer(tmp_path)
    model_in(tmp_path, EXPERTS)
    async with concluding(True, "tokenizer", {}, pool={"tokenizer": str(tmp_path)}):
        pass


@pytest.mark.parametrize(("setup", "key"), [("sglang-dp-attention", False), ("sglang", True)])
async def test_an_explicit_key_wins(setup, key):
    async with concluding(key, "configuration", routes_of(setup), engine="sglang", lockstep=key):
        pass


async def test_one_rank_has_nothing_to_step_with(tmp_path):
    async with concluding(False, "one_rank", model_in(tmp_path, EXPERTS), ranks=1):
        pass


async def test_servers_of_one_rank_each_are_judged_as_their_replica(tmp_path):
    async with Stub(routes=model_in(tmp_path, EXPERTS)) as one, Stub() as other:
        async with running(*({"url": stub.url, "replica": "r"} for stub in (one, other))) as router:
            await until_ranks(router, "lockstep", [True, True])


async def test_an_engine_that_comes_back_with_another_model_is_read_again(tmp_path):
    async with concluding(True, "model", model_in(tmp_path, EXPERTS)) as (router, engine):
        await engine.close()
        await until_ranks(router, "healthy", [False, False])
        model_in(tmp_path, DENSE)
        await engine.start()
        await until_ranks(router, "lockstep", [False, False])


@pytest.mark.parametrize(
    ("keys", "expected"), [({}, (True, "sidecar")), ({"lockstep": False}, (False, "configuration"))]
)
async def test_a_front_hears_what_its_sidecar_found(tmp_path, keys, expected):
    async with concluding(True, "model", model_in(tmp_path, EXPERTS)) as (sidecar, _):
        async with running(through(sidecar) | keys) as front:
            ranks = (await front.ranks()).values()
    assert [(rank["lockstep"], rank["lockstep_source"]) for rank in ranks] == [expected] * 2


@pytest.mark.parametrize(
    ("config", "holds"),
    [
        ({"n_routed_experts": 256}, True),
        ({"text_config": {"num_local_experts": 32}}, True),
        ({"moe_num_experts": [64, 64]}, True),
        ({"block_configs": [{"block_type": "moe", "n_routed_experts": 8}]}, True),
        ({"num_experts": 1, "n_routed_experts": None, "num_local_experts": 0}, False),
        ({"num_experts": "many", "architectures": ["LlamaForCausalLM"]}, False),
    ],
)
def test_experts_are_found_under_each_familys_name(config, holds):
    assert has_experts(config) == holds


@pytest.mark.parametrize(
    ("config", "expected"), [(EXPERTS, (True, "sidecar")), (DENSE, (False, "sidecar")), ({}, (False, "none"))]
)
async def test_sidecars_of_one_rank_each_pass_on_what_they_know_and_no_more(tmp_path, config, expected):
    async with (
        Stub(routes=model_in(tmp_path, config)) as engine,
        running(engine.url) as one,
        running(engine.url) as two,
    ):
        async with running(*(through(sidecar) | {"replica": "r"} for sidecar in (one, two))) as front:
            await until_ranks(front, "lockstep_source", [expected[1]] * 2)
            await until_ranks(front, "lockstep", [expected[0]] * 2)
