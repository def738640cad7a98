"""`adp-router init`."""

import asyncio
import os
import re
from typing import Annotated

import typer

from adp_router.cli import settings
from adp_router.config.transfer import PROTOCOLS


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
) -> None:
    """Look at live engines, and print a commented configuration for them.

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
    _, given = settings.from_options(None, urls, endpoint=endpoint, pool={"tokenizer": tokenizer}, top={}, roles=roles)

    from adp_router.doctor import draft, draft_roles, survey
    from adp_router.engines.client import CallError

    try:
        found = asyncio.run(draft.look_at(given.pools[0].endpoints))
    except CallError as error:
        for_key = "name the variable that holds its key with --api-key-env"
        fix = survey.advice(error, for_key=for_key, for_certificate="give its authority's certificate with --ca")
        settings.fail(f"{error}; {fix}.", 1)
    try:
        print(draft.write(found, given.pools[0].tokenizer, api_key_env, protocol), end="")
    except draft_roles.MismatchError as error:
        settings.fail(f"{error}.", 1)
