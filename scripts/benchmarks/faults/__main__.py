import argparse
import asyncio
import resource
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import uvloop

from adp_router.sim.tokenizer import write_tokenizer

from .chaos import chaos
from .floods import memory, streams
from .outliers import outliers, outliers_behind_sidecars
from .stage import Stage

_TRIALS = {trial.__name__: trial for trial in (chaos, outliers, outliers_behind_sidecars, streams, memory)}
_TIME_LIMIT_S = 1200


async def _run(names: list[str], scale: float, seed: int) -> bool:
    passed = True
    for name in names:
        async with asyncio.timeout(_TIME_LIMIT_S), AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adp-faults-")))
            write_tokenizer(folder / "tokenizer")
            connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(120)
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector, timeout=timeout))
            print(f"## {name}\n")
            for line, holds in await _TRIALS[name](Stage(stack, folder, session, scale, seed)):
                print(f"- {line}" if holds else f"- FAILED: {line}")
                passed &= holds
            print(flush=True)
    return passed


parser = argparse.ArgumentParser(prog="scripts/faults", description="Exits with 1 if a check fails.")
parser.add_argument("trials", nargs="*", help=f"any of {', '.join(_TRIALS)}; default: all")
parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of requests")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
if not _TRIALS.keys() >= set(options.trials) or not 0 < options.scale <= 10:
    parser.error("give known trials, and a scale above 0 and up to 10")
_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 2**16, most))
sys.exit(not uvloop.run(_run(options.trials or list(_TRIALS), options.scale, options.seed)))
