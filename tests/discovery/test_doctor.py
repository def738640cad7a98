"""`doctor` examines what a template finds, and never the template's own URL."""

import math

from adp_router.doctor.examination import examine
from adp_router.doctor.findings import Grade
from adp_router.sim.emulator import Emulator
from tests.support.apiserver import pod
from tests.support.discovering import A
from tests.support.routers import configuration, load


async def findings(entry):
    return [pair async for pair in examine(load(configuration(entry)))]


async def test_each_pod_that_is_found_is_examined(api):
    api.put(pod("one", A))
    async with Emulator(ranks=2, speed=math.inf) as engine:
        entry = {"url": engine.url.replace(A, "localhost"), "cache": {"source": "probe"}, "discover": api.discover()}
        (_, first), *rest = await findings(entry)
    assert first.verdict == "it finds 1 endpoint(s)"
    assert {title for title, _ in rest} == {f"Endpoint a.one of pool *, vllm at {engine.url}"}
    assert {finding.check: finding.grade for _, finding in rest}["pin"] is Grade.OK


async def test_a_search_that_fails_or_finds_nothing_is_a_failure(api):
    entry = {"url": "http://localhost:1", "discover": api.discover()}
    ((_, empty),) = await findings(entry)
    api.token = "another"
    ((_, refused),) = await findings(entry)
    assert (empty.grade, refused.grade) == (Grade.FAILURE, Grade.FAILURE)
    assert "401" in refused.verdict
