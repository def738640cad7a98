"""Reads a request's prompt as the pool's engine will: on the event loop if that is quick, and in a thread if not."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import set_max_threads

from adp_router.cache.keys import Prompt, Scope
from adp_router.config.releases import Release
from adp_router.config.schema import PoolConfig
from adp_router.prompts.apis import Api
from adp_router.prompts.assembly import Assembly, from_bytes, from_ids
from adp_router.prompts.bodies import Json, UnknownIdsError
from adp_router.prompts.bounds import MAX_TEXT_BYTES, within_bounds
from adp_router.prompts.dialects import DIALECTS, Dialect
from adp_router.prompts.drafts import BYTES_PER_TOKEN, Draft, Rendering, draft, prompt_field, to_tokens
from adp_router.prompts.encoder import Encoder
from adp_router.prompts.families import GPT_OSS, family_of
from adp_router.prompts.files import ModelFiles, TemplateError, TokenizerError, read_text
from adp_router.prompts.model_config import model_config
from adp_router.prompts.releases import NEWEST
from adp_router.prompts.template import Templates
from adp_router.prompts.threads import BusyError, Threads
from adp_router.prompts.token_cache import TokenCache

__all__ = ["FALLBACKS", "PromptReader", "Reading", "Remote", "TokenizerError", "key_at_fault", "try_local_files"]

Remote = Callable[[Api, dict[str, Any]], Awaitable[Sequence[int]]]
FALLBACKS = ("unreadable", "tokenize_timeout", "tokenize_busy", "tokenize_failed", "no_template", "unknown_ids")

# Each limit keeps its share of the work on the event loop to about a millisecond.
_MAX_INLINE_BODY_BYTES = 1024 * 1024
_MAX_INLINE_STRUCTURE_BYTES = 32 * 1024
_MAX_INLINE_NEW_CHARS = 16 * 1024
_MAX_INLINE_MESSAGES = 512
_MAX_BYTES_PER_ID = len("123456, ")

_log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """`fallback` is one of `FALLBACKS` if the prompt is less than the pool is set up to know."""

    prompt: Prompt
    fallback: str | None


class _Question(NamedTuple):
    """A draft that the engine is to tokenize, and the prompt to use if it does not."""

    draft: Draft
    by_bytes: Prompt


class PromptReader:
    """The reader of one pool. `bypassed` are the APIs for which its engine does not use the template."""

    def __init__(
        self,
        dialect: Dialect,
        threads: Threads,
        *,
        encoder: Encoder | None = None,
        templates: Templates | None = None,
        remote: Remote | None = None,
        release: Callable[[], Release] = lambda: NEWEST,
        bypassed: frozenset[Api] = frozenset(),
    ) -> None:
        self._dialect = dialect
        self._threads = threads
        self._encoder = encoder
        self._templates = templates
        self._remote = remote
        self._release = release
        self.bypassed = bypassed

    @classmethod
    def load(
        cls,
        pool: PoolConfig,
        cache: TokenCache,
        threads: Threads,
        remote: Remote | None = None,
        release: Callable[[], Release] = lambda: NEWEST,
    ) -> "PromptReader":
        """Blocks, and may download. Raises `TokenizerError`. `release` gives that of the pool's engines."""
        dialect = DIALECTS[pool.dialect]
        if pool.tokenizer is None:
            return cls(dialect, threads)
        if pool.tokenizer == "engine":
            return cls(dialect, threads, remote=remote)
        set_max_threads(1)  # requests are the unit of parallelism; the library's own pool only adds CPU time
        files = ModelFiles(pool.tokenizer)
        sources = _own_template(pool) or files.templates()
        templates = None
        if "default" in sources:
            templates = Templates(sources, {**files.special_tokens(), **pool.chat_template_kwargs})
        encoder = Encoder(files.tokenizer(dialect.rebuilds_tokenizer), cache, templates.sample if templates else "")
        bypassed = _bypassed(pool, pool.tokenizer, sources.get("default", ""))
        return cls(
            dialect, threads, encoder=encoder, templates=templates, remote=remote, release=release, bypassed=bypassed
        )

    @property
    def has_template(self) -> bool:
        return self._templates is not None

    async def read(self, api: Api, body: dict[str, Any], body_bytes: int, scope: Scope) -> Reading:
        """Never raises, leaves `body` as it is, and waits no longer than the threads' timeout."""
        try:
            if _is_light(body, body_bytes):
                waited_s = 0.0
                step = self._advance(api, body, body_bytes, scope, _MAX_INLINE_NEW_CHARS)
            else:
                clock = asyncio.get_running_loop().time
                began_s = clock()
                step = await self._threads.run(lambda: self._advance(api, body, body_bytes, scope, None), body_bytes)
                waited_s = clock() - began_s
            if isinstance(step, Reading):
                return step
            if isinstance(step, Assembly):
                return Reading(await self._threads.run(step.finish, body_bytes), None)
            return await self._ask_engine(api, body, step, self._threads.timeout_s - waited_s)
        except TimeoutError:
            fallback = "tokenize_timeout"
        except BusyError:
            fallback = "tokenize_busy"
        except Exception as error:  # noqa: BLE001 - any body may come, and a template can fail in any way
            _log.debug("a prompt of %s is unreadable: %s", api.value, type(error).__name__)
            fallback = "unreadable"
        return Reading(Prompt.unread(scope, body_bytes // BYTES_PER_TOKEN), fallback)

    def _advance(
        self, api: Api, body: Json, body_bytes: int, scope: Scope, max_new_chars: int | None
    ) -> Reading | Assembly | _Question:
        """Read as far as is possible without the engine, and without tokenizing more than `max_new_chars`."""
        templates = None if self.bypassed and api in self.bypassed else self._templates
        drafted = draft(api, body, Rendering(self._dialect, templates, self._release()))
        if drafted is None:
            return Reading(Prompt.unread(scope, body_bytes // BYTES_PER_TOKEN), None)
        if not isinstance(first := drafted.segments[0], str):
            return Reading(from_ids(drafted, scope, first), None)
        if max_new_chars is None:  # only a body that came to a thread is large enough
            drafted = within_bounds(drafted)
        if self._encoder is not None and drafted.is_rendered:
            assembly = Assembly(drafted, scope, self._encoder)
            if max_new_chars is not None and assembly.new_chars > max_new_chars:
                return assembly
            return Reading(assembly.finish(), None)
        by_bytes = from_bytes(drafted, scope)
        if self._remote is None and self._encoder is not None and self._templates is None:
            return Reading(by_bytes, "no_template")
        # The engine's ids are the same for any two images of one size.
        if self._remote is None or drafted.has_media or body_bytes > MAX_TEXT_BYTES:
            return Reading(by_bytes, None if self._templates is None and self._remote is None else "unknown_ids")
        return _Question(drafted, by_bytes)

    async def _ask_engine(self, api: Api, body: Json, question: _Question, timeout_s: float) -> Reading:
        assert self._remote is not None
        drafted, by_bytes = question
        if drafted.is_rendered:  # a raw prompt, perhaps the first of a batch
            body = {**body, prompt_field(api): drafted.segments[0]}
        try:
            async with asyncio.timeout(timeout_s):
                ids = await self._remote(api, body)
            return Reading(from_ids(drafted, by_bytes.scope, to_tokens(ids)), None)
        except TimeoutError:
            return Reading(by_bytes, "tokenize_timeout")
        except UnknownIdsError:
            return Reading(by_bytes, "unknown_ids")
        except Exception as error:  # noqa: BLE001 - no failure of the engine's route may fail the request
            _log.debug("the engine did not tokenize a prompt of %s: %s", api.value, type(error).__name__)
            return Reading(by_bytes, "tokenize_failed")


def _is_light(body: Json, body_bytes: int) -> bool:
    """Whether a body is quick to render and look up. Plain text costs little by the byte, and structure a lot."""
    if body_bytes <= _MAX_INLINE_STRUCTURE_BYTES // 2:
        return True
    if body_bytes > _MAX_INLINE_BODY_BYTES:
        return False
    match body.get("messages") or body.get("prompt") or body.get("input"):
        case str() as text:
            text_chars = len(text)
        case [int(), *_] as ids:
            text_chars = len(ids) * _MAX_BYTES_PER_ID
        case [dict(), *_] as messages if len(messages) <= _MAX_INLINE_MESSAGES:
            text_chars = sum([len(text) for message in messages if type(text := message.get("content")) is str])
        case _:
            return False
    return body_bytes - text_chars <= _MAX_INLINE_STRUCTURE_BYTES


def try_local_files(pool: PoolConfig) -> None:
    """Load as much of the pool's tokenizer and template as needs no download. Raises `TokenizerError`."""
    if pool.tokenizer is not None and Path(pool.tokenizer).is_absolute():
        with closing(Threads(1)) as threads:
            PromptReader.load(pool, TokenCache(0), threads)
    elif sources := _own_template(pool):
        Templates(sources, pool.chat_template_kwargs)


def key_at_fault(pool: PoolConfig, error: TokenizerError) -> str:
    return "chat_template" if pool.chat_template and isinstance(error, TemplateError) else "tokenizer"


def _bypassed(pool: PoolConfig, tokenizer: str, template: str) -> frozenset[Api]:
    family = family_of(model_config(tokenizer, may_download=True), tokenizer, pool.model or "")
    if family is None and "<|channel|>" in template and "<|call|>" in template:
        family = GPT_OSS
    return frozenset() if family is None else family.bypassed(pool.dialect)


def _own_template(pool: PoolConfig) -> dict[str, str]:
    return {"default": read_text(Path(pool.chat_template), TemplateError)} if pool.chat_template else {}
