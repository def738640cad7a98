"""Tries the APIs beside chat and completions: whether the router reads their prompts right, and the pin holds."""

from collections.abc import AsyncIterator
from itertools import pairwise
from typing import Any

import orjson

from adp_router.cache.keys import Scope
from adp_router.config.releases import ignores_pin
from adp_router.doctor.cache_observers import await_matches
from adp_router.doctor.findings import Finding, failure, ok, skipped, warning
from adp_router.doctor.replies import Served
from adp_router.doctor.samples import INVALID, NOT_SERVED, agents_request, plain_request, send
from adp_router.doctor.sources import Source
from adp_router.doctor.subject import ASSUMED_BLOCK_SIZE, Subject
from adp_router.engines.client import CallError
from adp_router.engines.tokenizing import UntoldError
from adp_router.prompts.apis import Api
from adp_router.prompts.reader import PromptReader

_CHECKS = {Api.MESSAGES: "messages", Api.RESPONSES: "responses", Api.EMBEDDINGS: "embeddings"}
_OWN_TOKENS = "set tokenizer: engine, or give the pool the engine's tokenizer and chat_template"


async def check_routes(
    subject: Subject, reader: PromptReader | None, source: Source, wait_s: float
) -> AsyncIterator[Finding]:
    """`reader` is None if there are no tokens to compare. Raises `CallError` if the engine stops answering."""
    for api, check in _CHECKS.items():
        try:
            async for finding in _Trial(subject, api, source, wait_s).run(reader):
                yield finding
        except CallError as error:
            if error.status is None:
                raise
            yield warning(check, f"a trial failed, so {api.value} is untested: {error}", "see the engine's log")


class _Trial:
    def __init__(self, subject: Subject, api: Api, source: Source, wait_s: float) -> None:
        self._subject = subject
        self._api = api
        self._check = _CHECKS[api]
        self._source = source
        self._wait_s = wait_s
        self._is_agents = True

    async def run(self, reader: PromptReader | None) -> AsyncIterator[Finding]:
        route, last = self._api.value, self._subject.ranks - 1
        if (taken := await self._first_taken()) is None:
            return  # the trial of salts lists what is not served
        body, first = taken
        if not self._is_agents and self._api is not Api.EMBEDDINGS:
            verdict = f"the engine refuses a request with tools and reasoning on {route}, as coding agents send it"
            yield warning(self._check, verdict, "to serve them, start it with a --tool-call-parser; see its log")
        replies = [first, await send(self._subject, self._api, body)]
        if reader is not None:
            yield await self._judge_tokens(reader, body, replies)
        if last:
            replies += [await send(self._subject, self._api, body, last) for _ in range(2)]
            other = self._new_request()
            replies += [await send(self._subject, self._api, other, rank) for rank in (last, last, 0, 0)]
        if not any(reply.is_hit for reply in replies):
            yield self._without_reuse()
        elif last:
            yield self._judge_pin(replies)

    def _new_request(self) -> dict[str, Any]:
        agents = agents_request(self._subject, self._api) if self._is_agents else None
        self._is_agents = agents is not None
        return {"model": self._subject.model, **(agents or plain_request(self._subject, self._api))}

    async def _first_taken(self) -> tuple[dict[str, Any], Served] | None:
        try:
            return (body := self._new_request()), await send(self._subject, self._api, body)
        except CallError as error:
            if error.status not in NOT_SERVED + INVALID:
                raise
            if error.status in NOT_SERVED or not self._is_agents:
                return None
        self._is_agents = False
        return await self._first_taken()

    async def _judge_tokens(self, reader: PromptReader, body: dict[str, Any], replies: list[Served]) -> Finding:
        route, observer, theirs = self._api.value, self._source.observer, replies[0].prompt_tokens
        # What is only learned needs no more than tokens that are the same each time.
        fault = warning if observer is None else failure
        prompt, fallback = await reader.read(self._api, body, len(orjson.dumps(body)), Scope(self._subject.model))
        if fallback is not None:
            effect = "are placed by load" if fallback == "unreadable" else "match only what this router sent"
            verdict = f"prompts on {route} fall back ({fallback}), and {effect}"
            if fallback == "unknown_ids":
                return warning(self._check, verdict, await self._why_untold(body))
            asks_engine = self._subject.pool.tokenizer == "engine"
            return fault(self._check, verdict, "give the pool a local tokenizer" if asks_engine else _OWN_TOKENS)
        if theirs is None:
            return skipped(self._check, f"replies on {route} do not count the prompt's tokens")
        if prompt.length != theirs:
            verdict = f"our tokens on {route} differ from the engine's in length, {prompt.length} against {theirs}"
            return fault(self._check, verdict, _OWN_TOKENS)
        repeat = replies[-1]
        for _ in range(self._subject.ranks - 1):  # if the pin is ignored, it may take every rank's turn to meet again
            repeat = repeat if repeat.is_hit or observer is None else await send(self._subject, self._api, body)
        if observer is None or not repeat.is_hit:
            return ok(self._check, f"our count of tokens on {route} equals the engine's")
        reused = repeat.cached_tokens or 0
        matched = max(await await_matches(observer, prompt, 0, self._wait_s))
        if matched + (self._subject.block_size or ASSUMED_BLOCK_SIZE) <= reused:
            verdict = f"our tokens on {route} are not the engine's: they match less than the {reused} that it reused"
            return failure(self._check, verdict, _OWN_TOKENS)
        return ok(self._check, f"our tokens on {route} match what the engine cached")

    async def _why_untold(self, body: dict[str, Any]) -> str:
        try:
            await self._subject.engine.tokenize(self._api, body)
        except UntoldError as error:
            return str(error)
        except CallError:
            pass
        return "see the manual's recipe for this model and engine"

    def _without_reuse(self) -> Finding:
        verdict = f"replies on {self._api.value} show no reuse, so its pin is untested and its predictions unaudited"
        if self._api is Api.EMBEDDINGS:
            return skipped(self._check, verdict)
        return warning(self._check, verdict, "upgrade the engine, and have it report cached tokens")

    def _judge_pin(self, replies: list[Served]) -> Finding:
        """Each rank was sent each prompt twice. No balancer makes the first a miss and the second a hit every time."""
        route = self._api.value
        if not replies[0].is_hit and all(one.is_hit != after.is_hit for one, after in pairwise(replies)):
            return ok(self._check, f"the pin is obeyed on {route}")
        verdict = f"the engine ignores the pin on {route}, so the router chooses only the server there"
        version = self._subject.facts.version
        is_surprise = version is not None and not ignores_pin(self._subject.config.engine, version, route)
        fix = "use vLLM 0.35 or SGLang 0.5.23 or later, or give each rank its own URL"
        return (failure if is_surprise else warning)(self._check, verdict, fix)
