"""The request bodies that the emulator understands, and the tokens that they stand for."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, Field

from adp_router.sim.emulator.errors import ApiError
from adp_router.sim.tokenizer import encode

MAX_MODEL_LEN = 2**19
_MAX_SALT_CHARS = 128
TokenIds = list[Annotated[int, Field(ge=0, lt=2**32, strict=True)]]


class Part(BaseModel):
    type: str
    text: str = ""


class Call(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None

    def render(self) -> str:
        try:
            arguments = json.loads(self.arguments) if isinstance(self.arguments, str) else self.arguments
        except (ValueError, RecursionError):
            arguments = None
        return f"<call>{self.name} {json.dumps(arguments or {}, ensure_ascii=False)}</call>"


class ToolCall(BaseModel):
    function: Call


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[ToolCall] | None = None

    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        if any(part.type != "text" for part in self.content):
            raise ApiError("The emulated model is not a multimodal model.", "messages")
        return "\n".join(part.text for part in self.content)


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: str = "function"
    function: Function

    def render(self) -> str:
        function = self.function.model_dump(exclude={"strict"} if self.function.strict is None else None)
        return json.dumps({"type": self.type, "function": function}, ensure_ascii=False)


class Conversation(BaseModel):
    """Writes out what the tokenizer's chat template gives, after the changes that vLLM makes to the messages."""

    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    def tokens(self) -> list[int]:
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
        turns = [
            (message.role, message.text() + "".join(call.function.render() for call in message.tool_calls or ()))
            for message in self.messages
        ]
        if any(role == "developer" for role, _ in turns):
            instructions = "\n\n".join(text for role, text in turns if role in ("system", "developer"))
            turns = [("system", instructions), *(turn for turn in turns if turn[0] not in ("system", "developer"))]
        if self.tools:
            turns.insert(0, ("tools", "".join(tool.render() + "\n" for tool in self.tools)))
        text = "<|im_end|>\n".join(f"<|im_start|>{role}\n{text}" for role, text in turns)
        if not self.continue_final_message:
            text += "<|im_end|>\n"
        if self.add_generation_prompt:
            thinks = (self.chat_template_kwargs or {}).get(
                "enable_thinking", self.reasoning_effort not in (None, "none")
            )
            text += "<|im_start|>assistant\n" + ("<think>\n" if thinks else "")
        return encode(text.encode(errors="replace").decode())  # a tool call's arguments can escape a lone surrogate


class Text(BaseModel):
    prompt: str | TokenIds | list[str] | list[TokenIds]

    def tokens(self) -> list[int]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise ApiError("The emulator takes one prompt in a request.", "prompt")
            prompt = prompt[0]
        return encode(prompt) if isinstance(prompt, str) else list(prompt)


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class TransferParams(BaseModel):
    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    remote_engine_id: str | None = None
    remote_request_id: str | None = None
    remote_host: str | None = Field(None, pattern=r"^[\w.:-]+$")
    remote_port: int | None = None
    remote_prefill_cached_tokens: int | None = None


class Sampling(BaseModel):
    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    n: int | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = False
    kv_transfer_params: TransferParams | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def check(self, prompt_tokens: int) -> None:
        def refuse(param: str, message: str, value: object = None) -> ApiError:
            return ApiError(f"{message} (parameter={param}{'' if value is None else f', value={value}'})", param)

        salt, limit = self.cache_salt, self.token_limit
        if salt == "":
            raise refuse("cache_salt", "Parameter 'cache_salt' must be a non-empty string if provided.")
        if salt and (len(salt) > _MAX_SALT_CHARS or set(salt) & set("@/\\\0")):
            rule = f"must be at most {_MAX_SALT_CHARS} characters and must not contain '@', '/', '\\\\', or NUL"
            raise refuse("cache_salt", f"Parameter 'cache_salt' {rule}.")
        if (self.temperature or 0) < 0:
            raise refuse("temperature", f"temperature must be non-negative, got {self.temperature}.", self.temperature)
        if limit is not None and limit < 1:
            raise refuse("max_tokens", f"max_tokens must be at least 1, got {limit}.", limit)
        if self.n not in (None, 1):
            raise refuse("n", "The emulator makes one choice for a request.", self.n)
        if self.stream_options and not self.stream:
            raise refuse("stream_options", "Stream options can only be defined when `stream=True`.")
        if not prompt_tokens:
            raise ApiError("The decoder prompt cannot be empty")
        if prompt_tokens + (limit or 1) > MAX_MODEL_LEN:
            asked = f"your prompt contains {prompt_tokens} input tokens and you requested {limit or 1} output tokens"
            message = f"This model's maximum context length is {MAX_MODEL_LEN} tokens. However, {asked}."
            raise refuse("input_tokens", message, prompt_tokens)


class ChatBody(Conversation, Sampling):
    pass


class CompletionBody(Text, Sampling):
    pass


class TokenizeBody(BaseModel):
    model: str | None = None
    messages: Any = None


class ReadBody(BaseModel):
    engine_id: str
    request_id: str


class ProbeBody(BaseModel):
    model: str
    adapter: str | None = None
    cache_salt: str | None = None
    tokens_b64: str
