"""Each background loop and thread goes on with its work after a failure that nobody foresaw."""

import asyncio
import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from adp_router.cli import reloading
from adp_router.config.document import Document
from adp_router.discovery import dns
from adp_router.discovery.searches import Discovery
from adp_router.dispatch.jobs import Job
from adp_router.engines.feed import Feed
from adp_router.lmcache import listener
from adp_router.messages.results import Usage
from adp_router.observe.recording import Recorder
from adp_router.telemetry import tasks
from adp_router.workers import supervisor
from tests.engines import test_trtllm as trtllm
from tests.engines.test_feeds import COLD, HOT, LAST, following, is_partial
from tests.support.dispatching import prompt
from tests.support.mirrors import matches, until_matches, until_ranks
from tests.support.publishers import Publisher, removed, stored
from tests.support.routers import configuration, load, running
from tests.support.stubs import Stub
from tests.support.waiting import PATIENCE_S, until

TEMPLATE = {"url": "http://127.0.0.1:1", "discover": {"source": "dns"}}


@pytest.fixture
def fail_once(monkeypatch):
    """Makes the next call of a function fail. Gives the list of all its calls."""
    monkeypatch.setattr(tasks, "_RESTART_S", 0)

    def patch(owner, name):
        real, calls = getattr(owner, name), []

        def failing(*arguments, **options):
            calls.append(arguments)
            if len(calls) == 1:
                raise ZeroDivisionError
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, failing)
        return calls

    return patch


def assert_logged_once(caplog):
    assert sum("ZeroDivisionError" in caplog.handler.format(record) for record in caplog.records) == 1
    caplog.clear()


@pytest.mark.parametrize("lost", [False, True], ids=["live", "replayed"])
async def test_a_zmq_feed_forgets_what_it_cannot_vouch_for_and_goes_on(fail_once, caplog, lost):
    async with Publisher() as rank, following(rank) as router:
        await rank.publish(stored(HOT))
        await until_matches(router, HOT, [48])
        fail_once(Feed, "apply")
        await rank.publish(removed(HOT), lost=lost)
        await rank.publish(stored(COLD))
        await rank.publish(stored(LAST))
        await until_matches(router, LAST, [48])
        assert [await matches(router, one) for one in (HOT, COLD)] == [[0], [48]]
        assert await is_partial(router)
    assert_logged_once(caplog)


async def test_a_feed_that_fails_in_its_first_replay_is_still_connected(fail_once, caplog):
    fail_once(Feed, "apply")
    async with Publisher() as rank:
        await rank.publish(stored(HOT))
        async with following(rank) as router:
            await rank.publish(stored(LAST))
            await until_matches(router, LAST, [48])
    assert_logged_once(caplog)


async def test_a_polled_feed_forgets_and_goes_on(fail_once, caplog):
    async with trtllm.polling() as (server, router):
        server.emit(trtllm.stored(HOT))
        await until_matches(router, HOT, [48])
        fail_once(Feed, "apply")
        server.emit(trtllm.removed(HOT))
        await until_ranks(router, "partial", [True])
        server.emit(trtllm.stored(LAST))
        await until_matches(router, LAST, [48])
        assert await matches(router, HOT) == [0]
    assert_logged_once(caplog)


@pytest.mark.parametrize("where", ["search", "announcement"])
async def test_discovery_announces_what_it_finds(fail_once, caplog, where):
    announced = []
    owner = SimpleNamespace(announce=lambda: announced.append(discovery.endpoints()))
    fail_once(*{"search": (dns, "resolve"), "announcement": (owner, "announce")}[where])
    discovery = Discovery(owner.announce)
    discovery.configure(load(configuration(TEMPLATE)).pools[0].endpoints)
    discovery.start()
    await until(lambda: announced)
    await discovery.close()
    assert [endpoint.url for endpoint, _ in announced[0]] == [TEMPLATE["url"]]
    assert_logged_once(caplog)


async def test_nobody_waits_for_a_search_that_keeps_failing(monkeypatch, caplog):
    monkeypatch.setattr(dns, "resolve", lambda host: divmod(1, 0))
    discovery = Discovery(lambda: None)
    discovery.configure(load(configuration(TEMPLATE)).pools[0].endpoints)
    discovery.start()
    await asyncio.wait_for(discovery.await_first_answers(), PATIENCE_S)
    await discovery.close()
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


async def test_lmcache_instances_are_swept_again(fail_once, monkeypatch, caplog):
    monkeypatch.setattr(listener, "_SWEEP_INTERVAL_S", 0.001)
    sweeps = fail_once(listener.LmcacheListener, "sweep")
    async with Stub() as engine, running(engine.url, lmcache={"listen": "127.0.0.1:0"}, chunks={"tokens": 256}):
        await until(lambda: len(sweeps) > 1)
    assert_logged_once(caplog)


@pytest.mark.parametrize("step", ["_stamps", "load_config"])
async def test_a_later_file_is_still_reloaded(fail_once, caplog, tmp_path, step):
    async with Stub() as engine, running(engine.url) as router:
        (path := tmp_path / "router.yaml").write_text(json.dumps(configuration(engine.url)))
        reloader, kept = reloading.Reloader(router.router, Document.read(path), 0.001), tasks.Tasks()
        calls = fail_once(reloading, step)
        kept.keep(reloader.run)
        reloader.asked.set()
        await until(lambda: calls)
        path.write_text(json.dumps(configuration(engine.url, engine.url)))
        await until_ranks(router, "healthy", [True, True])
        await kept.close()
    assert_logged_once(caplog)


@pytest.mark.slow
async def test_a_workers_place_is_filled_again(fail_once, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_RETRY_S", 0)
    watches = fail_once(supervisor.WorkerSupervisor, "_watch")
    async with Stub() as engine, running(engine.url, workers=2) as router:
        await until(lambda: len(watches) == 3)
        assert (await router.complete("x")).status == 200
    assert_logged_once(caplog)


def test_the_recorder_writes_the_next_request(fail_once, caplog, tmp_path):
    fail_once(Recorder, "_line")
    with closing(Recorder(path := tmp_path / "trace", 2**20)) as recorder:
        for tokens in (100, 200):
            recorder.record(Job(prompt=prompt((1, tokens)), arrived_s=0.0), Usage())
    assert [json.loads(line).get("input_length") for line in path.read_text().split()] == [None, 200]
    assert_logged_once(caplog)
