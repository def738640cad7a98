"""The routes that say where a request went, or would go, and why."""

import time

from aiohttp import web
from msgspec.structs import replace

from adp_policies.legs import Leg
from adp_router.dispatch.pairs import decode_leg
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.observe.decisions import Attempt, Decision, reason_for
from adp_router.observe.expired import SHORT_ID, Remains
from adp_router.observe.inputs import read_inputs
from adp_router.prompts.apis import Api
from adp_router.proxy.http import read_body
from adp_router.proxy.replies import json_reply
from adp_router.request import bodies
from adp_router.request.context import RequestContext
from adp_router.request.headers import bearer_token, is_among, sort_headers
from adp_router.request.intake import Intake
from adp_router.request.tenants import Origin, Tenant
from adp_router.scheduler.scheduler import Scheduler
from adp_router.telemetry.logs import clip

_LISTED, _MAX_LISTED = 50, 500
_API_OF_FIELD = {"messages": Api.CHAT, "prompt": Api.COMPLETIONS, "input": Api.RESPONSES}


class ExplanationRoutes:
    intake: Intake

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    async def explain(self, request: web.BaseRequest) -> web.StreamResponse:
        """The body takes the way of a real one as far as the choice, so that the two cannot disagree."""
        intake = self.intake
        tenant = _tenant(request, intake)
        body = await read_body(request, intake.config.limits.body, intake.config.timeouts.client)
        api = _api(request.query.get("route"), body)
        context = RequestContext(RequestRecord("", api.value, 0.0), api, "", request.raw_headers, body=body)
        context.headers = sort_headers(request.raw_headers)
        if tenant is not None:
            intake.confine(context, tenant)
        await intake.read(context)
        decision = await self._preview(context.wanted)
        decision.fallback = context.record.fallback
        return json_reply(decision.describe())

    async def recent(self, request: web.BaseRequest) -> web.StreamResponse:
        limit = request.query.get("limit", str(_LISTED))
        if not (limit.isascii() and limit.isdecimal() and len(limit) < 10 and 0 < int(limit) <= _MAX_LISTED):
            raise RefusedError(400, "invalid_limit", f"The limit is a whole number from 1 to {_MAX_LISTED}.")
        return json_reply(
            {"decisions": [one.summary() for one in self._scheduler.telemetry.decisions.recent(int(limit))]}
        )

    async def decision(self, request: web.BaseRequest) -> web.StreamResponse:
        decisions, wanted = self._scheduler.telemetry.decisions, request.path.removeprefix("/v1/decisions/")
        if (decision := decisions.find(wanted)) is not None:
            return json_reply(decision.describe())
        if (remains := decisions.expired.find(wanted)) is not None:
            raise RefusedError(404, "expired_decision", _expiry(remains))
        message = (
            f"No recent request has this id. Give the x-request-id of a reply from this router, its first {SHORT_ID} "
            "characters, or the client's own id of a request that has ended. Older requests are only in the log, "
            "as are those that no policy places, such as a count of tokens."
        )
        raise RefusedError(404, "unknown_decision", message)

    async def _preview(self, wanted: PlacementRequest) -> Decision:
        pool, job = self._scheduler.prepare(wanted)
        arm = None if pool.trial is None else pool.trial.preview(wanted, job, pool.unix_s)
        job.arm = arm or job.arm
        if pool.prober.targets:
            job.report = (await pool.prober.probe(job.prompt, pool.dispatcher.shortlist(job)))[1]
        if not pool.fleet.ranks:
            raise RefusedError(503, "no_healthy_rank", "The pool has no ranks.")
        verdict, report = pool.dispatcher.explain(job, job.arrived_s), pool.dispatcher.report_for(job)
        unanswered, shortlist, age_s = (None, None, None) if report is None else (report.unanswered, job.shortlist, 0.0)
        why, inputs = reason_for(pool.fleet, verdict, job), read_inputs(pool.fleet, pool.feeds)
        attempt = Attempt(verdict, why, inputs, time.monotonic(), unanswered, shortlist, age_s, job.trust)
        decision = Decision(None, wanted.pool, wanted.tenant, time.time(), [attempt], prompt_tokens=job.prompt.length)
        decision.arm = arm
        attempt.shadow = None if pool.shadow is None else pool.shadow.preview(verdict, job.arrived_s)
        if verdict.rank is not None:
            decision.matched_tokens = int(verdict.request.matched_tokens[verdict.rank])
        attempt.note_leg(pool.fleet, job)
        if job.leg is Leg.PREFILL and job.may_pair and verdict.rank is not None:
            decode = decode_leg(job, streams=wanted.streams)
            verdict = pool.dispatcher.explain(decode, job.arrived_s)
            why = reason_for(pool.fleet, verdict, decode)
            decision.attempts = [replace(attempt, verdict=verdict, why=why, shadow=None, prefill=attempt)]
            decision.attempts[0].note_leg(pool.fleet, decode)
        return decision


def _expiry(remains: Remains) -> str:
    facts = [
        f"came {max(time.time() - remains.unix_s, 0):.0f} s ago",
        f"went to {remains.rank}" if remains.rank else "reached no rank",
        None if remains.ttft_s is None else f"had its first token after {remains.ttft_s:.3f} s",
        None if remains.status is None else f"ended with status {remains.status}",
    ]
    return (
        f"The decision for request {remains.request_id} has expired, as newer ones needed its room. "
        f"The request {', '.join(filter(None, facts))}. Its log line has more."
    )


def _api(route: str | None, body: bytes) -> Api:
    if route is not None:
        try:
            return Api(route)
        except ValueError:
            routes = ", ".join(api.value for api in Api)
            raise RefusedError(400, "unknown_route", f"The route is one of {routes}.") from None
    fields = bodies.parse(body)
    for field, api in _API_OF_FIELD.items():
        if isinstance(fields, dict) and field in fields:
            return api
    raise RefusedError(400, "no_prompt", "The body has no messages, prompt or input. Send one as a client would.")


def _tenant(request: web.BaseRequest, intake: Intake) -> Tenant | None:
    """The caller holds an admin token, so its word for a tenant's name is taken without the gateway's proof."""
    name, settings = request.query.get("tenant"), intake.config.tenants
    if intake.tenants is None or settings is None:
        if name is not None:
            raise RefusedError(400, "unknown_tenant", "The configuration has no tenants.")
        return None
    if name is None:
        token = bearer_token(request.raw_headers)
        if "x-api-key" in request.headers or (token and not is_among(token, intake.config.admin.tokens.admin)):
            return intake.tenants.identify(request.raw_headers, Origin(request.remote))
        name = None if settings.gateway is None else request.headers.get(settings.gateway.header)
    if name is None:
        return None
    if not name or name != clip(name) or (settings.gateway is None and all(name != one.name for one in settings.keys)):
        raise RefusedError(404, "unknown_tenant", "There is no such tenant.")
    return intake.tenants.named(name)
