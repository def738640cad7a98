"""One request in flight, as both its client and the stub that serves it see it."""

import asyncio
import time
from functools import cache

import orjson

from .traffic import MODEL, Request

UNSTREAMED_TOKENS = 40

_DONE = b"data: [DONE]\n\n"
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_REPLY = {"id": "chatcmpl-b64fed808be8d126", "created": 1_700_000_000, "model": MODEL}


class BenchError(Exception):
    """A measurement cannot be made, or would not be true."""


class UnsupportedError(BenchError):
    """The router refuses this kind of request."""


def json_reply(body: bytes, status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


def verify_status(status: int, body: bytes) -> None:
    if status != 200:
        kind = UnsupportedError if status in (400, 422) else BenchError
        raise kind(f"status {status}: {body[:200].decode(errors='replace')}")


def _event(**fields: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps({**_REPLY, "object": "chat.completion.chunk", **fields})


@cache
def _token_event(number: int) -> bytes:
    delta = {"content": f" w{number}"}
    return _event(choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, "token_ids": None}])


class Call:
    """The stub sends an event only once the client has the one before, so no router can read two at once."""

    def __init__(self, request: Request, pause_s: float = 0.0) -> None:
        self.request = request
        self.events_left = request.events
        self.delays_s: list[float] = []
        """For each event, the time from the stub to the client."""
        self._pause_s = pause_s
        self._bodies: list[bytes] = []
        self._sent: list[bytes] = []
        self._received: list[bytes] = []
        self._bytes_under_way = 0
        self._sent_at_s = 0.0

    def serve(self, stub: asyncio.Transport, body: bytes, cached_tokens: int) -> None:
        self._bodies.append(body)
        self._stub = stub
        self._usage = self.usage(self.request.events or UNSTREAMED_TOKENS, cached_tokens)
        if self.request.events:
            self._send_event(_STREAM_HEAD)
            return
        text = f"The answer to request {self.request.serial}." + " And so on." * 12
        choice: dict[str, object]
        if b"chat" in self.request.path:
            kind, choice = "chat.completion", {"message": {"role": "assistant", "content": text}}
        else:
            kind, choice = "text_completion", {"text": text}
        choices = [{"index": 0, **choice, "finish_reason": "stop"}]
        self._sent.append(orjson.dumps({**_REPLY, "object": kind, "choices": choices, "usage": self._usage}))
        stub.write(json_reply(self._sent[-1]))

    def usage(self, made: int, cached_tokens: int) -> dict[str, object]:
        return {
            "prompt_tokens": self.request.prompt_tokens,
            "total_tokens": self.request.prompt_tokens + made,
            "completion_tokens": made,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def receive(self, data: bytes) -> None:
        self._received.append(data)
        self._bytes_under_way -= len(data)
        if self.events_left and not self._bytes_under_way:
            self.delays_s.append(time.perf_counter() - self._sent_at_s)
            if self._pause_s:
                asyncio.get_running_loop().call_later(self._pause_s, self._send_event)
            else:
                self._send_event()

    def end_soon(self) -> None:
        self.events_left = min(self.events_left, 2)

    def verify(self, status: int) -> None:
        """Runs after the clock has stopped, as a body that was written anew takes longer to compare."""
        received = b"".join(self._received)
        verify_status(status, received)
        if len(self._bodies) != 1:
            raise BenchError(f"a request reached the stubs {len(self._bodies)} times")
        if self.events_left or received != b"".join(self._sent):
            raise BenchError("a reply is not the one that the stub sent")
        original = self.request.chat.opening + self.request.ending
        if self._bodies[0] != original and _prompt(self._bodies[0]) != _prompt(original):
            raise BenchError("a prompt is not the one that the client sent")

    def _send_event(self, head: bytes = b"") -> None:
        self.events_left -= 1
        if self.events_left > 1:
            event, end = _token_event(len(self._sent)), b""
        elif self.events_left:
            event, end = _event(choices=[], usage=self._usage), b""
        else:
            event, end = _DONE, b"0\r\n\r\n"
        self._sent.append(event)
        self._bytes_under_way = len(event)
        self._sent_at_s = time.perf_counter()
        if not self._stub.is_closing():
            self._stub.write(b"%b%x\r\n%b\r\n%b" % (head, len(event), event, end))


def _prompt(body: bytes) -> object:
    fields = orjson.loads(body)
    return fields.get("prompt") or [(message["role"], message["content"]) for message in fields.get("messages", ())]
