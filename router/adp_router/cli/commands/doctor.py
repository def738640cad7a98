"""`adp-router doctor`."""

import asyncio
from collections import Counter

import typer

from adp_router.cli import settings
from adp_router.config.schema import Config
from adp_router.doctor.findings import Grade


def doctor(
    config: settings.ConfigOption = None,
    endpoints: settings.EndpointsOption = None,
    prefill: settings.PrefillOption = None,
    decode: settings.DecodeOption = None,
    protocol: settings.ProtocolOption = None,
    engine: settings.EngineOption = None,
    ranks: settings.RanksOption = None,
    tokenizer: settings.TokenizerOption = None,
) -> None:
    """Test live engines against a configuration, and say how to fix what is wrong.

    It checks each endpoint's health, ranks, tokens, usage, pin, events or probe, block size, APIs, lockstep and salts,
    and a split pool's roles and transfers. A check that says skip has tested nothing.

    It sends each rank a few short requests, and each endpoint with several ranks three prompts of up to 4,000 tokens.
    It can run beside a router that is serving. It exits with 1 on a failure, and with 2 on a wrong configuration.

    Example: adp-router doctor -c router.yaml
    """
    _, loaded = settings.from_options(
        config,
        endpoints,
        endpoint={"engine": engine, "ranks": ranks},
        pool={"tokenizer": tokenizer, "transfer": settings.transfer_of(protocol)},
        top={},
        roles={"prefill": prefill, "decode": decode},
    )
    grades = asyncio.run(_print_findings(loaded))
    print(f"{grades[Grade.FAILURE]} failure(s), {grades[Grade.WARNING]} warning(s).")
    raise typer.Exit(1 if grades[Grade.FAILURE] else 0)


async def _print_findings(config: Config) -> Counter[Grade]:
    from adp_router.doctor.examination import examine

    grades: Counter[Grade] = Counter()
    last_title = None
    async for title, finding in examine(config):
        if title != last_title:
            print(last_title := title)
        print(f"  {finding.grade.value:<6}{finding.check:<12}{finding.verdict}", flush=True)
        if finding.fix is not None:
            print(f"{'':20}fix: {finding.fix}")
        grades[finding.grade] += 1
    return grades
