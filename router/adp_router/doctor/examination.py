"""Takes each pool and each endpoint of a configuration through the checks."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, closing
from ssl import SSLContext

import aiohttp

from adp_router.config.schema import Config, EndpointConfig, PoolConfig
from adp_router.discovery.found import DiscoveryError
from adp_router.discovery.searches import look
from adp_router.doctor import trials
from adp_router.doctor.cache_observers import Subscription
from adp_router.doctor.findings import Finding, Grade, failure, ok, quoted, skipped, warning
from adp_router.doctor.layout import Member, lay_out
from adp_router.doctor.peering import Peering, offered_token
from adp_router.doctor.routes import check_routes
from adp_router.doctor.salts import check_salts
from adp_router.doctor.sources import Source, open_events, open_probe
from adp_router.doctor.split import check_split
from adp_router.doctor.stall import check_lockstep
from adp_router.doctor.subject import Subject
from adp_router.doctor.survey import Survey, advice, ask_part, survey
from adp_router.doctor.tokens import check_tokens
from adp_router.engines.client import CallError, Client, open_session
from adp_router.engines.registry import ENGINES
from adp_router.prompts.apis import Api
from adp_router.prompts.reader import PromptReader, TokenizerError
from adp_router.prompts.releases import release_to_follow
from adp_router.prompts.threads import Threads
from adp_router.prompts.token_cache import TokenCache
from adp_router.request.routes import risks_of

_REQUEST_TIMEOUT_S = 120.0  # our requests queue behind the engine's real traffic
_EVENT_WAIT_S = 5.0
_MEETINGS_AT_ONCE = 16
_GIVE_KEY = "give the endpoint the engine's api_key"


async def examine(config: Config, wait_s: float = _EVENT_WAIT_S) -> AsyncIterator[tuple[str, Finding]]:
    """Gives each finding as it is made, with the pool or endpoint that it is about."""
    for problem, fix in risks_of(config.forward_routes):
        yield "The public listener", warning("routes", problem, fix)
    async with open_session(config.timeouts.idle_connection) as session:
        for pool in config.pools:
            if not pool.endpoints:
                yield f"Pool {pool.name}", skipped("reachable", "the configuration gives it no endpoint")
                continue
            endpoints = [entry for entry in pool.endpoints if entry.discover is None]
            for template in (entry for entry in pool.endpoints if entry.discover is not None):
                found, finding = await _discover(template)
                endpoints += found
                yield f"Discovery of {template.name} in pool {pool.name}", finding
            resolved = pool.model_copy(update={"endpoints": tuple(endpoints)})
            examinations = [_Examination(config, resolved, endpoint, session, wait_s) for endpoint in endpoints]
            at_once = asyncio.Semaphore(_MEETINGS_AT_ONCE)
            members = await asyncio.gather(*(examination.meet(at_once) for examination in examinations))
            async for finding in check_split(lay_out(pool, endpoints, members)):
                yield f"Prefill and decode in pool {pool.name}", finding
            for endpoint, examination in zip(endpoints, examinations, strict=True):
                title = f"Endpoint {endpoint.name} of pool {pool.name}, {endpoint.engine} at {endpoint.url}"
                async with AsyncExitStack() as stack:
                    async for finding in examination.run(stack):
                        yield title, finding


async def _discover(template: EndpointConfig) -> tuple[list[EndpointConfig], Finding]:
    try:
        found = await look(template)
    except DiscoveryError as error:
        problem, _, fix = str(error).rpartition("; ")
        return [], failure("discovery", problem, fix)
    if not found:
        fix = "check discover.selector and the namespace"
        if template.discover and template.discover.inference_pool:
            fix = "check the InferencePool's selector, and the pods' annotation llm-d.ai/active-ports"
        return [], failure("discovery", "it finds no pod that is ready", fix)
    return found, ok("discovery", f"it finds {len(found)} endpoint(s)")


class _Examination:
    def __init__(
        self, config: Config, pool: PoolConfig, endpoint: EndpointConfig, session: aiohttp.ClientSession, wait_s: float
    ) -> None:
        self._config = config
        self._pool = pool
        self._endpoint = endpoint
        self._session = session
        self._wait_s = wait_s
        self._ssl = None if endpoint.tls_in_use is None else endpoint.tls_in_use.context()
        self._identity: list[Finding] = []
        self._member: Member | None = None

    async def meet(self, at_once: asyncio.Semaphore) -> Member | None:
        """Asks only what it is, since its role decides what it may be sent. None if it cannot be examined."""
        endpoint = self._endpoint
        client = self._connect(endpoint.url, endpoint.api_key)
        async with at_once:
            peer_token = await self._peer_token()
            try:
                found = await survey(client, endpoint.engine, peer_token)
            except CallError as error:
                self._identity.append(_unreachable(error))
                return None
            for finding in self._judge_identity(found):
                self._identity.append(finding)
                if finding.grade is Grade.FAILURE:
                    return None
            member = self._member = Member(self._subject(found, Peering(peer_token)), self._connect)
            if endpoint.engine == "adp-router":
                await member.ask_sidecar(client, peer_token)
            else:
                member.part = await ask_part(client, found.engine or endpoint.engine)
        return member

    async def run(self, stack: AsyncExitStack) -> AsyncIterator[Finding]:
        for finding in self._identity:
            yield finding
        if (member := self._member) is None:
            return
        subject = member.subject
        stack.enter_context(closing(subject.peering))
        if self._endpoint.source == "probe":
            source = await open_probe(subject, self._connect)
        elif member.only_receives:
            source = Source("events", None)
        else:
            source = await open_events(subject, self._config, self._connect, self._wait_s, stack)
        yield (ranks := _judge_ranks(subject, source))
        tokens, reader = await self._check_tokens(subject, source, stack)
        yield tokens
        for finding in source.findings:
            yield finding
        if member.untried is not None:
            yield member.untried
        elif ranks.grade is not Grade.FAILURE:
            try:
                async for finding in self._try_cache(subject, source, reader):
                    yield finding
            except CallError as error:
                yield await _refused_trial(subject, error)

    async def _peer_token(self) -> str | None:
        endpoint = self._endpoint
        if endpoint.engine != "adp-router":
            return None
        if endpoint.source != "probe":
            return endpoint.cache.token
        probe = self._connect(endpoint.probe_url, endpoint.probe_token)
        return await offered_token(probe, self._pool.model) or endpoint.cache.token

    def _subject(self, found: Survey, peering: Peering) -> Subject:
        endpoint, facts = self._endpoint, found.facts
        client = Client(self._session, endpoint.url, endpoint.api_key, _REQUEST_TIMEOUT_S, self._ssl)
        model = self._pool.model or next((model.id for model in found.models), "default")
        engine, ranks = ENGINES[endpoint.engine](client), endpoint.ranks or facts.ranks or 1
        engine.tokenizing.follow(facts.version)
        return Subject(self._pool, endpoint, engine, model, facts, peering, ranks, facts.block_size)

    def _connect(self, url: str, token: str | None, ssl: SSLContext | None = None) -> Client:
        return Client(self._session, url, token, self._config.health.timeout, ssl or self._ssl)

    def _judge_identity(self, found: Survey) -> Iterator[Finding]:
        model, engine = self._pool.model, self._endpoint.engine
        names = [listed.id for listed in found.models]
        serves = ", ".join(map(quoted, names[:8])) or "no model that it lists"
        if names and model not in (None, *names) and self._pool.dialect not in ("llamacpp", "trtllm"):
            fix = f"set the pool's model to {quoted(names[0])}, and keep the clients' name by aliases: [{model}]"
            yield failure("reachable", f"it serves {serves}, and not {quoted(str(model))}", fix)
        yield ok("reachable", f"it is healthy, and serves {serves}")
        if found.engine not in (None, engine) and engine not in ("openai", "adp-router"):
            yield warning("engine", f"it seems to be {found.engine}", f"set engine: {found.engine}")
        elif found.may_be_sidecar and found.engine == engine and not self._endpoint.ranks:
            fix = "if it is a sidecar, set engine: adp-router; if not, set `ranks`"
            yield warning("engine", f"it lists the models of {engine}, but tells nothing else of itself", fix)

    async def _check_tokens(
        self, subject: Subject, source: Source, stack: AsyncExitStack
    ) -> tuple[Finding, PromptReader | None]:
        """With the reader, if it is fit to try the other APIs with."""
        release = release_to_follow(subject.facts.version)
        threads = stack.enter_context(closing(Threads(_REQUEST_TIMEOUT_S)))
        try:
            reader = await asyncio.to_thread(
                PromptReader.load, self._pool, TokenCache(0), threads, subject.engine.tokenize, lambda: release
            )
        except TokenizerError as error:
            problem, _, fix = str(error).rpartition("; ")
            return failure("tokens", problem or fix, fix), None
        finding = await check_tokens(subject, reader, is_reported=source.observer is not None)
        return finding, None if self._pool.tokenizer is None or finding.grade is Grade.FAILURE else reader

    async def _try_cache(self, subject: Subject, source: Source, reader: PromptReader | None) -> AsyncIterator[Finding]:
        await subject.greet()
        try:
            visits = await trials.visit_ranks(subject, source, self._wait_s)
        except CallError as error:
            if error.status != 404 or subject.takes_chats or not await subject.takes(Api.EMBEDDINGS, {"input": "Hi"}):
                raise
            yield warning("requests", f"the cache cannot be tried: {error}", "none is needed, as the model only embeds")
            async for finding in check_routes(subject, reader, source, self._wait_s):
                yield finding
            for finding in await check_salts(subject, source, self._config.tenants, self._wait_s, [Api.EMBEDDINGS]):
                yield finding
            return
        if isinstance(source.observer, Subscription):
            subject.block_size = source.observer.block_size or subject.block_size
        pin = trials.judge_pin(subject, visits)
        of_source = list(trials.judge_source(subject, source, visits, pin))
        for finding in (trials.judge_usage(subject, visits), pin, *of_source):
            yield finding
        if pin.grade is Grade.FAILURE:
            yield skipped("salt", "it needs a pin that is obeyed")
            return
        if of_source[0].grade is Grade.FAILURE:
            source = source._replace(observer=None)
        async for finding in check_routes(subject, reader, source, self._wait_s):
            yield finding
        for finding in await check_salts(subject, source, self._config.tenants, self._wait_s):
            yield finding
        if subject.ranks > 1 and subject.config.engine != "adp-router":
            yield await check_lockstep(subject)


def _unreachable(error: CallError) -> Finding:
    for_certificate = "give the endpoint its authority as tls.ca, and check the name in its certificate"
    return failure("reachable", str(error), advice(error, for_key=_GIVE_KEY, for_certificate=for_certificate))


def _judge_ranks(subject: Subject, source: Source) -> Finding:
    reported, configured = subject.facts.ranks, subject.config.ranks
    if reported and configured and reported != configured and subject.config.first_rank is None:
        fix = f"set ranks: {reported}, or remove that key"
        return failure("ranks", f"the engine reports {reported}, but {configured} are configured", fix)
    if reported or (source.check == "probe" and source.observer is not None):
        return ok("ranks", f"{subject.ranks}")
    if configured or not subject.config.can_be_pinned:
        return ok("ranks", f"{subject.ranks}, as configured")
    return skipped("ranks", "the endpoint does not say, so it counts as one", "if it has more, set `ranks`")


async def _refused_trial(subject: Subject, error: CallError) -> Finding:
    if error.status in (401, 403):
        return failure("requests", f"a trial was refused: {error}", _GIVE_KEY)
    may_be_pin = error.status == 400 and (subject.ranks > 1 or subject.config.first_rank)
    if may_be_pin and await subject.takes(Api.COMPLETIONS, subject.new_ids() | {"max_tokens": 1}):
        fix = "check `ranks`, and `first_rank`: the number that the engine gives this endpoint's first rank"
        return failure("pin", f"a pinned request was refused: {error}", fix)
    return failure("requests", f"a trial failed: {error}", "see the engine's log, and check the pool's model")
