"""Requests through a front and three sidecars, while one thing after another goes wrong."""

import asyncio
import signal
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from random import Random
from typing import Any

import aiohttp
import orjson

from .replicas import HEALTH, Replica
from .stage import Findings, Router, Stage, listed

_REQUESTS = 20_000
_CLIENTS = 32
_HANG_UP_SHARE = 0.05
_PAUSE_S = 0.1
_KEY = "key-of-acme"


async def chaos(stage: Stage) -> Findings:
    replicas = [Replica(stage, name, replays=name != "c") for name in "abc"]
    await asyncio.gather(*(replica.start() for replica in replicas))
    front = Router(stage, "front", _config(stage, replicas, "default"))
    await front.start()
    faults: Counter[str] = Counter()
    outcomes: dict[str, str] = {}
    numbers = iter(range(int(_REQUESTS * stage.scale)))
    traffic = asyncio.gather(*(_client(stage, front.url, numbers, outcomes) for _ in range(_CLIENTS)))
    await _cause_faults(stage, front, replicas, faults, traffic)
    await traffic
    await asyncio.sleep(1)

    routers = [front, *(replica.sidecar for replica in replicas)]
    load = sum([await router.leftover_load() for router in routers])
    retries = await front.counts("adp_retries_total", "reason")
    denied = (await front.counts("adp_retries_denied_total", "pool")).total()
    reloads = await front.counts("adp_reloads_total", "outcome")
    await front.kill(signal.SIGTERM)
    logged = Counter(orjson.loads(line)["client_request_id"] for line in front.output.read_bytes().splitlines())
    once = all(logged[name] == 1 or (outcome == "hung up" and not logged[name]) for name, outcome in outcomes.items())
    counts = Counter(outcomes.values())
    failed = counts.total() - counts["complete"] - counts["hung up"] - counts["cut with an error event"]
    tracebacks = sum(router.messages.read_text().count("Traceback") for router in routers)
    return [
        (f"Faults: {listed(faults)}; {sum(replica.dropped for replica in replicas):,} event batches dropped", True),
        (f"Reloads: {listed(reloads)}", True),
        (f"{counts.total():,} requests: {listed(counts)}", failed <= denied),
        (f"Retries: {listed(retries)}; {denied} denied by the budget", True),
        ("Each request has exactly one line in the log", once),
        (f"Load left on the front and the sidecars: {load}", not load),
        (f"Tracebacks in their logs: {tracebacks}", not tracebacks),
    ]


def _config(stage: Stage, replicas: list[Replica], policy: str) -> dict[str, Any]:
    endpoints = [replica.endpoint for replica in replicas]
    pool = {"model": "emulated", "tokenizer": str(stage.folder / "tokenizer"), "policy": policy, "endpoints": endpoints}
    tenants = {"secret": "for-this-run", "keys": [{"name": "acme", "api_key": _KEY}]}
    return {"health": HEALTH, "tenants": tenants, "pools": [pool]}


async def _client(stage: Stage, url: str, numbers: Iterator[int], outcomes: dict[str, str]) -> None:
    for number in numbers:
        rng = Random(f"{stage.seed} {number}")
        prompt = f"Chat {rng.randrange(300)}. " * 40 + f"Turn {number}."
        body = {"model": "emulated", "prompt": prompt, "max_tokens": 12, "stream": rng.random() < 0.5}
        try:
            async with asyncio.timeout(rng.uniform(0, 0.04) if rng.random() < _HANG_UP_SHARE else None) as patience:
                outcome = await _send(stage.session, url, body, str(number))
        except TimeoutError:
            outcome = "hung up" if patience.expired() else "unanswered"
        outcomes[str(number)] = outcome
        await asyncio.sleep(rng.uniform(0, 2 * _PAUSE_S))


async def _send(session: aiohttp.ClientSession, url: str, body: dict[str, Any], name: str) -> str:
    received, headers = b"", {"x-api-key": _KEY, "x-request-id": name}
    try:
        async with session.post(f"{url}/v1/completions", json=body, headers=headers) as reply:
            async for piece in reply.content.iter_any():
                received += piece
    except aiohttp.ClientError as error:
        is_cut = isinstance(error, aiohttp.ClientPayloadError) and body["stream"]
        return "cut with an error event" if is_cut else type(error).__name__
    if reply.status != 200:
        return f"status {reply.status}"
    is_whole = received.count(b"data: [DONE]") == 1 if body["stream"] else b'"usage"' in received
    return "complete" if is_whole else "ended as if whole"


async def _cause_faults(
    stage: Stage, front: Router, replicas: list[Replica], faults: Counter[str], traffic: "asyncio.Future[Any]"
) -> None:
    """One replica is harmed at a time, so every request has a healthy one to go to."""

    async def engine_killed(replica: Replica) -> None:
        await replica.engine.kill()
        await replica.engine.start()

    async def engine_frozen(replica: Replica) -> None:
        replica.engine.process.suspend()
        await asyncio.sleep(5)
        replica.engine.process.resume()

    async def sidecar_killed(replica: Replica) -> None:
        await replica.sidecar.kill()
        await replica.sidecar.start()

    async def sidecar_restarted(replica: Replica) -> None:
        await replica.sidecar.kill(signal.SIGTERM)
        await replica.sidecar.start()

    async def probe_stalled(replica: Replica) -> None:
        replica.probes_flow.clear()
        await asyncio.sleep(2)
        replica.probes_flow.set()

    async def replica_reloaded_away(replica: Replica) -> None:
        without = _config(stage, [other for other in replicas if other is not replica], "trtllm")
        for config in (without, {"pools": "broken"}, _config(stage, replicas, "default")):
            front.write(config)
            front.process.send_signal(signal.SIGHUP)
            await asyncio.sleep(0.5)

    rng = Random(stage.seed)
    kinds = engine_killed, probe_stalled, sidecar_killed, replica_reloaded_away, engine_frozen, sidecar_restarted
    for replica in replicas:
        replica.drop_share = 0.01
    for fault in cycle(kinds):
        if traffic.done():
            return
        await fault(replica := rng.choice(replicas))
        faults[fault.__name__.replace("_", " ")] += 1
        await replica.sidecar.until_ready()
        while not all(rank["healthy"] for rank in await front.ranks()):
            await asyncio.sleep(0.2)
            if traffic.done():
                return
