"""A request's phases over a transport that is not HTTP."""

import json
import time

from adp_router.messages.record import RequestRecord
from adp_router.messages.results import Outcome, Result, Usage
from adp_router.prompts.apis import Api
from adp_router.request import phases
from adp_router.request.context import RequestContext
from tests.support.routers import ids, running
from tests.support.stubs import Stub

TENANTS = {"secret": "a-long-secret", "keys": [{"name": "acme", "api_key": "acme-key"}]}


class Scripted:
    def __init__(self, context, *outcomes):
        self.context, self.outcomes, self.sent = context, list(outcomes), []

    async def receive(self):
        return json.dumps({"model": "m", "prompt": ids(100)}).encode()

    async def send(self, placement):
        self.sent.append(([lease.rank_id for lease in placement.leases], json.loads(self.context.body)))
        self.context.outcome = self.outcomes.pop(0)

    def conclude(self):
        self.sent.append("concluded")


async def test_a_request_is_identified_salted_placed_and_retried_with_no_http():
    async with Stub() as a, Stub() as b, running(a.url, b.url, tenants=TENANTS) as router:
        record, scheduler = RequestRecord("id", Api.COMPLETIONS.value, 0.0), router.router.scheduler
        context = RequestContext(record, Api.COMPLETIONS, record.route, [(b"X-Api-Key", b"acme-key")])
        transport = Scripted(context, Outcome(Result.UNAVAILABLE), Outcome(Result.SERVED, Usage()))
        await phases.serve(context, transport, router.router.http_worker.reception.intake, scheduler, time.monotonic)
        scheduler.finish(context.key, record)
        assert await router.is_idle()
    (first, body), (second, _), end = transport.sent
    assert (sorted(first + second), len(body["cache_salt"]), end) == (["a/0", "b/0"], 64, "concluded")
    assert (router.lines[0]["tenant"], router.lines[0]["rank"], a.seen, b.seen) == ("acme", second[0], [], [])
