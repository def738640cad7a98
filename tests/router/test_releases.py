"""A local tokenizer follows the release that the pool's engines report."""

import pytest

from tests.prompts.agent_requests import REQUESTS
from tests.prompts.readers import SMOL
from tests.prompts.recordings import FOLDER, recording
from tests.support.routers import running
from tests.support.stubs import Stub


@pytest.mark.parametrize("version", ["0.5.23", "1.0.1"])
async def test_a_chat_has_the_ids_of_the_release_that_runs(version):
    ids = recording("sglang", version)["thinking"]["ids"]["chat: odd tools"]
    pool = {"tokenizer": SMOL, "chat_template": str(FOLDER / "thinking.jinja")}
    async with (
        Stub(routes={"/server_info": {"version": version}}) as stub,
        running({"url": stub.url, "engine": "sglang"}, pool=pool) as router,
    ):
        await router.post(REQUESTS["chat: odd tools"][1])
        assert (await router.complete(ids, model="smol")).matched > len(ids) - 32
    assert router.lines[0]["prompt_tokens"] == len(ids)
