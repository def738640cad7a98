"""Tries on each route whether salts keep caches apart, and says what the answer means for tenants."""

import enum
import secrets
from collections.abc import Iterable
from typing import Any

from adp_router.config.salts import bars_on, is_barred
from adp_router.config.tenants import TenantsConfig
from adp_router.doctor.cache_observers import await_matches
from adp_router.doctor.findings import Finding, Grade, failure, ok, skipped, warning
from adp_router.doctor.samples import INVALID, NOT_SERVED, plain_request, send
from adp_router.doctor.sources import Source
from adp_router.doctor.subject import Subject
from adp_router.engines.client import CallError
from adp_router.peer.headers import BARRED
from adp_router.prompts.apis import Api

_PLAIN_APIS = (Api.CHAT, Api.COMPLETIONS)
_WORST_FIRST = (Grade.FAILURE, Grade.WARNING, Grade.OK, Grade.SKIPPED)
_ROUTES = "{routes}"


class _Outcome(enum.Enum):
    APART = enum.auto()
    SHARED = enum.auto()
    SALT_REFUSED = enum.auto()
    NO_REUSE = enum.auto()
    NOT_SERVED = enum.auto()


async def check_salts(
    subject: Subject, source: Source, tenants: TenantsConfig | None, wait_s: float, apis: Iterable[Api] = Api
) -> list[Finding]:
    """Routes that fare alike share a finding, and the worst comes first. Raises `CallError`."""
    routes: dict[Finding, list[str]] = {}
    findings = []
    for api in apis:
        outcome = None
        try:
            outcome = await _try(subject, api)
            finding = await _judge(subject, api, outcome, tenants, is_reported=source.observer is not None)
        except CallError as error:
            if api in _PLAIN_APIS or error.status is None:
                raise
            finding = warning("salt", f"a trial failed, so salts are untested there: {error}", "see the engine's log")
        routes.setdefault(finding, []).append(api.value)
        if api is Api.COMPLETIONS and outcome is _Outcome.APART:
            findings += await _check_observer(subject, source, wait_s)
    for finding, names in routes.items():
        findings.append(finding._replace(verdict=finding.verdict.replace(_ROUTES, ", ".join(names))))
    return sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.grade))


def _salted(body: dict[str, Any]) -> dict[str, Any]:
    return body | {"cache_salt": secrets.token_hex(8)}


async def _try(subject: Subject, api: Api) -> _Outcome:
    async def any_hits(bodies: list[dict[str, Any]]) -> bool:
        for body in bodies:
            if (await send(subject, api, body)).is_hit:
                return True
        return False

    plain = plain_request(subject, api)
    own = _salted(plain)
    try:
        await subject.post(api, own)
    except CallError as error:
        if error.status not in NOT_SERVED + INVALID:
            raise
        is_the_salt = error.status in INVALID and await _refusal(subject, api, plain) is None
        return _Outcome.SALT_REFUSED if is_the_salt else _Outcome.NOT_SERVED
    # A route may ignore the pin, and a miss on another rank proves nothing. But of one request more than there are
    # ranks, two must meet.
    tries = 1 if api in _PLAIN_APIS else subject.ranks
    if not await any_hits([own] * tries):
        return _Outcome.NO_REUSE
    return _Outcome.SHARED if await any_hits([*(_salted(plain) for _ in range(tries)), plain]) else _Outcome.APART


async def _judge(
    subject: Subject, api: Api, outcome: _Outcome, tenants: TenantsConfig | None, *, is_reported: bool
) -> Finding:
    match outcome:
        case _Outcome.APART:
            return ok("salt", f"a prompt is a hit only under its own salt on {_ROUTES}")
        case _Outcome.NOT_SERVED:
            return skipped("salt", f"not served: {_ROUTES}")
        case _Outcome.NO_REUSE:
            return skipped("salt", f"untested, as the engine reports no reuse within one salt: {_ROUTES}")
    engine, is_shared = _engine_of(subject), outcome is _Outcome.SHARED
    if is_shared:
        name = "llama.cpp" if engine == "llamacpp" else "the engine"
        verdict = f"{name} ignores cache_salt on {_ROUTES}: a prompt was a hit under another salt"
        fix = "upgrade the engine, or give tenants that must not share a cache their own servers"
    else:
        verdict, fix = f"a request with a cache_salt is refused on {_ROUTES}", "keep tenants away from this server"
    is_known = await _is_ruled_out(subject, api, bars_on(api.value))
    if tenants is None:
        # Events and probes are matched by salt, so they would be wrong about every salted request.
        return (failure if is_shared and is_reported and not is_known else warning)("salt", verdict, fix)
    if is_known and await _is_ruled_out(subject, api, bars_on(api.value, tenants.allow_unsalted)):
        effect = "tenants are not sent there, and get 403 if the pool has no other endpoint"
        return warning("salt", f"{verdict}; {effect}", "to serve them there, add an engine that keeps salts apart")
    if (is_known or engine in tenants.allow_unsalted) and (is_shared or _is_sent_no_salt(subject)):
        effect = "tenants share one cache there, as tenants.allow_unsalted permits"
        return warning("salt", f"{verdict}; {effect}", "to keep them apart, take the engine off that list")
    return failure("salt", f"{verdict}; the router would send tenants there", fix)


def _engine_of(subject: Subject) -> str:
    return subject.pool.dialect if subject.config.engine == "adp-router" else subject.config.engine


def _is_sent_no_salt(subject: Subject) -> bool:
    """In a pool of TensorRT-LLM alone, the router leaves the salt out where it would be refused."""
    engines = {endpoint.engine for endpoint in subject.pool.endpoints}
    return subject.pool.dialect == "trtllm" and engines <= {"trtllm", "adp-router"}


async def _is_ruled_out(subject: Subject, api: Api, bars: frozenset[str]) -> bool:
    if subject.config.engine != "adp-router":
        return is_barred(subject.config.engine, subject.facts.version, bars)
    if not bars or subject.pool.dialect in bars:
        return bool(bars)
    # Only the sidecar knows its engines' releases, so name the bars to it as a front does.
    return await _refusal(subject, api, plain_request(subject, api), {BARRED.decode(): ",".join(bars)}) == 403


async def _refusal(
    subject: Subject, api: Api, body: dict[str, Any], headers: dict[str, str] | None = None
) -> int | None:
    """The status, if the request is refused. Raises `CallError` if there is no answer."""
    try:
        await subject.post(api, body, headers=headers)
    except CallError as error:
        if error.status is None:
            raise
        return error.status
    return None


async def _check_observer(subject: Subject, source: Source, wait_s: float) -> list[Finding]:
    if source.observer is None or subject.config.engine == "trtllm":
        return []
    plain = subject.new_ids()
    await subject.send(salted := _salted(plain))
    own = await await_matches(source.observer, subject.prompt_of(salted), 0, wait_s)
    if any(own) and not any(await await_matches(source.observer, subject.prompt_of(plain), 0, 0)):
        return []
    fix = "use vLLM 0.17 or SGLang 0.5.18 or later; an embedded probe needs the engine's form of `salt`"
    return [failure("salt", f"the engine keeps salts apart, but {source.place} does not", fix)]
