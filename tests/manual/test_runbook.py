"""The commands and configuration of docs/guides/operate.md, in order, against a router and emulated replicas."""

import asyncio
import math
import re
import shlex
from contextlib import AsyncExitStack

from typer.testing import CliRunner

from adp_router.cli.main import app
from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.server import Router
from adp_router.sim.emulator import Emulator
from tests.manual.pages import page
from tests.support.routers import Client, open_session
from tests.support.waiting import until

ON_FREE_PORTS = """listen: 127.0.0.1:0
admin: {listen: "127.0.0.1:0"}
tenants: {secret: a-long-secret, keys: [{name: acme, api_key: acme-key}], allow_unsalted: [vllm]}
"""


async def test_each_step_works_and_requests_are_served_after_it(tmp_path):
    text, path = page("guides/operate.md"), tmp_path / "router.yaml"
    async with AsyncExitStack() as stack:
        for address in set(re.findall(r"http://10\.0\.0\.\d:8000", text)):
            emulator = await stack.enter_async_context(Emulator(model="smol", ranks=2, speed=math.inf))
            text = text.replace(address, emulator.url)
        (_, first), *blocks = re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
        path.write_text(ON_FREE_PORTS + first)
        router = await stack.enter_async_context(Router(load_config(Document.read(path))))
        client = Client(router.url, router.admin_url, await stack.enter_async_context(open_session()))
        await until(client.is_healthy)
        ran = 0
        for language, block in blocks:
            if language == "yaml":
                path.write_text(path.read_text() + block)
                await router.reload(load_config(Document.read(path)))
            for words in filter(
                None, (shlex.split(line, comments=True) for line in block.splitlines() if language == "sh")
            ):
                ran += 1
                if words[0] == "curl":
                    assert re.search(
                        words[words.index("grep") + 1], (await client.admin("/metrics")).body.decode(), re.MULTILINE
                    )
                    continue
                arguments = [str(path) if word == path.name else word for word in words[1:]]
                result = await asyncio.to_thread(
                    CliRunner().invoke, app, arguments, env={"ADP_ADMIN": router.admin_url}
                )
                assert result.exit_code == 0, (words, result.output)
            assert (await client.complete("x", {"authorization": "Bearer acme-key"}, model="smol")).status == 200
        assert ran > 20
        assert await client.endpoints() == {"a": "up", "b": "drained"}
