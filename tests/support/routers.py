"""A real router in the test's own event loop, spoken to over sockets."""

import json
import time
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.server import Router
from tests.support.waiting import PATIENCE_S, until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_BASE = {
    "listen": "127.0.0.1:0",
    "admin": {"listen": "127.0.0.1:0"},
    "health": {"interval": "50ms", "load_interval": "50ms"},
    "limits": {"mirror_memory": "16MiB"},
}


def configuration(*endpoints, pool=None, **top):
    """One pool of `endpoints` (mappings or URLs, named a, b, ...), unless `pools` is given. Sections are merged."""
    named = [
        {"name": chr(ord("a") + at), **({"url": endpoint} if isinstance(endpoint, str) else endpoint)}
        for at, endpoint in enumerate(endpoints)
    ]
    data = {**_BASE, "pools": [{"probe_timeout": "10s", "endpoints": named, **(pool or {})}]}
    for key, value in top.items():
        data[key] = data[key] | value if isinstance(data.get(key), dict) else value
    return data


def load(data):
    return load_config(Document("router.yaml", data, Path.cwd()))


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def rank(self):
        return self.headers["x-adp-rank"]

    @property
    def matched(self):
        return int(self.headers["x-adp-matched-tokens"])

    @property
    def cached(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]

    @property
    def error_code(self):
        return self.json["error"]["code"]


class Client:
    """Calls a router, in this process or another."""

    def __init__(self, url, admin_url, session, admin_token=None):
        self.url, self.admin_url, self.session = url, admin_url, session
        self._admin_headers = {"authorization": f"Bearer {admin_token}"} if admin_token else {}

    async def call(self, method, url, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", **(headers or {})}
        async with self.session.request(method, url, data=data, headers=headers) as response:
            return Reply(response.status, response.headers, await response.read())

    async def post(self, body, route=None, headers=None):
        """A body with `messages` goes to the chat route, and any other to completions."""
        route = route or (CHAT if isinstance(body, dict) and "messages" in body else COMPLETIONS)
        return await self.call("POST", self.url + route, body, headers)

    async def complete(self, prompt, headers=None, **fields):
        return await self.post({"model": "emulated", "prompt": prompt, "max_tokens": 1, **fields}, headers=headers)

    async def admin(self, route, body=None, headers=None, method=None):
        method = method or ("GET" if body is None else "POST")
        return await self.call(
            method, self.admin_url + route, body, self._admin_headers if headers is None else headers
        )

    async def put(self, endpoint, url, **keys):
        return await self.admin(f"/v1/endpoints/{endpoint}", {"url": url, **keys}, method="PUT")

    async def remove(self, name):
        return await self.admin(f"/v1/endpoints/{name}", method="DELETE")

    async def endpoints(self, field="state"):
        return {one["name"]: one[field] for one in (await self.admin("/v1/endpoints")).json["endpoints"]}

    async def broadcast(self, what, body=None, **keys):
        """`what` is a path or an action."""
        return await self.admin("/v1/broadcast", {"path" if "/" in what else "action": what, "body": body, **keys})

    async def ranks(self):
        return {rank["id"]: rank for rank in (await self.admin("/v1/ranks")).json["ranks"]}

    async def active(self):
        return [rank["active_requests"] for rank in (await self.ranks()).values()]

    async def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        lines = (await self.admin("/metrics")).body.decode().split("\n")
        families = text_string_to_metric_families("\n".join(line for line in lines if line.startswith(name)))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def is_healthy(self):
        ranks = (await self.ranks()).values()
        return bool(ranks) and all(rank["healthy"] for rank in ranks)

    async def is_idle(self):
        names = ("active_requests", "active_tokens", "queued_prefill_tokens", "context_tokens")
        is_busy = any(rank[name] for rank in (await self.ranks()).values() for name in names)
        return not is_busy and not await self.metric("adp_waiting_requests")


class Lines(list):
    """Stands in for the request log's writer."""

    dropped = 0
    write = list.append


def open_session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=2 * PATIENCE_S)
    )


@asynccontextmanager
async def running(*endpoints, clock=time.monotonic, wait=True, **settings):
    """Gives a `Client`, with the `Router` as `.router` and its request log as `.lines`, once all ranks are healthy."""
    config, lines = load(configuration(*endpoints, **settings)), Lines()
    async with Router(config, lines, clock) as router, open_session() as session:
        client = Client(router.url, router.admin_url, session, next(iter(config.admin.tokens.admin), None))
        client.router, client.lines = router, lines
        if wait:
            await until(client.is_healthy)
        yield client


def through(sidecar, **cache):
    """A front's endpoint for a running sidecar."""
    return {"url": sidecar.url, "engine": "adp-router", "cache": {"url": sidecar.admin_url, **cache}}


def ids(length, start=1):
    """A prompt of token ids. Another `start` gives one with another first block."""
    return [start % 250 + 1, start // 250 % 250 + 1, *((at * 7) % 250 + 1 for at in range(length - 2))]
