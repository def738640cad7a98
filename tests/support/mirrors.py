"""Ways to see what the router believes of a rank."""

import json
from base64 import b64decode, b64encode

import numpy as np

from adp_router.cache.keys import Prompt, Scope
from adp_router.cache.mirror import Event, Mirror
from adp_router.cache.table import BlockTable
from adp_router.engines.events import Decoder
from tests.support.paths import DATA
from tests.support.waiting import until


def recorded(name):
    text = (DATA / "engines" / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def recorded_steps():
    return [step | {"batches": list(map(b64decode, step["batches"]))} for step in recorded("vllm-0.32.0-steps.jsonl")]


class Mirrored:
    """A decoder and a mirror, with no socket."""

    def __init__(self, budget_bytes=2**16):
        self.table = BlockTable(budget_bytes)
        self.mirror = Mirror(self.table, "smol")
        self.unreadable = 0
        self._decoder = Decoder()

    def take(self, payload):
        for event in self._decoder.decode(payload):
            if event is None:
                self.unreadable += 1
            elif isinstance(event, Event):
                self.mirror.apply(event)

    def match(self, tokens, adapter=None, salt=None):
        prompt, matched = Prompt.of(Scope("smol", adapter, salt), np.array(tokens, np.uint32)), np.zeros(1, np.int64)
        if rule := self.mirror.rule:
            rule.match(self.table, np.array([self.mirror.lane]), prompt, "smol", matched)
        return int(matched[0])


async def matches(router, tokens, **scope):
    """Each rank's, by the router's own probe."""
    query = {"model": "", "tokens_b64": b64encode(np.array(tokens[:-1], "<u4").tobytes()).decode(), **scope}
    return [rank["matched_tokens"] for rank in (await router.admin("/v1/probe", query)).json["ranks"]]


async def until_matches(router, tokens, expected, **scope):
    async def has_come():
        return await matches(router, tokens, **scope) == expected

    await until(has_come)


async def until_ranks(router, fact, expected):
    async def has_come():
        return [rank[fact] for rank in (await router.ranks()).values()] == expected

    await until(has_come)


async def outcomes(router, outcome):
    return await router.metric("adp_kv_events_total", outcome=outcome)
