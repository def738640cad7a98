"""The metrics count what happened, and the manual, the dashboard and the alerts name what exists."""

import asyncio
import json
import math
import re
import sys
import time

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from adp_router.messages.record import RequestRecord
from adp_router.observe.requests import RequestTelemetry
from adp_router.sim.emulator import Emulator
from adp_router.telemetry.lag import watch_lag
from adp_router.telemetry.metrics import Metrics
from tests.manual.pages import notes, page, section
from tests.support.pages import page_data, step_after
from tests.support.paths import ROOT
from tests.support.routers import ids, running
from tests.support.split_stubs import split_pool
from tests.support.stubs import Stub
from tests.support.waiting import until

MANUAL = page("reference/metrics.md")
MONITORING = ROOT / "configs/monitoring"
ADDED_BY_PROMETHEUS = {"job", "instance"}


@pytest.fixture
async def router():
    async with Stub() as stub, running(stub.url, pool={"policy": "throughput"}) as router:
        yield router


@pytest.fixture
async def labels_of(router):
    """By the name of each metric that a running router offers."""
    declared = {family.name: set(family.labels) for family in router.router.metrics.families}
    labels_of = {}
    for family in text_string_to_metric_families((await router.admin("/metrics")).body.decode()):
        name = family.name + "_total" * (family.type == "counter")
        labels_of[name] = declared[name] if name in declared else set(family.samples[0].labels)
    return labels_of


@pytest.mark.skipif(sys.platform != "linux", reason="the process's own metrics come from /proc")
async def test_the_manual_lists_every_metric_with_its_labels(labels_of):
    listed = [re.findall(r"\w+", metric) for metric in notes(section(MANUAL, "Metrics"))]
    assert {name: set(labels) for name, *labels in listed} == labels_of


async def test_the_manual_lists_every_field_of_the_log_line(router):
    await router.complete(ids(20))
    (line,) = await until(lambda: router.lines)
    async with split_pool() as (split, _, _):
        await split.complete(ids(20))
        (of_pair,) = await until(lambda: split.lines)
    assert notes(section(MANUAL, "The log line")).keys() == of_pair.keys() > line.keys()


async def test_the_manual_lists_every_admin_route_with_its_token(router):
    tokens = notes(section(page("reference/http.md"), "Admin routes").partition("\n### ")[0])
    listed = {re.sub(r"\{.*", "*", route): token for route, token in tokens.items()}
    routes = [(path, *entry) for path, methods in router.router._admin._routes.items() for entry in methods.items()]
    assert listed == {f"{method} {path}": route.kind.replace("open", "none") for path, method, route in routes}


def queries():
    """Each with the text that refers to its labels."""
    for group in YAML(typ="safe").load(MONITORING / "alerts.yaml")["groups"]:
        yield from ((rule["expr"], rule["annotations"]["summary"]) for rule in group["rules"])
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        yield from ((target["expr"], target["legendFormat"]) for target in panel.get("targets", ()))
    yield from ((one["query"], "") for one in dashboard["templating"]["list"] if one["type"] == "query")


async def test_the_dashboard_and_the_alerts_name_only_metrics_and_labels_that_exist(labels_of):
    labels_of |= {f"{name}_bucket": labels | {"le"} for name, labels in labels_of.items() if name.endswith("seconds")}
    for query, text in queries():
        selectors = re.findall(r"(adp_\w+)(?:\{([^}]*)\})?", query)
        assert selectors, query
        known = set(ADDED_BY_PROMETHEUS)
        for name, matchers in selectors:
            assert set(re.findall(r"(\w+)[=!]", matchers)) <= labels_of[name] | ADDED_BY_PROMETHEUS, query
            known |= labels_of[name]
        grouped = [set(re.findall(r"\w+", labels)) for labels in re.findall(r"\b(?:by|on) \(([^)]*)\)", query)]
        assert known.issuperset(set().union(*grouped)), query
        assert set(re.findall(r"(?:\{\{|\$labels\.)(\w+)", text)) <= (grouped[0] if grouped else known), text


def test_a_histogram_is_what_the_client_library_would_give():
    ours = Metrics()
    series = ours.ttft("p")
    theirs = prometheus_client.Histogram("adp_ttft_seconds", "", ["pool"], buckets=series.bounds, registry=None)
    for value in (0, 0.01, 0.010001, 0.3, 1, 600, 601):
        series.observe(value)
        theirs.labels("p").observe(value)
    (family,) = (family for family in ours.collect() if family.name == "adp_ttft_seconds")
    assert family.samples == [sample for sample in theirs.collect()[0].samples if "created" not in sample.name]


def test_the_series_of_what_is_gone_are_dropped_and_the_rest_count_on():
    metrics = Metrics()
    for rank in ("a/0", "b/0", ""):
        metrics.requests("p", rank, 200, "complete").inc()
    metrics.keep_only(pool={"p"}, rank={"a/0"})
    metrics.requests("p", "a/0", 200, "complete").inc()
    (family,) = (family for family in metrics.collect() if family.name == "adp_requests")
    assert {sample.labels["rank"]: sample.value for sample in family.samples} == {"a/0": 2, "": 1}


@pytest.mark.parametrize(("output_tokens", "means_s"), [(11, [0.2]), (1, []), (None, [])])
def test_time_between_tokens_is_the_mean_after_the_first(output_tokens, means_s):
    telemetry = RequestTelemetry(Metrics(), None, None)
    record = RequestRecord("id", "/", 0, pool="p", ttft_s=1, duration_s=3, output_tokens=output_tokens)
    telemetry.finished(record, None, None)
    series = telemetry.metrics.time_between_tokens("p")
    assert (sum(series.counts), series.total) == (len(means_s), sum(means_s))


async def test_predicted_and_real_hits_reach_the_metrics_and_the_page():
    async with Emulator(ranks=2, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": "probe"}}) as router:
            for _ in range(2):
                await router.complete(ids(65), max_tokens=4, stream=True, stream_options={"include_usage": True})
            await step_after(router, 2)
            history, kinds = (await page_data(router))["history"], ("prompt", "matched", "reported", "cached")
            assert [await router.metric(f"adp_{kind}_tokens_total") for kind in kinds] == [130, 64, 130, 64]
            assert [sum(step[f"{kind}_tokens"] for step in history) for kind in kinds] == [130, 64, 130, 64]
            assert history[-1]["ttft_p99_s"] >= history[-1]["ttft_median_s"] > 0
            for name in ("ttft", "time_between_tokens", "hold", "probe"):
                assert await router.metric(f"adp_{name}_seconds_count") == 2


async def test_the_workers_memory_is_summed_from_their_last_reports(router):
    for number, lag_s, size in ((7, 1, 100), (8, 2, 20), (7, 4, 300)):
        router.router.scheduler.telemetry.worker_reported(number, lag_s, size, 2 * size)
    assert await router.metric("adp_token_cache_bytes") == 320
    assert await router.metric("adp_buffered_bodies_bytes") == 640
    assert await router.metric("adp_loop_lag_seconds_sum", process="worker-7") == 5
    await until(lambda: router.metric("adp_loop_lag_seconds_count", process="owner"))


async def test_a_blocked_loop_shows_as_lag():
    lags_s = []
    watcher = asyncio.create_task(watch_lag(lags_s.append))
    await asyncio.sleep(0)
    time.sleep(0.35)  # noqa: ASYNC251 - the fault that is to be seen
    await until(lambda: lags_s)
    watcher.cancel()
    assert lags_s[0] >= 0.1
