"""What `init` says of an engine's tokenizer."""

import pytest
from aiohttp import web

from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.config.schema import EndpointConfig
from adp_router.doctor import draft
from tests.support.stubs import Stub


async def broken(request):
    return web.Response(status=500)


@pytest.mark.parametrize(("reply", "reason"), [(broken, "/render answered 500"), ({"token_ids": []}, "gave no ids")])
async def test_a_pool_with_no_tokenizer_says_why(tmp_path, reply, reason):
    async with Stub(routes={"/v1/chat/completions/render": reply}) as stub:
        found = await draft.look_at([EndpointConfig(url=stub.url, engine="vllm")])
    (path := tmp_path / "router.yaml").write_text(draft.write(found, None, None))
    assert load_config(Document.read(path)).pools[0].tokenizer is None
    assert reason in path.read_text()
