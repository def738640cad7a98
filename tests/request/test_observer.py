"""Errors and first tokens in a stream, however it is split."""

import json

import pytest

from adp_router.prompts.apis import Api
from adp_router.request.observer import ReplyObserver
from adp_router.request.rewriting import STREAM_FORMS

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
ERRORS = [
    b'data: {"error": {"message": "x", "code": 500}}\n\n',
    b'data:{"error":"x"}\r\n\r\n',
    b'data: {"object": "error", "message": "x"}\n\n',
    b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n',
    b'event: response.failed\ndata: {"response": {"instructions": "%b"}}\n\n' % (b"x" * 9000),
    b'data: {"type": "response.failed", "response": {}}\n\n',
    b'error: {"code": 500}\n\n',
]


def observed(stream, size, api=Api.CHAT):
    observer = ReplyObserver(STREAM_FORMS[api], is_stream=True)
    for at in range(0, len(stream), size):
        (observer.add if observer.has_begun else observer.observe)(stream[at : at + size])
    observer.result()
    return observer


@pytest.mark.parametrize("size", [1, 7, 100_000])
@pytest.mark.parametrize("error", ERRORS, ids=range(len(ERRORS)))
def test_an_error_is_found_first_or_after_any_number_of_tokens(error, size):
    first = observed(b": ping\n\n" + error + b"data: [DONE]\n\n", size)
    assert (first.has_error, first.has_begun) == (True, False)
    for count in (1, 120, 125, 1000):
        assert observed(TOKEN * count + error + b"data: [DONE]\n\n", size).has_error


@pytest.mark.parametrize("size", [1, 7, 100_000])
def test_a_models_own_text_is_no_error(size):
    quoted = b"".join(b"data: %b\n\n" % json.dumps({"delta": f"\n{error.decode()}"}).encode() for error in ERRORS)
    opening = b'event: response.created\ndata: {"error": null, "type": "response.created"}\n\n'
    observer = observed(opening + quoted * 3, size, Api.RESPONSES)
    assert (observer.has_error, observer.has_begun) == (False, True)
