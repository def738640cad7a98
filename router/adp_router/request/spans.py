"""One request as OpenTelemetry spans. This is imported only where tracing is on.

The request and its calls have spans while they last, as an engine has to be told its parent. Those of the other
phases are made afterwards, from their times. No attribute is taken from the request's body.
"""

import re
import time
from collections.abc import Callable, Mapping

from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from adp_policies.legs import Leg
from adp_router.messages.placement import RankLease
from adp_router.messages.record import is_failure
from adp_router.messages.results import Outcome, Result
from adp_router.prompts.apis import Api
from adp_router.request.context import RequestContext
from adp_router.request.headers import values_of

_W3C = TraceContextTextMapPropagator()
_PARENT_LINE = re.compile(rb"^traceparent:[^\n]*\n", re.IGNORECASE | re.MULTILINE)
_OPERATIONS: dict[Api | None, str] = {
    Api.CHAT: "chat",
    Api.RESPONSES: "chat",
    Api.MESSAGES: "chat",
    Api.COMPLETIONS: "text_completion",
    Api.EMBEDDINGS: "embeddings",
}
_USAGE = {"prompt": "input_tokens", "cached": "cache_read.input_tokens", "output": "output_tokens"}

_Attributes = Mapping[str, str | int | float | list[str] | None]


class Tracing:
    def __init__(self, provider: TracerProvider, clock: Callable[[], float]) -> None:
        self.provider = provider
        self.tracer = provider.get_tracer("adp_router")
        self.clock = clock

    def begin(self, context: RequestContext, method: str) -> "RequestSpans":
        return RequestSpans(self, context, method)


class RequestSpans:
    def __init__(self, tracing: Tracing, context: RequestContext, method: str) -> None:
        self._tracer, self._clock, self._context = tracing.tracer, tracing.clock, context
        self._epoch_ns = time.time_ns() - int(self._clock() * 1e9)
        self._phase: str | None = "receive"
        """That which is under way. None from the first attempt on."""
        self._since_s = context.record.arrived_s
        route, parents = context.record.route, values_of(context.raw_headers, b"traceparent")
        # The client's tracestate is its own text, so it only passes through.
        parent = _W3C.extract({"traceparent": parents[0].decode("latin-1")} if len(parents) == 1 else {}, Context())
        named = {"http.request.method": method, "http.route": route}
        self._root = self._tracer.start_span(
            f"{method} {route}", parent, SpanKind.SERVER, named, start_time=self._ns(self._since_s)
        )
        self._within = set_span_in_context(self._root, Context())

    def received(self) -> None:
        self._end_phase("receive", self._clock())
        self._phase = "read"

    def placed(self) -> None:
        """An attempt begins. Its place phase began where the reading or the last call ended."""
        record = self._context.record
        if self._phase is not None and record.read_s is not None:
            self._end_phase("read", record.arrived_s + record.read_s)
        self._end_phase("place", self._clock())
        self._phase = None

    def begin_call(self, lease: RankLease, headers: bytes) -> tuple[Span, bytes]:
        """Gives the call's span, and its headers with that span as their parent."""
        span = self._root
        if span.is_recording():
            attributes: _Attributes = {
                "adp.rank": lease.rank_id,
                "adp.attempt": self._context.record.attempts,
                "adp.matched_tokens": lease.matched_tokens,
                "adp.held_s": lease.held_s,
            }
            name = lease.leg.value if lease.leg in (Leg.PREFILL, Leg.DECODE) else "send"
            span = self._tracer.start_span(name, self._within, SpanKind.CLIENT, start_time=self._ns(self._clock()))
            _describe(span, attributes)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, set_span_in_context(span, Context()))
        return span, _PARENT_LINE.sub(b"", headers) + b"traceparent: %b\r\n" % carrier["traceparent"].encode()

    def end_call(self, span: Span, outcome: Outcome | None, status: int) -> None:
        if span is not self._root:
            result = Result.CLIENT_LEFT if outcome is None else outcome.result
            has_failed = result not in (Result.SERVED, Result.CLIENT_LEFT)
            _describe(span, {"adp.result": result.value, "http.response.status_code": status or None})
            self._end(span, result.value if has_failed else None)
            self._since_s = self._clock()

    def end(self, status: int) -> None:
        root, record = self._root, self._context.record
        if not root.is_recording():
            return
        if self._phase is not None and record.read_s is not None:  # it never got a rank
            self.placed()
        elif self._phase is not None:
            self._end_phase(self._phase, self._clock())
        if record.ttft_s is not None:
            root.add_event("first_token", timestamp=self._ns(record.arrived_s + record.ttft_s))
        attributes: _Attributes = {
            "http.response.status_code": status,
            "gen_ai.operation.name": _OPERATIONS.get(self._context.api),
            "gen_ai.request.model": record.pool or None,
            "gen_ai.response.time_to_first_chunk": record.ttft_s,
            "adp.request_id": record.id,
            "adp.tenant": record.tenant,
            "adp.ended_by": record.ended_by,
            "adp.fallback": record.fallback,
        }
        _describe(root, attributes)
        if (bill := record.bill()) is not None:
            _describe(root, {f"gen_ai.usage.{_USAGE[kind]}": tokens for kind, tokens in bill.tokens.items()})
            _describe(root, {"adp.estimated": list(bill.estimated) or None})
        cause = record.error or (str(status) if status >= 500 else record.ended_by)
        self._end(root, cause if is_failure(status, record.ended_by) else None)

    def _end_phase(self, name: str, at_s: float) -> None:
        if self._root.is_recording():
            self._tracer.start_span(name, self._within, start_time=self._ns(self._since_s)).end(self._ns(at_s))
        self._since_s = at_s

    def _end(self, span: Span, error: str | None) -> None:
        if error is not None:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        span.end(self._ns(self._clock()))

    def _ns(self, at_s: float) -> int:
        return self._epoch_ns + int(at_s * 1e9)


def _describe(span: Span, attributes: _Attributes) -> None:
    span.set_attributes({key: value for key, value in attributes.items() if value is not None})
