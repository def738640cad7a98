"""What `init` says of an engine's tokenizer and model."""

import json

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


async def drafted(tmp_path, engine, name, routes, root=None):
    models = {"data": [{"id": name, "owned_by": engine, "root": root}]}
    async with Stub(routes={"/v1/models": models, "/tokenize": {"tokens": [1, 2]}, **routes}) as stub:
        found = await draft.look_at([EndpointConfig(url=stub.url)])
    (path := tmp_path / "router.yaml").write_text(draft.write(found, None, None))
    return load_config(Document.read(path)), path.read_text()


async def forbidden(request):
    return web.Response(status=403)


@pytest.mark.parametrize(
    ("name", "architecture", "advice"),
    [
        ("Qwen/Qwen3-235B-A22B", None, "faster; doctor"),
        ("deepseek-ai/DeepSeek-V3.1", None, "faster; doctor"),
        ("deepseek-ai/DeepSeek-V3.2", None, "renders DeepSeek V3.2 with code"),
        ("moonshotai/Kimi-K2-Instruct", None, "Kimi K2 has no tokenizer.json"),
        ("moonshotai/Kimi-K3", None, "--enable-scale-out"),
        ("ours", "GptOssForCausalLM", "--enable-scale-out"),
        ("ours", "DeepseekV4ForCausalLM", "renders DeepSeek V4 with code"),
        ("distilled-from-gpt-oss", "LlamaForCausalLM", "faster; doctor"),
    ],
)
async def test_the_recipe_follows_the_models_configuration_or_else_its_name(tmp_path, name, architecture, advice):
    if architecture:
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    config, text = await drafted(tmp_path, "vllm", name, {"/v1/chat/completions/render": forbidden}, str(tmp_path))
    assert (config.pools[0].tokenizer, config.timeouts.tokenize) == ("engine", 5)
    assert config.pools[0].endpoints[0].cache.states is None
    assert advice in text


@pytest.mark.parametrize("events", [None, {"endpoint_port_base": 5557}])
@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ({"mamba_radix_cache_strategy": "extra_buffer", "page_size": 128}, (128, "instead")),
        ({"mamba_radix_cache_strategy": "auto", "page_size": 1}, (64, "instead")),
        ({"mamba_radix_cache_strategy": "no_buffer", "page_size": 1}, (1, "never")),
    ],
)
async def test_a_hybrid_on_sglang_gets_the_rule_for_its_states(tmp_path, flags, rule, events):
    info = {"dp_size": 1, "chunked_prefill_size": 2048, "kv_events": events, **flags}
    config, _ = await drafted(
        tmp_path, "sglang", "ours", {"/server_info": info, "/model_info": {"model_type": "qwen3_5_moe"}}
    )
    cache = config.pools[0].endpoints[0].cache
    assert (cache.states.align_tokens, cache.states.at_branch, cache.states.interval_tokens) == (*rule, 2048)
    assert (cache.source == "events") == bool(events)
