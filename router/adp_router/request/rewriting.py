"""What the relay needs to know of a reply beyond its framing."""

import re
from typing import NamedTuple, Protocol

import orjson

from adp_router.prompts.apis import Api

_CUT = "The engine's stream broke off before its end."


class Rewriter(Protocol):
    """Changes a successful reply on its way."""

    def feed(self, data: bytes) -> bytes: ...

    def rest(self) -> bytes:
        """What it still holds when the reply has ended."""


class Chain(NamedTuple):
    first: Rewriter
    second: Rewriter

    def feed(self, data: bytes) -> bytes:
        return self.second.feed(self.first.feed(data))

    def rest(self) -> bytes:
        return self.second.feed(self.first.rest()) + self.second.rest()


class StreamForm(NamedTuple):
    """The events of an API."""

    output: re.Pattern[bytes]
    """Finds an event that carries output. Before it, and before the prefill, may come comments and opening events."""
    end_marks: tuple[bytes, ...]
    """Only the last event holds one: in a model's own text, quotes and line ends are escaped."""
    cut_event: bytes
    """Tells the client that the stream is not whole, in a way that the API's SDK raises."""


def _named(names: bytes) -> re.Pattern[bytes]:
    return re.compile(rb'\nevent: ?(?:%b)\r?\n|"type": ?"(?:%b)"' % (names, names))


# What is echoed or generated has its quotes and line ends escaped, so these match only the stream's own.
_CHUNK_WITH_OUTPUT = re.compile(
    rb'\ndata:(?![^\n]*(?:"role"|"choices": ?\[\]))[^\n]*\n'
    rb'|"(?:content|text|reasoning|reasoning_content|refusal|finish_reason)": ?"[^"]|"tool_calls": ?\[ ?\{'
)
_ERROR = {"message": _CUT, "type": "server_error", "param": None, "code": "stream_cut"}
_OPENAI = StreamForm(
    _CHUNK_WITH_OUTPUT, (b"\ndata: [DONE]", b"\ndata:[DONE]"), b"data: %b\n\n" % orjson.dumps({"error": _ERROR})
)
STREAM_FORMS: dict[Api | None, StreamForm] = {
    None: _OPENAI._replace(output=re.compile(rb"\n(?:[^\n]*\n|[^\n]{2048})"), end_marks=(b"",)),
    Api.CHAT: _OPENAI,
    Api.COMPLETIONS: _OPENAI,
    Api.EMBEDDINGS: _OPENAI,
    Api.RESPONSES: StreamForm(
        _named(rb"response\.(?:\w{1,64}\.delta|output_item\.done)"),
        tuple(b'"response.%b"' % end for end in (b"completed", b"incomplete", b"failed")),
        b"event: error\ndata: %b\n\n" % orjson.dumps({**_ERROR, "type": "error", "error": _ERROR}),
    ),
    Api.MESSAGES: StreamForm(
        _named(rb"(?:content_block|message)_delta"),
        (b'"message_stop"',),
        b"event: error\ndata: %b\n\n"
        % orjson.dumps({"type": "error", "error": {"type": "api_error", "message": _CUT}}),
    ),
}
