"""The adapter without HTTP."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from adp_router import embed
from adp_router.embed import ProbeHandler
from tests.embed.managers import matches, probe_body


def arguments_given(body, **options):
    calls = []
    handler = ProbeHandler([lambda *arguments: calls.append(arguments) or 0], **{"salt": "sha256"} | options)
    assert matches(handler(body)) == [0]
    return calls


def test_the_public_names():
    assert embed.__all__ == ["ProbeHandler", "ProbeServer"]


def test_importing_it_loads_only_the_standard_library():
    script = """
import sys
before = set(sys.modules)
import adp_router.embed, adp_router.embed.vllm_core, adp_router.embed.vllm_route
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["adp_router"]


def test_a_probe_as_it_is_on_the_wire():
    body = b'{"model": "smol", "adapter": null, "cache_salt": "tenant-a", "tokens_b64": "AQAAAAIAAAAAAAEA", "new": 1}'
    assert arguments_given(body) == [([1, 2, 65536], None, 16248643848220682112)]


@pytest.mark.parametrize(
    ("form", "salt", "stored"),
    [
        ("sha256", None, None),
        ("sha256", "", 0x141CFC9842C4B0E3),
        ("string", None, None),
        ("string", "", ""),
        ("string", "rød", "rød"),
    ],
)
def test_the_salt_is_given_as_the_engine_stores_it(form, salt, stored):
    assert arguments_given(probe_body([1], cache_salt=salt), salt=form) == [([1], None, stored)]


def test_a_blake3_salt_id_is_the_start_of_the_digest(monkeypatch):
    recorded = {b"tenant-a": bytes.fromhex("2dc4e629b56850ddea10d5d5c189f4e546017dd9324c7399c5b4339c6e70afeb")}
    package = SimpleNamespace(blake3=lambda data: SimpleNamespace(digest=lambda: recorded[data]))
    monkeypatch.setitem(sys.modules, "blake3", package)
    assert arguments_given(probe_body([1], cache_salt="tenant-a"), salt="blake3") == [([1], None, 15947361407820284973)]


def test_a_missing_blake3_is_reported_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "blake3", None)
    with pytest.raises(ImportError, match="install it"):
        ProbeHandler([max], salt="blake3")


@pytest.mark.parametrize(
    ("ranks", "options"), [([], {}), ([object()], {}), ([max], {"salt": "md5"}), ([max], {"max_wait_s": -1})]
)
def test_wrong_arguments_are_refused(ranks, options):
    with pytest.raises(ValueError, match=r"ranks|salt|max_wait_s"):
        ProbeHandler(ranks, **{"salt": "sha256"} | options)


def test_an_adapter_matches_nothing_until_the_engine_names_it():
    adapters = {}
    handler = ProbeHandler([lambda tokens, task, salt: {None: 1, 0: 2}[task]], salt="string", adapters=adapters)
    assert matches(handler(probe_body([1, 2], adapter="adapter-a"))) == [0]
    adapters["adapter-a"] = 0
    assert matches(handler(probe_body([1, 2], adapter="adapter-a"))) == [2]


def test_an_empty_prompt_does_not_reach_the_manager():
    assert arguments_given(probe_body([])) == []


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff{",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"model": "smol"}',
        b'{"tokens_b64": ""}',
        *(probe_body([], tokens_b64=encoded) for encoded in ("AQAA", "AQAAAA", "AQAA!AA==", "é", [1])),
        *(probe_body([1], cache_salt=salt) for salt in (7, ["hunter2"], "hunter2\ud800")),
        probe_body([1], adapter=False),
        probe_body([1], model=1),
    ],
)
def test_a_malformed_probe_gets_422(body):
    status, reply = ProbeHandler([max], salt="sha256")(body)
    assert status == 422
    assert "hunter2" not in json.loads(reply)["error"]["message"]


def test_a_raising_manager_gives_500_and_is_logged(caplog):
    def broken(tokens, task, salt):
        raise KeyError(salt)

    handler = ProbeHandler([lambda *_: 1, broken], salt="string")
    status, reply = handler(probe_body([1], cache_salt="hunter2"))
    assert (status, b"KeyError" in reply, b"hunter2" in reply) == (500, True, False)
    assert caplog.records[0].exc_info[0] is KeyError
    assert matches(handler(probe_body([]))) == [0, 0]


@pytest.mark.parametrize("result", [None, -1, 3, 1.0, "1"])
def test_an_impossible_match_gives_500(result):
    assert ProbeHandler([lambda *_: result], salt="string")(probe_body([1, 2]))[0] == 500


def test_load_is_reported_for_each_rank():
    def load(rank):
        return {"active_requests": np.int64(rank), "kv_usage": np.float32(0.5)}

    _, reply = ProbeHandler([lambda *_: np.int32(1)] * 2, salt="string", load=load)(probe_body([1]))
    assert json.loads(reply) == {
        "ranks": [{"rank": rank, "matched_tokens": 1, "active_requests": rank, "kv_usage": 0.5} for rank in (0, 1)]
    }


@pytest.mark.parametrize(
    "load", [{"matched_tokens": 9}, {"active_requests": -1}, {"kv_usage": 50}, {"kv_usage": float("nan")}, None]
)
def test_an_impossible_load_gives_500(load):
    assert ProbeHandler([lambda *_: 0], salt="string", load=lambda rank: load)(probe_body([1]))[0] == 500


def test_a_probe_never_enters_the_manager_beside_another():
    entered, release = threading.Event(), threading.Event()

    def slow(tokens, task, salt):
        entered.set()
        release.wait(10)
        return 1

    handler = ProbeHandler([slow], salt="string", max_wait_s=0.01)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(handler, probe_body([1]))
        assert entered.wait(10)
        second = handler(probe_body([1]))
        release.set()
    assert (first.result()[0], second[0]) == (200, 503)


def by_position(tokens, lora_task_id=None, cache_salt=None):
    return {None: 2, "red": 1}[cache_salt]


def by_name(tokens, lora_task_id, *, cache_salt):
    return by_position(tokens, lora_task_id, cache_salt)


def unsalted(tokens, lora_task_id=None):
    return 2


def test_each_release_of_the_managers_probe_is_called_as_it_takes_a_salt(caplog):
    handler = ProbeHandler([by_position, by_name, unsalted], salt="string")
    assert [matches(handler(probe_body([1, 2], cache_salt=salt))) for salt in (None, "red")] == [[2, 2, 2], [1, 1, 0]]
    assert [record.getMessage().count("takes no salt") for record in caplog.records] == [1]


def test_a_probe_that_cannot_be_called_or_would_get_the_wrong_salt_is_reported_at_the_start(caplog):
    with pytest.raises(ValueError, match="takes"):
        ProbeHandler([lambda tokens: 0], salt="string")
    ProbeHandler([by_position], salt="sha256")
    assert 'pass salt="string"' in caplog.text
