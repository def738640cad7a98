"""`adp-router init`."""

import asyncio
import os
import re
from typing import Annotated

import typer

from adp_router.cli import settings
from adp_router.cli.admin import DEFAULT_TOKEN_ENV
from adp_router.config.transfer import PROTOCOLS

_ANY_TOKEN = "so-that-any-address-is-valid"


def init(
    urls: Annotated[list[str] | None, typer.Argument(help="The engines' URLs.", metavar="URL...")] = None,
    prefill: settings.PrefillOption = None,
    decode: settings.DecodeOption = None,
    protocol: settings.ProtocolOption = None,
    engine: Annotated[str | None, typer.Option(help="The kind of engine. Default: what each seems to be.")] = None,
    tokenizer: settings.TokenizerOption = None,
    api_key_env: Annotated[
        str | None, typer.Option(help="The environment variable that holds the engines' API key.", metavar="NAME")
    ] = None,
    ca: Annotated[
        str | None, typer.Option(help="The authority that signed the engines' certificates.", metavar="FILE")
    ] = None,
    listen: settings.ListenOption = None,
    admin_listen: settings.AdminListenOption = None,
) -> None:
    """Look at live engines, and print a commented configuration for them.

    It exits with 1 if an engine is down or refuses it. A sidecar needs --engine adp-router.

    Off loopback the admin listener needs a token, which the configuration reads from ADP_TOKEN.

    Example: adp-router init http://127.0.0.1:8000 > router.yaml
    """
    if not (urls or prefill or decode):
        settings.fail("There is no engine to look at; give its URL, or --prefill URL and --decode URL.", 2)
    if protocol not in (None, *PROTOCOLS):
        settings.fail(f"--protocol takes one of {', '.join(PROTOCOLS)}.", 2)
    key = None
    if api_key_env is not None:
        key = os.environ.get(api_key_env) if re.fullmatch(r"[A-Za-z_]\w*", api_key_env, re.ASCII) else None
        if not key:
            settings.fail("--api-key-env takes the name of an environment variable that is set.", 2)
    endpoint = {"engine": engine, "api_key": key, "tls": None if ca is None else {"ca": ca}}
    roles = {"prefill": prefill, "decode": decode}
    admin = None if admin_listen is None else {"listen": admin_listen, "tokens": {"admin": [_ANY_TOKEN]}}
    pool, top = {"tokenizer": tokenizer}, {"listen": listen, "admin": admin}
    _, given = settings.from_options(None, urls, endpoint=endpoint, pool=pool, top=top, roles=roles)
    token_variable = None if given.admin.listen.is_loopback else DEFAULT_TOKEN_ENV
    if token_variable is not None and not os.environ.get(token_variable):
        fix = f'set it first, as with: export {token_variable}="$(openssl rand -hex 32)"'
        settings.fail(f"Off loopback the admin listener needs a token, which is read from {token_variable}; {fix}", 2)

    from adp_router.doctor import draft, draft_roles, survey
    from adp_router.engines.client import CallError

    try:
        found = asyncio.run(draft.look_at(given.pools[0].endpoints))
    except CallError as error:
        for_key = "name the variable that holds its key with --api-key-env"
        fix = survey.advice(error, for_key=for_key, for_certificate="give its authority's certificate with --ca")
        settings.fail(f"{error}; {fix}.", 1)
    listeners = draft.Listeners(given.listen, given.admin.listen, token_variable)
    try:
        print(draft.write(found, given.pools[0].tokenizer, api_key_env, protocol, listeners), end="")
    except draft_roles.MismatchError as error:
        settings.fail(f"{error}.", 1)
