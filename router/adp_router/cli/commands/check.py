"""`adp-router check`."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import typer

from adp_router.cli import settings
from adp_router.config.document import Document
from adp_router.config.salts import SALTED_SINCE, UNSALTED_ENGINES
from adp_router.config.schema import Config, PoolConfig
from adp_router.config.tenants import TenantsConfig
from adp_router.request.routes import risks_of


def check(config: Annotated[Path, typer.Argument(help="The configuration file.")]) -> None:
    """Check a configuration without opening a port or calling an engine. It exits with 2 on a mistake.

    Example: adp-router check router.yaml
    """
    document, loaded = settings.from_file(config)
    _try_files(document, loaded)
    entries = [entry for pool in loaded.pools for entry in pool.endpoints]
    searches = sum(entry.discover is not None for entry in entries)
    more = f", and what {searches} search(es) will discover" if searches else ""
    print(f"The configuration is valid: {len(loaded.pools)} pool(s), {len(entries) - searches} endpoint(s){more}.")
    for note in _notes(loaded):
        print(f"note: {note}")


def _try_files(document: Document, config: Config) -> None:
    for at, pool in enumerate(config.pools):
        if pool.chat_template or Path(pool.tokenizer or "").is_absolute():
            from adp_router.prompts.reader import TokenizerError, key_at_fault, try_local_files

            try:
                try_local_files(pool)
            except TokenizerError as error:
                settings.fail(document.problem(("pools", at, key_at_fault(pool, error)), str(error)), 2)


def _notes(config: Config) -> Iterator[str]:
    """What is allowed, but may not do what the operator expects."""
    yield from (f"{problem}; {fix}." for problem, fix in risks_of(config.forward_routes))
    if "tls" in config.admin.model_fields_set and config.admin.tls is None:
        yield "admin.tls is empty, so the admin listener serves plain HTTP; give it a cert and a key, or remove it."
    for at, pool in enumerate(config.pools):
        engines = {endpoint.engine for endpoint in pool.endpoints}
        if pool.tokenizer is None:
            yield f"pools[{at}] has no tokenizer, so text is matched by its bytes against what this router sent."
        if "trtllm" in engines:
            yield (
                f"pools[{at}]: trtllm-serve cannot be pinned to a rank over HTTP. The router chooses between its "
                "servers, and hands on a conversation id by which a server can keep a chat on one rank."
            )
        if role := _missing_role(pool):
            yield f"pools[{at}] has no {role} endpoint, which is right only in a sidecar's configuration."
        if config.tenants is None and "llamacpp" in engines:
            yield f"pools[{at}]: llama.cpp ignores cache_salt, so all clients share its cache."
        if config.tenants is not None:
            yield from (f"pools[{at}]: {note}" for note in _isolation_notes(engines, config.tenants))


def _missing_role(pool: PoolConfig) -> str | None:
    """Only if no label, engine or sidecar could fill it."""
    roles = {None if entry.discover and entry.discover.role_label else entry.role for entry in pool.endpoints}
    return "decode" if roles == {"prefill"} else "prefill" if roles == {"decode"} else None


def _isolation_notes(engines: Collection[str], tenants: TenantsConfig) -> Iterator[str]:
    bars = [(engine, engine, ", ".join(routes)) for engine, routes in UNSALTED_ENGINES.items()]
    for engine, since in SALTED_SINCE.items():
        bars += [(engine, f"{engine} before {first} (or of no known release)", route) for route, first in since.items()]
    for engine, barred, routes in bars:
        if engine in engines and engine in tenants.allow_unsalted:
            yield f"tenants share the cache of {barred} on {routes}."
        elif engine in engines:
            yield (
                f"{barred} would not keep tenants apart on {routes}, so it gets no such requests. "
                f"To accept a shared cache, add {engine} to tenants.allow_unsalted."
            )
    if "openai" in engines:
        yield "whether an `openai` engine keeps salts apart is unknown; adp-router doctor tests it."
