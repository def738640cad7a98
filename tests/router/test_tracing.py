"""Spans, from the real SDK and exporters to a collector on loopback."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import asynccontextmanager
from itertools import pairwise

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from tests.support.gateway import completion, picking
from tests.support.processes import serving
from tests.support.routers import CHAT, configuration, running, through
from tests.support.split_pools import answered, each_protocol, last_line, split
from tests.support.split_replies import streamed
from tests.support.stubs import SSE, Stub, never
from tests.support.waiting import PATIENCE_S, until

TRACE, CLIENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = {"traceparent": f"00-{TRACE}-{CLIENT}-01"}
ROOT = "POST /v1/completions"
ERROR = 2


class Collector:
    def __init__(self):
        self.spans, self.services, self.heard = [], set(), b""

    async def Export(self, request, context=None):  # noqa: N802 - gRPC's name
        self.heard += request.SerializeToString()
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    async def take(self, request):
        await self.Export(otlp.ExportTraceServiceRequest.FromString(request["body"]))
        return web.Response(content_type="application/x-protobuf")

    async def roots(self, count=1):
        """A request's own span is its last."""
        await until(lambda: sum(span.name.startswith("POST") for span in self.spans) >= count)
        return sorted((span for span in self.spans if span.name.startswith("POST")), key=_start)

    def children(self, parent):
        return sorted((span for span in self.spans if span.parent_span_id == parent.span_id), key=_start)


def _start(span):
    return span.start_time_unix_nano


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


def names(spans):
    return [span.name for span in spans]


def parent_of(seen):
    (header,) = seen.headers.getall("traceparent")
    return header.split("-")[2]


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
async def collector(monkeypatch):
    collector = Collector()
    async with Stub(routes={"/v1/traces": collector.take}) as stub:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", stub.url)
        yield collector


async def test_the_phases_continue_the_clients_trace_and_hold_no_secret(collector):
    async def reply(request):
        return web.Response(body=b"".join(streamed(CHAT, "secret-reply", 16, with_usage=True)), headers=SSE)

    tenants = {"secret": "s" * 32, "keys": [{"name": "acme", "api_key": "secret-key"}]}
    headers = PARENT | {"authorization": "Bearer secret-key", "tracestate": "a=secret", "x-request-id": "secret-id"}
    body = {"model": "secret-model", "messages": [{"role": "user", "content": "secret"}], "cache_salt": "secret-salt"}
    async with Stub(reply) as engine, running(engine.url, tenants=tenants) as router:
        answer = await router.post(body | {"stream": True}, f"{CHAT}?secret", headers)
        (root,) = await collector.roots()
    phases = collector.children(root)
    assert (root.name, root.trace_id.hex(), root.parent_span_id.hex()) == (f"POST {CHAT}", TRACE, CLIENT)
    assert names(phases) == ["receive", "read", "place", "send"]
    times = [at for span in phases for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert all(one <= later for one, later in pairwise([_start(root), *times, root.end_time_unix_nano]))
    assert times[-2] < root.events[0].time_unix_nano < times[-1]
    (seen,) = engine.seen
    assert (parent_of(seen), seen.headers["tracestate"]) == (phases[-1].span_id.hex(), "a=secret")
    assert {
        "adp.request_id": answer.headers["x-request-id"],
        "adp.tenant": "acme",
        "gen_ai.operation.name": "chat",
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.cache_read.input_tokens": 16,
        "gen_ai.usage.output_tokens": 2,
        "http.response.status_code": 200,
    }.items() <= attributes(root).items()
    assert collector.services == {"adp-router"}
    assert b"secret" not in collector.heard
    assert seen.json["cache_salt"].encode() not in collector.heard


async def test_the_picker_has_the_same_spans_and_names_the_engines_parent(collector):
    async with Stub() as engine, picking(engine.url) as (_, gateway):
        stream = gateway.stream()
        pick = await stream.ask(completion(), PARENT)
        await stream.reply({})
        (root,) = await collector.roots()
    phases = collector.children(root)
    assert (root.trace_id.hex(), names(phases)) == (TRACE, ["receive", "read", "place", "send"])
    assert pick.headers["traceparent"] == f"00-{TRACE}-{phases[-1].span_id.hex()}-01"


async def test_each_attempt_has_its_spans_and_only_the_failed_one_an_error(collector):
    async def fail_at_first(request):
        return web.json_response({}, status=500 if len(engine.seen) == 1 else 200)

    async with Stub(fail_at_first) as engine, running({"url": engine.url, "ranks": 2}) as router:
        await router.complete("rivers", {"traceparent": "no trace \xe9"})
        (root,) = await collector.roots()
    phases = collector.children(root)
    assert names(phases) == ["receive", "read", "place", "send", "place", "send"]
    assert [(attributes(span)["adp.result"], span.status.code) for span in phases[3::2]] == [
        ("error", ERROR),
        ("served", 0),
    ]
    assert [*map(parent_of, engine.seen)] == [span.span_id.hex() for span in phases[3::2]]
    assert (root.parent_span_id, root.status.code) == (b"", 0)


async def test_a_refused_request_ends_in_the_phase_that_refused_it(collector):
    async with Stub(routes={"/health": never}) as engine, running(engine.url, wait=False) as router:
        assert [(await router.post(body)).status for body in (b"{", {"prompt": "rivers"})] == [400, 503]
        unread, unplaced = await collector.roots(2)
    assert (names(collector.children(unread)), unread.status.code) == (["receive", "read"], 0)
    assert names(collector.children(unplaced)) == ["receive", "read", "place"]
    assert (unplaced.status.code, attributes(unplaced)["error.type"]) == (ERROR, "no_healthy_rank")


async def test_a_client_that_leaves_ends_the_spans_with_no_error(collector):
    async with Stub(never) as engine, running(engine.url) as router:
        asking = asyncio.create_task(router.complete("rivers"))
        await until(lambda: engine.seen)
        asking.cancel()
        (root,) = await collector.roots()
    assert (attributes(root)["adp.ended_by"], root.status.code) == ("client", 0)
    assert attributes(collector.children(root)[-1])["adp.result"] == "client_left"


async def test_a_sidecars_spans_are_between_its_fronts_and_the_engines(collector):
    async with Stub() as engine, running(engine.url) as sidecar, running(through(sidecar)) as front:
        await front.complete("rivers", PARENT)
        of_front, of_sidecar = await collector.roots(2)
    assert of_sidecar.parent_span_id == collector.children(of_front)[-1].span_id
    assert parent_of(engine.seen[0]) == collector.children(of_sidecar)[-1].span_id.hex()
    assert ["gen_ai.usage.input_tokens" in attributes(span) for span in (of_front, of_sidecar)] == [True, False]


@each_protocol
async def test_each_leg_of_a_pair_is_the_parent_of_its_sidecars_spans(collector, protocol):
    async with split(protocol, sidecars="told") as (front, _):
        await answered(front)
        root, *of_sidecars = await collector.roots(3)
        await until(lambda: len(collector.children(root)) == 5)
    legs = collector.children(root)[3:]
    assert sorted(names(legs)) == ["decode", "prefill"]
    assert {span.parent_span_id for span in of_sidecars} == {span.span_id for span in legs}


@pytest.mark.parametrize(("sampler", "flags"), [("parentbased_always_on", "00"), ("always_off", "01")])
async def test_what_is_not_sampled_has_no_spans_and_the_engine_is_told(collector, monkeypatch, sampler, flags):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    async with Stub() as engine, running(engine.url) as router:
        await router.complete("rivers", {"traceparent": f"00-{TRACE}-{CLIENT}-{flags}"})
        await last_line(router)
    _, trace, _, told = engine.seen[0].headers["traceparent"].split("-")
    assert (trace, told, collector.spans) == (TRACE, "00", [])


@asynccontextmanager
async def by_grpc(collector):
    server = grpc.aio.server()
    add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await server.stop(None)


@pytest.mark.slow
async def test_workers_send_by_grpc_what_is_left_as_they_stop(tmp_path):
    async with by_grpc(collector := Collector()) as url, Stub() as engine:
        variables = {"EXPORTER_OTLP_ENDPOINT": url, "EXPORTER_OTLP_PROTOCOL": "grpc", "SERVICE_NAME": "front"}
        env = os.environ | {
            f"OTEL_{name}": text for name, text in (variables | {"BSP_SCHEDULE_DELAY": "600000"}).items()
        }
        async with serving(tmp_path, configuration(engine.url, workers=2), env=env) as router:
            await asyncio.gather(*(router.complete("rivers") for _ in range(16)))
            router.process.send_signal(signal.SIGTERM)
            assert await router.process.wait() == 0
    assert (names(collector.spans).count(ROOT), collector.services) == (16, {"front"})


@pytest.mark.slow
async def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_exit(tmp_path):
    async with Stub(never) as hanging, Stub() as engine:
        variables = {"EXPORTER_OTLP_ENDPOINT": hanging.url, "EXPORTER_OTLP_TIMEOUT": "600"}
        variables |= {"BSP_MAX_QUEUE_SIZE": "8", "BSP_MAX_EXPORT_BATCH_SIZE": "4"}
        env = os.environ | {f"OTEL_{name}": text for name, text in variables.items()}
        async with serving(tmp_path, configuration(engine.url), env=env) as router:
            await router.complete("rivers")
            await until(lambda: hanging.active)
            assert {(await router.complete("rivers")).status for _ in range(50)} == {200}
            router.process.send_signal(signal.SIGTERM)
            assert await asyncio.wait_for(router.process.wait(), PATIENCE_S / 2) == 0  # the SDK alone waits 30 s
    assert 1 <= sum("dropping" in message for message in router.messages) < 5


@pytest.mark.slow
@pytest.mark.parametrize("variables", [{}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_SDK_DISABLED": "true"}], ids=str)
async def test_while_it_is_off_the_sdk_is_not_imported(tmp_path, variables):
    async with Stub() as engine:
        env = os.environ | variables | {"PYTHONPROFILEIMPORTTIME": "1"}
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": engine.url} if variables else {}
        async with serving(tmp_path, configuration(engine.url), env=env) as router:
            await router.complete("rivers", PARENT)
    imported = "".join(router.messages)
    assert ("adp_router.telemetry.tracing" in imported, "opentelemetry" in imported) == (True, False)
    assert parent_of(engine.seen[0]) == CLIENT


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        (None, None, "pip install 'adp-router[otel]'"),
        ("OTEL_TRACES_EXPORTER", "pigeon", "names pigeon; choose from console, "),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "choose http/protobuf or grpc"),
    ],
)
async def test_a_router_that_cannot_send_spans_says_why_and_serves(
    collector, monkeypatch, caplog, variable, value, said
):
    if variable is None:
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    else:
        monkeypatch.setenv(variable, value)
    async with Stub() as engine, running(engine.url) as router:
        assert (await router.complete("rivers")).status == 200
    (error,) = (record.getMessage() for record in caplog.records if record.levelno == logging.ERROR)
    assert said in error
