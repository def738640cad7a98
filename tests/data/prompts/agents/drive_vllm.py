"""Answers calls with vLLM's own request handlers, with no server and no weights. `record.py` runs it."""

from pathlib import Path
from types import SimpleNamespace

from driving import serve
from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.platforms import current_platform
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.registry import renderer_from_config


class Reached(BaseException):
    """A request has come as far as the engine."""


def generate(prompt, *args, **kwargs):
    raise Reached(prompt["prompt_token_ids"])


def taken(reply):
    if hasattr(reply, "error"):
        raise ValueError(reply.error.message)
    return reply


def start(model, setup):
    current_platform.check_and_update_config = lambda config: None  # it asks for kernels, and none is run
    config = ModelConfig(model=model, dtype="float32", tokenizer_mode=setup.get("encoder", "auto"))
    whole = VllmConfig(model_config=config)
    renderer = renderer_from_config(whole)
    source = Path(setup["template"]).read_text(encoding="utf-8") if "template" in setup else None
    options = {"request_logger": None, "chat_template": source, "chat_template_content_format": "auto"}
    tools = {"enable_auto_tools": True, "tool_parser": "hermes"}
    online = OnlineRenderer(config, renderer, **options, **tools)
    engine = SimpleNamespace(
        model_config=config,
        vllm_config=whole,
        renderer=renderer,
        input_processor=None,
        errored=False,
        check_admission=lambda *args, **kwargs: None,
        generate=generate,
    )
    models = OpenAIServingModels(engine, [BaseModelPath("smol", model)])
    serving = AnthropicServingMessages(engine, models, "assistant", online_renderer=online, **options, **tools)
    tokenization = ServingTokenization(models, online, **options)

    async def answer(route, body):
        if route == "/tokenize":
            request = (TokenizeChatRequest if "messages" in body else TokenizeCompletionRequest)(**body)
            return {"tokens": taken(await tokenization.create_tokenize(request, None)).tokens}
        if route == "/v1/messages/count_tokens":
            return {"input_tokens": taken(await serving.count_tokens(AnthropicCountTokensRequest(**body))).input_tokens}
        if route == "/v1/responses":
            rendered = taken(await online.render_responses(ResponsesRequest(**body)))
            return {"tokens": rendered.engine_input["prompt_token_ids"]}
        try:
            if route == "/v1/messages":
                taken(await serving.create_messages(AnthropicMessagesRequest(**body)))
            else:
                taken(await serving.create_chat_completion(ChatCompletionRequest(**body)))
        except Reached as reached:
            return {"tokens": list(reached.args[0])}
        raise ValueError("the request did not reach the engine")

    return answer


serve(start)
