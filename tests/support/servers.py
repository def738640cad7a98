"""A stub with the rest of an engine's HTTP server: stored responses, CORS, and an answer on every other route."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from tests.support.routers import running, through
from tests.support.stubs import SSE, Seen, Stub

PAGE = "https://app.example"
RESPONSES = "/v1/responses"
TENANTS = {"secret": "a-long-secret", "keys": [{"name": name, "api_key": f"{name}-key"} for name in ("acme", "zeta")]}
ACME, ZETA = {"x-api-key": "acme-key"}, {"x-api-key": "zeta-key"}
_OF_MONITORS = ("/metrics", "/kv_event_sources", "/is_sleeping", "/server_info", "/get_server_info", "/v1/loads")


class Server(Stub):
    """`seen` has the requests of every method, and `stored` its responses."""

    def __init__(self, name="a", model="one", origin=PAGE, version="0.32.0"):
        models = {"data": [{"id": model, "object": "model", "max_model_len": 8}]}
        super().__init__(routes={"/v1/models": models, "/version": {"version": version}})
        self.name, self.model, self.origin, self.stored = name, model, origin, {}

    async def _handle(self, request):
        request["body"] = await request.content.read()
        if request.path in _OF_MONITORS:
            return web.Response(status=404)
        if request.path in self.routes and request.method != "OPTIONS":
            reply = await super()._handle(request)
        else:
            self.seen.append(Seen(request.raw_path, request.headers, request["body"]))
            reply = self._reply_to(request)
        if request.headers.get("origin") == self.origin:
            reply.headers["access-control-allow-origin"] = self.origin
            reply.headers["access-control-allow-credentials"] = "true"
        return reply

    def _reply_to(self, request):
        if request.method == "OPTIONS":
            granted = {"access-control-allow-headers": request.headers.get("access-control-request-headers", "")}
            return web.Response(status=200 if request.headers["origin"] == self.origin else 400, headers=granted)
        if request.path == RESPONSES:
            asked, name = json.loads(request["body"]), f"resp_{self.name}{len(self.stored)}"
            kept = {key: asked.get(key) for key in ("metadata", "previous_response_id")}
            self.stored[name] = {"id": name, **kept, "status": "queued", "input": asked.get("input")}
            return web.json_response(self.stored[name])
        if request.path.startswith(f"{RESPONSES}/resp_"):
            return self._of_stored(request, *request.path.split("/")[3:])
        return web.json_response({"served_by": self.name})

    def _of_stored(self, request, name, action=None):
        if (response := self.stored.get(name)) is None:
            return web.json_response({"error": {"code": "not_here"}}, status=404)
        if action == "input_items":
            return web.json_response({"data": response["input"]})
        if action == "cancel" and response["status"] == "cancelled":
            return web.json_response({"error": {"code": "too_late"}}, status=400)
        if action == "cancel":
            response["status"] = "cancelled"
        if request.method == "DELETE":
            del self.stored[name]
        response = response | {"usage": {"input_tokens": 7, "output_tokens": 9}}
        if request.query.get("stream") != "true":
            return web.json_response(response)
        events = [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": {"id": "msg_1"}},
            {"type": "response.completed", "response": response},
        ][int(request.query.get("starting_after", -1)) + 1 :]
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events), headers=SSE)


def pools_of(*servers, **keys):
    """One for each of their models. `keys` go into the first."""
    pools = {}
    for server in servers:
        pool = pools.setdefault(server.model, {"model": server.model, "policy": "round-robin", "endpoints": []})
        pool["endpoints"].append({"name": server.name, "url": server.url})
    first, *others = pools.values()
    return [first | keys, *others]


@asynccontextmanager
async def fronting(pools, way="direct", **settings):
    """A router of these pools, or a front before one sidecar of them all. A stranger is a front that is no peer."""
    async with AsyncExitStack() as stack:
        if way != "direct":
            plain = [{key: value for key, value in pool.items() if key != "aliases"} for pool in pools]
            sidecar = await stack.enter_async_context(running(pools=plain))
            endpoint = through(sidecar)
            if way == "stranger":
                endpoint["cache"] = {"source": "learned"}
            pools = [
                pool | {"probe_timeout": "10s", "endpoints": [endpoint | {"name": pool["model"]}]} for pool in pools
            ]
        yield await stack.enter_async_context(running(pools=pools, **settings))
