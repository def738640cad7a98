"""The emulator's NixlConnector, against what vLLM 0.32.0 was seen to do."""

import math

import pytest

from adp_router.engines.prometheus import by_rank
from adp_router.sim.emulator import Emulator
from adp_router.sim.model import FleetSpec
from tests.sim.calls import matches, post
from tests.support.routers import COMPLETIONS, ids
from tests.support.waiting import Clock, until

PROMPT = ids(100)
VLLMS_KEYS = {
    *("do_remote_prefill", "do_remote_decode", "remote_block_ids", "remote_engine_id", "remote_request_id"),
    *("remote_host", "remote_port", "tp_size", "dcp_size", "pp_size", "remote_num_tokens"),
    *("remote_blocks_expiry_time", "transfer_mode", "remote_prefill_cached_tokens"),
}


async def prefill(client, prompt=PROMPT):
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return (await post(client, COMPLETIONS, body, 1))["kv_transfer_params"]


async def decode(client, params, status=200):
    return await post(client, COMPLETIONS, {"prompt": PROMPT, "kv_transfer_params": params}, 0, status)


async def text(client, params=None):
    return (await decode(client, params))["choices"][0]["text"]


async def metric(client, name):
    async with client.get("/metrics") as reply:
        return list(by_rank(await reply.read(), f"vllm:{name}", "engine").values())


@pytest.fixture
async def sides(emulated):
    clock = Clock()
    server, first = await emulated(role="prefill", ranks=2, clock=clock)
    _, second = await emulated(role="decode", ranks=2)
    return server, first, second, clock


async def test_a_transfer_gives_the_text_of_one_server_and_frees_the_blocks(sides):
    _, first, second, _ = sides
    params = await prefill(first)
    assert params.keys() == VLLMS_KEYS
    assert await metric(first, "kv_cache_usage_perc") == [0, 7 / 4096]
    assert await text(second, params) == await text(first)
    assert await metric(first, "kv_cache_usage_perc") == [0, 0]
    assert await metric(second, "nixl_xfer_time_seconds_count") == [1, 0]
    assert await matches(second, PROMPT) == [96, 0]


async def test_the_decode_rank_reports_the_prefills_hit_and_not_its_own(sides):
    _, first, second, _ = sides
    await text(second)
    replies = [await decode(second, await prefill(first)) for _ in range(2)]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 96]


async def test_spent_expired_and_foreign_parameters_give_other_text(sides):
    _, first, second, clock = sides
    spent, expired, foreign = await prefill(first), await prefill(first), await prefill(first, ids(100, 2))
    right = await text(second, spent)
    assert right not in (await text(second, spent), await text(second, foreign))
    clock.now_s += 30
    assert await metric(first, "nixl_num_kv_expired_reqs_total") == [0, 1]
    assert await text(second, expired) != right


async def test_a_transfer_from_a_server_that_has_stopped_or_restarted_fails(sides):
    server, first, second, _ = sides
    params = await prefill(first)
    await server.close()
    await decode(second, params, 500)
    await server.start()
    await decode(second, params, 500)
    assert await metric(second, "nixl_num_failed_transfers_total") == [2, 0]


async def test_a_decode_rank_waits_for_the_transfer(emulated):
    fleet = FleetSpec.model_validate({"ranks": 2, "transfer": {"request": "1000000s"}})
    _, first = await emulated(role="prefill")
    server, second = await emulated(role="decode", fleet=fleet, speed=1000)
    body = {"prompt": PROMPT, "max_tokens": 1, "stream": True, "kv_transfer_params": await prefill(first)}
    async with second.post(COMPLETIONS, json=body):
        await until(lambda: sum(server.active_requests))
        await text(second)
        assert sum(server.active_requests) == 1


@pytest.mark.parametrize(("role", "told"), [("prefill", "kv_producer"), ("decode", "kv_consumer"), ("both", "kv_both")])
async def test_the_role_is_told_as_vllm_tells_it(emulated, role, told):
    _, client = await emulated(role=role)
    async with client.get("/server_info?config_format=json") as reply:
        config = (await reply.json())["vllm_config"]["kv_transfer_config"]
    assert (config["kv_connector"], config["kv_role"]) == ("NixlConnector", told)


def test_each_role_takes_its_own_side_of_a_fleet():
    fleet = FleetSpec.model_validate({"ranks": 4, "speeds": [1, 2, 3], "prefill": {"ranks": 2}})
    assert [Emulator(fleet=fleet, role=role, speed=math.inf).spec.ranks for role in ("prefill", "decode")] == [2, 4]
