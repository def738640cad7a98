"""Answers calls with SGLang's own request handlers, with no server and no weights. `record.py` runs it."""

# ruff: noqa: E402
import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

from driving import serve

# SGLang 1.0 needs torchvision to import this, and no text goes through it.
sys.modules["sglang.srt.multimodal.token_space_mm_process.serving_processor"] = Mock()

from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.anthropic import protocol as anthropic
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai import protocol as openai
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.entrypoints.openai.serving_tokenize import OpenAIServingTokenize
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs


class Reached(BaseException):
    """A request has come as far as the scheduler."""


class Manager(TokenizerManager):
    def __init__(self, args):
        self.server_args = args
        self.init_model_config()
        self.init_tokenizer_and_processor()
        self.init_request_logging_and_dumping()

    def generate_request(self, request, *args, **kwargs):
        raise Reached(request.input_ids)


def start(model, setup):
    args = ServerArgs(
        model_path=model,
        served_model_name="smol",
        device="cpu",
        attention_backend="torch_native",
        chat_template=setup.get("template"),
        reasoning_parser=setup.get("reasoning_parser"),
        tool_call_parser=setup.get("encoder", "").replace("_", "") or "hermes",
    )
    publish(args, role="tokenizer")
    manager, templates = Manager(args), TemplateManager()
    templates.initialize_templates(manager, model, args.chat_template, None)
    http_server.set_global_state(SimpleNamespace(tokenizer_manager=manager))
    chat = OpenAIServingChat(manager, templates)
    messages = AnthropicServing(chat)
    routes = {
        "/tokenize": (OpenAIServingTokenize(manager, templates).handle_request, openai.TokenizeRequest),
        "/v1/chat/completions": (chat.handle_request, openai.ChatCompletionRequest),
        "/v1/responses": (OpenAIServingResponses(manager, templates).create_responses, openai.ResponsesRequest),
        "/v1/messages": (messages.handle_messages, anthropic.AnthropicMessagesRequest),
        "/v1/messages/count_tokens": (messages.handle_count_tokens, anthropic.AnthropicCountTokensRequest),
    }

    async def answer(route, body):
        if route == "/model_info":
            return {key: value for key, value in (await http_server.model_info()).items() if "path" not in key}
        handle, shape = routes[route]
        try:
            reply = await handle(shape(**body), None)
            if hasattr(stream := getattr(reply, "body_iterator", reply), "__aiter__"):
                raise ValueError([event async for event in stream])
        except Reached as reached:
            return {"tokens": list(reached.args[0])}
        if hasattr(reply, "model_dump"):
            return {"tokens": reply.tokens}
        if reply.status_code != 200:
            raise ValueError(reply.body)
        return json.loads(reply.body)

    return answer


serve(start)
