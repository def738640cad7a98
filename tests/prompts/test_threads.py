import asyncio
import subprocess
import sys
import threading
import weakref
from contextlib import closing
from types import SimpleNamespace

import pytest

from adp_router.prompts.threads import BusyError, Threads


@pytest.fixture
async def occupied():
    """One thread that is held up until the event is set, and room for two jobs behind it."""
    began, gate = threading.Event(), threading.Event()
    with closing(Threads(60.0, count=1, max_waiting=2)) as threads:
        first = asyncio.create_task(threads.run(lambda: (began.set(), gate.wait())))
        await asyncio.to_thread(began.wait)
        yield threads, gate
        gate.set()
        await first


async def queue(threads, *jobs):
    tasks = [asyncio.create_task(threads.run(job)) for job in jobs]
    await asyncio.sleep(0)
    return tasks


async def test_waiting_jobs_are_bounded_and_run_in_order(occupied):
    threads, gate = occupied
    ran = []
    tasks = await queue(threads, lambda: ran.append(1), lambda: ran.append(2))
    with pytest.raises(BusyError):
        await threads.run(lambda: ran.append(3))
    gate.set()
    await asyncio.gather(*tasks)
    assert ran == [1, 2]


async def test_a_cancelled_job_frees_its_place_and_never_runs(occupied):
    threads, gate = occupied
    ran = []
    for _ in range(100):
        (task,) = await queue(threads, lambda: ran.append("cancelled"))
        task.cancel()
        await asyncio.wait([task])
    assert threads.waiting == 0
    gate.set()
    await threads.run(lambda: ran.append("kept"))
    assert ran == ["kept"]


async def test_a_job_that_waits_past_the_deadline_is_dropped(occupied):
    threads, _ = occupied
    threads.timeout_s = 0.01
    with pytest.raises(TimeoutError):
        await threads.run(int)
    assert threads.waiting == 0


async def test_closing_refuses_waiting_and_later_jobs(occupied):
    threads, _ = occupied
    (task,) = await queue(threads, int)
    threads.close()
    with pytest.raises(BusyError):
        await task
    with pytest.raises(BusyError):
        await threads.run(int)


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (BaseException, RuntimeError)])
async def test_a_failing_job_does_not_cost_its_thread(raised, seen):
    def fail():
        raise raised

    with closing(Threads(60.0, count=1)) as threads:
        with pytest.raises(seen):
            await threads.run(fail)
        assert await threads.run(lambda: 7) == 7


async def test_a_finished_job_is_not_kept():
    def job():
        return None

    freed = threading.Event()
    weakref.finalize(job, freed.set)
    with closing(Threads(60.0)) as threads:
        await threads.run(job)
        del job
        assert await asyncio.to_thread(freed.wait, 60)


async def test_the_loop_gives_way_to_the_threads_only_while_a_job_is_awaited(monkeypatch):
    gave_way = threading.Event()
    monkeypatch.setattr("adp_router.prompts.threads.time", SimpleNamespace(sleep=lambda _: gave_way.set()))
    with closing(Threads(60.0)) as threads:
        assert await threads.run(gave_way.wait)
        gave_way.clear()
        await asyncio.sleep(0.02)
        assert not gave_way.is_set()


def test_a_stuck_thread_does_not_keep_the_process_alive():
    program = """
import asyncio, threading
from adp_router.prompts.threads import Threads
try:
    asyncio.run(Threads(0.05).run(threading.Event().wait))
except TimeoutError:
    print("gave up")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert (done.stdout, done.stderr) == ("gave up\n", "")
