"""Fill in the token ids of vllm-0.32.0-renderer.jsonl with vLLM's own request classes and renderer. Starts no engine.

Run it with a Python that has vLLM: python record_vllm.py MODEL
"""

import asyncio
import copy
import json
import sys
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.registry import renderer_from_config

HERE = Path(__file__).parent
CASES = HERE / "vllm-0.32.0-renderer.jsonl"


async def token_ids(online, path, body):
    if path == "/v1/responses":
        return (await online.render_responses(ResponsesRequest(**body))).engine_input["prompt_token_ids"]
    if path == "/v1/messages":
        serving = object.__new__(AnthropicServingMessages)
        serving.online_renderer, serving.model_config = online, online.model_config
        request = serving.to_chat_completion_request(
            AnthropicMessagesRequest(model="smol", **body),
            merge_inline_system=serving._should_merge_inline_system(online),
            disabled_thinking_effort=await serving._probe_disabled_thinking_effort(),
        )
    else:
        request = ChatCompletionRequest(**body)
    _, (engine_input,) = await online.render_chat(request)
    return engine_input["prompt_token_ids"]


async def main(model):
    config = ModelConfig(model=model, dtype="float32")
    renderer = renderer_from_config(VllmConfig(model_config=config))
    cases = [json.loads(line) for line in CASES.read_text(encoding="utf-8").splitlines()]
    for template in ("string.jinja", "parts.jinja"):
        online = OnlineRenderer(
            config,
            renderer,
            request_logger=None,
            chat_template=(HERE / template).read_text(encoding="utf-8"),
            chat_template_content_format="auto",
            enable_auto_tools=True,
            tool_parser="hermes",
            default_chat_template_kwargs={"style": "default"},
        )
        for case in cases:
            case.setdefault("tokens", {})[template] = await token_ids(
                online, case["path"], copy.deepcopy(case["request"])
            )
    lines = (json.dumps(case, ensure_ascii=False, separators=(",", ":")) + "\n" for case in cases)
    CASES.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
