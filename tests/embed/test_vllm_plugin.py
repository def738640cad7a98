"""When the vLLM plugin loads, and what its route does. Whether its matches are true takes a real vLLM to show."""

import asyncio
import json
import pkgutil
import sys
import tomllib
from types import SimpleNamespace

import pytest

from adp_router.embed.vllm_core import UnknownVllmError, install
from adp_router.embed.vllm_route import MAX_WAITING_PROBES, ProbeRoute
from adp_router.embed.wire import MAX_BODY_BYTES
from tests.embed.managers import probe_body
from tests.support.paths import ROOT

LORA = ("adapter-a", 1, "/models/a")


class Engine:
    """Stands where vLLM's client of the ranks does. Of its two ranks, the second holds every prompt."""

    def __init__(self):
        self.calls = []
        self.between_steps = asyncio.Event()
        self.between_steps.set()
        self.error = None

    async def call_utility_all_async(self, method, tokens, salt, lora):
        self.calls.append((tokens, salt, lora))
        await self.between_steps.wait()
        if self.error:
            raise self.error
        return [{"matched_tokens": 0, "active_requests": 3}, {"matched_tokens": len(tokens), "active_requests": 0}]


async def start(engine, **options):
    lora = SimpleNamespace(lora_name=LORA[0], lora_int_id=LORA[1], lora_path=LORA[2])
    models = SimpleNamespace(lora_requests={"adapter-a": lora}, is_base_model="smol".__eq__)
    client = SimpleNamespace(engine_core=engine, model_config=SimpleNamespace(max_model_len=4))
    route = ProbeRoute(**options)
    await route.init_state(client, SimpleNamespace(openai_serving_models=models), None)
    return route


async def post(route, *chunks):
    incoming, outgoing = asyncio.Queue(len(chunks)), asyncio.Queue(2)
    for number, chunk in enumerate(chunks, start=1):
        incoming.put_nowait({"type": "http.request", "body": chunk, "more_body": number < len(chunks)})
    await route({"type": "http"}, incoming.get, outgoing.put)
    return outgoing.get_nowait()["status"], outgoing.get_nowait()["body"]


def test_one_name_switches_on_both_halves():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert pkgutil.resolve_name(groups["vllm.general_plugins"]["adp_probe"]) is install
    assert pkgutil.resolve_name(groups["vllm.endpoint_plugins"]["adp_probe"])().name == "adp_probe"


@pytest.mark.parametrize("plugins", [None, "", "other,adp_probe_2"])
def test_unasked_it_does_not_even_import_vllm(monkeypatch, plugins):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if plugins is not None:
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
    assert install() is None


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("0.31.2", "does not know vLLM 0.31.2"),
        ("0.320.0", "does not know vLLM 0.320.0"),
        ("dev", "does not know vLLM dev"),
        ("0.32.1+fork", "has no .*KVCacheManager.get_computed_blocks"),
    ],
)
def test_an_unknown_vllm_is_refused_with_a_way_out(monkeypatch, version, reason):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setenv("VLLM_PLUGINS", "other,adp_probe")
    with pytest.raises(UnknownVllmError, match=f"{reason}.*remove adp_probe from VLLM_PLUGINS"):
        install()


async def test_a_rank_that_cannot_answer_stops_the_start():
    engine = Engine()
    engine.error = Exception("no attribute 'request_block_hasher'")
    with pytest.raises(UnknownVllmError, match="request_block_hasher"):
        await start(engine)


async def test_every_rank_is_in_the_reply():
    body = probe_body([1, 2])
    status, reply = await post(await start(Engine()), body[:9], body[9:])
    assert status == 200
    assert json.loads(reply)["ranks"] == [
        {"rank": 0, "matched_tokens": 0, "active_requests": 3},
        {"rank": 1, "matched_tokens": 2, "active_requests": 0},
    ]


@pytest.mark.parametrize(
    ("fields", "asked"),
    [
        ({}, ([1, 2, 3, 4], None, None)),
        ({"model": ""}, ([1, 2, 3, 4], None, None)),
        ({"cache_salt": "red"}, ([1, 2, 3, 4], "red", None)),
        ({"adapter": "adapter-a", "cache_salt": "red"}, ([1, 2, 3, 4], "red", LORA)),
        ({"model": "adapter-a"}, ([1, 2, 3, 4], None, LORA)),
        ({"adapter": "unknown"}, ([], None, None)),
        ({"model": "unknown"}, ([], None, None)),
    ],
)
async def test_ranks_are_asked_in_the_probes_scope_for_no_more_than_the_model_takes(fields, asked):
    engine = Engine()
    await post(await start(engine), probe_body([1, 2, 3, 4, 5], **fields))
    assert engine.calls[-1] == asked


async def test_failures_are_never_a_match_of_zero():
    engine = Engine()
    route = await start(engine)
    assert (await post(route, b"{"))[0] == 422
    assert (await post(route, bytes(MAX_BODY_BYTES), b" "))[0] == 413
    engine.error = Exception("the rank died")
    assert (await post(route, probe_body([1])))[0] == 500


async def test_probes_do_not_pile_up_behind_a_long_step():
    engine = Engine()
    route = await start(engine, timeout_s=0.01)
    engine.between_steps.clear()
    replies = await asyncio.gather(*(post(route, probe_body([1])) for _ in range(MAX_WAITING_PROBES)))
    assert {status for status, _ in replies} == {504}
    assert (await post(route, probe_body([1])))[0] == 503
    engine.between_steps.set()
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    await post(route, probe_body([9]))
    assert engine.calls[-1] == ([9], None, None)
