"""What a release has written or accepted opens whole in every later one. tests/data/stored has the samples."""

import shutil
from os.path import expandvars

import pytest
import trustme
from pydantic import BaseModel
from ruamel.yaml import YAML

from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.sim.simulator.inputs import load_fleet, load_policy
from adp_router.sim.simulator.traces import read_trace, read_traces
from tests.support.mirrors import matches, until_ranks
from tests.support.paths import DATA
from tests.support.publishers import Publisher
from tests.support.routers import configuration, load, running
from tests.support.stubs import Stub

STORED = DATA / "stored"
FIRST = STORED / "0.1.0"
MEANINGS = {
    "20ns": 20e-9,
    "50us": 50e-6,
    "250ms": 0.25,
    "2s": 2,
    "2m": 120,
    "1h": 3600,
    "512KiB": 2**19,
    "32MiB": 2**25,
    "2GiB": 2**31,
    "600/m": 10,
    "2/s": 2,
}
LAST_BATCH = bytes.fromhex("93cb00000000000000009000")
"""The empty batch at which the snapshot was taken."""


def samples(pattern):
    paths = sorted(STORED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(STORED)))


def written(path):
    return YAML(typ="safe").load(path)


def assert_holds(loaded, given, folder, at=""):
    """Every value that is `given` has reached `loaded`, with the meaning that it had."""
    if isinstance(loaded, BaseModel):
        loaded = {field.alias or name: getattr(loaded, name) for name, field in type(loaded).model_fields.items()}
    if isinstance(given, dict):
        for key, value in given.items():
            assert_holds(loaded[key], value, folder, f"{at}.{key}")
    elif isinstance(given, list):
        for number, (kept, value) in enumerate(zip(loaded, given, strict=True)):
            assert_holds(kept, value, folder, f"{at}[{number}]")
    elif given in MEANINGS:
        assert loaded == pytest.approx(MEANINGS[given]), at
    elif isinstance(given, str):
        assert str(loaded) in (expandvars(given), str(folder / given)), at
    else:
        assert loaded == given, at


def write_named_files(folder):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    leaf.private_key_pem.write_to_path(folder / "tls.key")
    for name in ("chat.jinja", "kubeconfig"):
        (folder / name).touch()


@samples("*router.yaml")
def test_a_configuration_keeps_every_value(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PEER_TOKEN", "sample-peer-token")
    write_named_files(tmp_path)
    shutil.copy(path, tmp_path)
    assert_holds(load_config(Document.read(tmp_path / path.name)), written(path), tmp_path)


def test_lmcache_may_still_have_a_listeners_port_on_another_family_of_addresses():
    config = load(configuration("http://127.0.0.1:1", listen="0.0.0.0:9300", lmcache={"listen": "[::1]:9300"}))
    assert config.lmcache.listen == ("::1", 9300)


@samples("*policy.yaml")
def test_a_policy_keeps_every_value(path):
    assert_holds(load_policy(str(path)), written(path), path.parent)


@samples("*fleet.yaml")
def test_a_fleet_keeps_every_value(path):
    assert_holds(load_fleet(str(path)), written(path), path.parent)


def test_a_recorded_trace_keeps_its_runs_lengths_and_prefixes():
    arrivals, _ = read_trace(FIRST / "trace.jsonl", 64)
    assert [arrival.time_s for arrival in arrivals] == [0, 1.5, 2, 2, 3.5, 4]
    lengths = [(arrival.prompt_tokens, arrival.output_tokens, arrival.streams) for arrival in arrivals]
    assert lengths == [(356, 10, False), (456, 30, True), (456, 10, True)] * 2
    blocks = [set(arrival.keys.tolist()) for arrival in arrivals]
    assert [len(blocks[1] & other) for other in blocks] == [4, 7, 0, 0, 0, 0]


def test_the_recordings_of_two_fronts_keep_their_sessions_pauses_and_prefixes():
    arrivals, notes = read_traces(sorted(STORED.glob("0.2.0/front-?.jsonl")), 64)
    assert [arrival.time_s for arrival in arrivals] == pytest.approx([0, 1, 5, 7], abs=0.01)
    assert [arrival.pause_s for arrival in arrivals] == pytest.approx([0, 0, 3, 4], abs=0.01)
    assert [(arrival.session, arrival.names_session) for arrival in arrivals] == [(0, True), (1, False)] * 2
    blocks = [set(arrival.keys.tolist()) for arrival in arrivals]
    assert ([len(blocks[2] & other) for other in blocks], notes) == ([4, 2, 6, 2], [])


@samples("mirrors")
async def test_a_snapshot_gives_a_router_its_blocks_in_their_scopes(path, tmp_path):
    settings = {
        "snapshots": {"folder": str(shutil.copytree(path, tmp_path / "mirrors"))},
        "pool": {"model": "smol", "adapters": ["support"]},
    }
    async with Publisher(kept=1) as rank, Stub() as engine:
        for _ in range(2):
            await rank.publish(payload=LAST_BATCH, lost=True)
        async with running({"url": engine.url, "cache": rank.cache}, **settings) as router:
            await until_ranks(router, "connected", [True])
            prompts = [range(1, 50), range(101, 134), range(201, 218)]
            found = [
                [(await matches(router, prompt, model="smol", **scope))[0] for prompt in prompts]
                for scope in ({}, {"cache_salt": "red"}, {"adapter": "support"})
            ]
            assert found == [[48, 0, 0], [0, 32, 0], [0, 0, 16]]
            assert not (await router.ranks())["a/0"]["partial"]


async def test_a_state_keeps_its_changes_drains_and_pause(tmp_path):
    shutil.copytree(STORED / "0.2.0" / "state", tmp_path, dirs_exist_ok=True)
    pools = written(STORED / "0.2.0" / "router.yaml")["pools"]
    async with running(pools=pools, state={"folder": str(tmp_path)}, wait=False) as router:
        drained = {name: rank["state"] == "drained" for name, rank in (await router.ranks()).items()}
        assert drained == {"b/0": True, "c/0": False, "c/1": True}
        assert await router.endpoints("arm") == {"b": "control", "c": "canary"}
        fleet = router.router.scheduler.pools[0].fleet
        assert (fleet.is_paused, fleet.endpoints[1].config.api_key) == (True, "sample-key")
