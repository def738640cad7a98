"""What the relay needs to know of a reply beyond its framing."""

from typing import NamedTuple, Protocol

import orjson

from adp_router.prompts.apis import Api

_CUT = "The engine's stream broke off before its end."


class Rewriter(Protocol):
    """Changes a successful reply on its way."""

    def feed(self, data: bytes) -> bytes: ...

    def rest(self) -> bytes:
        """What it still holds when the reply has ended."""


class StreamForm(NamedTuple):
    """The events of an API."""

    first_token_mark: bytes
    """Some APIs open a stream before the prefill. There, the first event that holds this is the first token."""
    end_marks: tuple[bytes, ...]
    """Only the last event holds one: in a model's own text, quotes and line ends are escaped."""
    cut_event: bytes
    """Tells the client that the stream is not whole, in a way that the API's SDK raises."""


_ERROR = {"message": _CUT, "type": "server_error", "param": None, "code": "stream_cut"}
_OPENAI = StreamForm(b"data:", (b"\ndata: [DONE]", b"\ndata:[DONE]"), b"data: %b\n\n" % orjson.dumps({"error": _ERROR}))
STREAM_FORMS: dict[Api | None, StreamForm] = {
    None: _OPENAI._replace(first_token_mark=b"", end_marks=(b"",)),
    Api.CHAT: _OPENAI,
    Api.COMPLETIONS: _OPENAI,
    Api.EMBEDDINGS: _OPENAI,
    Api.RESPONSES: StreamForm(
        b"delta",
        tuple(b'"response.%b"' % end for end in (b"completed", b"incomplete", b"failed")),
        b"event: error\ndata: %b\n\n" % orjson.dumps({**_ERROR, "type": "error", "error": _ERROR}),
    ),
    Api.MESSAGES: StreamForm(
        b"delta",
        (b'"message_stop"',),
        b"event: error\ndata: %b\n\n"
        % orjson.dumps({"type": "error", "error": {"type": "api_error", "message": _CUT}}),
    ),
}
