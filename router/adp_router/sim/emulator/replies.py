"""Chat and completion replies in vLLM's shape, whole or as a stream."""

import secrets
import time
from typing import Any

import orjson

from adp_router.sim.emulator.bodies import ChatBody, Sampling
from adp_router.sim.emulator.sequences import Generation

DONE = b"data: [DONE]\n\n"
_FINGERPRINT = "adp-router-emulator"


def event(data: Any) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


class Reply:
    def __init__(self, body: Sampling, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._chat = isinstance(body, ChatBody)
        self._finish_reason = "stop" if self._chat and body.token_limit is None else "length"
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(8)}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": generation.namespace.adapter or generation.namespace.model,
        }

    def whole(self) -> dict[str, Any]:
        words = [self._generation.word(at) for at in range(self._generation.output_tokens)]
        text = "".join(text for _, text in words)
        said = {"message": {"role": "assistant", "content": text, "refusal": None}} if self._chat else {"text": text}
        choice = self._choice(said, [token for token, _ in words], last=True)
        reply = {**self._head, "choices": [choice], "system_fingerprint": _FINGERPRINT, "usage": self._usage()}
        (reply if self._chat else choice)["prompt_token_ids"] = self._prompt_ids()
        return reply

    def events(self, first: int, end: int) -> bytes:
        """The stream from token `first` up to `end`, with what opens it before token 0 and closes it after the last."""
        total = self._generation.output_tokens
        events = []
        if first == 0 and self._chat:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            events.append(event({**self._head, "choices": [role], "prompt_token_ids": self._prompt_ids()}))
        for at in range(first, end):
            token, text = self._generation.word(at)
            said = {"delta": {"content": text}} if self._chat else {"text": text}
            events.append(event({**self._head, "choices": [self._choice(said, [token], last=at + 1 == total)]}))
        if end == total:
            if self._body.stream_options and self._body.stream_options.include_usage:
                usage = {"usage": self._usage(), "system_fingerprint": _FINGERPRINT}
                events.append(event({**self._head, "choices": [], **usage}))
            events.append(DONE)
        return b"".join(events)

    def _choice(self, said: dict[str, Any], tokens: list[int], *, last: bool) -> dict[str, Any]:
        ending = {"finish_reason": self._finish_reason, "stop_reason": None} if last else {"finish_reason": None}
        token_ids = tokens if self._body.return_token_ids else None
        return {"index": 0, **said, "logprobs": None, **ending, "token_ids": token_ids}

    def _prompt_ids(self) -> list[int] | None:
        return self._generation.tokens[: self._generation.prompt_tokens] if self._body.return_token_ids else None

    def _usage(self) -> dict[str, Any]:
        generation, params = self._generation, self._body.kv_transfer_params
        cached_tokens = generation.cached_tokens
        if generation.is_transferred and params is not None:
            told = params.remote_prefill_cached_tokens
            cached_tokens = generation.prompt_tokens - 1 if told is None else told
        return {
            "prompt_tokens": generation.prompt_tokens,
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
            "completion_tokens": generation.output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
