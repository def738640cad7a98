"""The state folder, by which the admin API's changes outlast a restart."""

import json
import stat

import pytest

from adp_router.proxy.worker import SetupError
from tests.support.routers import configuration, load, running
from tests.support.stubs import Stub
from tests.support.topologies import BASE, await_states, states


@pytest.fixture
async def engine():
    async with Stub() as stub:
        yield stub


@pytest.fixture
def start(engine, tmp_path):
    return lambda: running(engine.url, engine.url, pool={"model": BASE}, state={"folder": str(tmp_path)}, wait=False)


async def test_changes_drains_and_a_pause_outlast_a_restart(start, engine, tmp_path):
    async with start() as router:
        await router.remove("a")
        await router.put("c", engine.url, ranks=2, api_key="engine-key")
        await router.admin("/v1/endpoints/b/drain", {})
        await router.admin("/v1/ranks/c/0/drain", {})
        await router.broadcast("pause")
    assert stat.S_IMODE((tmp_path / "state.json").stat().st_mode) == 0o600
    async with start() as router:
        assert (await states(router))[:2] == ["drained", "drained"]
        await await_states(router, "drained", "drained", "paused")
        await router.broadcast("resume")
        assert (await router.complete("x")).rank == "c/1"
        assert engine.seen[-1].headers["authorization"] == "Bearer engine-key"


async def test_without_a_folder_a_restart_begins_from_the_file(engine):
    for _ in range(2):
        async with running(engine.url) as router:
            assert await router.endpoints() == {"a": "up"}
            await router.remove("a")


async def test_a_change_that_cannot_be_saved_is_not_made(start, engine, tmp_path):
    async with start() as router:
        await await_states(router, "up", "up")
        (tmp_path / "state.draft").mkdir()
        replies = [
            await router.put("c", engine.url),
            await router.remove("a"),
            await router.admin("/v1/endpoints/a/drain", {}),
            await router.broadcast("pause"),
        ]
        assert {(reply.status, reply.error_code) for reply in replies} == {(500, "state_not_saved")}
        assert (await router.endpoints(), engine.seen) == ({"a": "up", "b": "up"}, [])
        (tmp_path / "state.draft").rmdir()
        assert (await router.put("c", engine.url)).status == 200


def state(**keys):
    return json.dumps({"format": "adp-state", "version": 1, "pools": {}} | keys).encode()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "damaged"),
        (state()[:-3], "damaged"),
        (b"\xff\xfe{\x00", "damaged"),
        (state(format="adp-trace"), "damaged"),
        (state(pools={BASE: {"changes": {"c": {"keys": {"url": 7}}}}}), "damaged"),
        (state(version=2, more=True), "later release"),
    ],
)
async def test_a_file_that_cannot_be_used_stops_the_start_and_stays(start, tmp_path, content, words):
    (tmp_path / "state.json").write_bytes(content)
    with pytest.raises(SetupError, match=words):
        async with start():
            pass
    assert (tmp_path / "state.json").read_bytes() == content


async def test_a_file_that_an_editor_has_saved_reads_the_same(start, engine, tmp_path):
    async with start() as router:
        await router.put("c", engine.url)
    path = tmp_path / "state.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    async with start() as router:
        assert list(await router.endpoints()) == ["a", "b", "c"]


async def test_two_routers_cannot_share_a_folder(start):
    async with start():
        with pytest.raises(SetupError, match="another router"):
            async with start():
                pass


async def test_the_folder_cannot_change_in_a_reload(start, engine):
    async with start() as router:
        with pytest.raises(SetupError, match="restart"):
            await router.router.reload(load(configuration(engine.url)))
