"""`adp-router serve` as a process of its own."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager, suppress

from tests.support.routers import Client, open_session
from tests.support.waiting import until

_START_S = 120  # with a cold cache, a process first compiles the kernels


@asynccontextmanager
async def serving(folder, data=None, *arguments, wait=True, env=None):
    """Gives a `Client` with its `.process`, the `.path` of its file, its request `.lines` and its `.messages`."""
    path = folder / "router.yaml"
    if data is not None:
        folder.mkdir(exist_ok=True)
        path.write_text(json.dumps(data))
        arguments = ("-c", str(path))
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "adp_router", "serve", *arguments, stdout=pipe, stderr=pipe, env=env
    )
    lines, messages = [], []

    async def collect(stream, into, parse):
        async for line in stream:
            into.append(parse(line))

    reading = asyncio.gather(
        collect(process.stdout, lines, json.loads), collect(process.stderr, messages, bytes.decode)
    )
    try:
        await until(lambda: reading.done() or any("listening on" in message for message in messages), _START_S)
        assert not reading.done(), messages
        urls = re.findall(r"http://[\d.]+:\d+", next(message for message in messages if "listening on" in message))
        async with open_session() as session:
            client = Client(*urls, session)
            client.process, client.path, client.lines, client.messages = process, path, lines, messages
            if wait:
                await until(client.is_healthy)
            yield client
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        await reading
