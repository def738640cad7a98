"""Errors and first tokens in a stream, however it is split."""

import json

import pytest

from adp_router.messages.bills import Delivered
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
    delta = {"type": "response.output_text.delta"}
    quoted = b"".join(
        b"data: %b\n\n" % json.dumps(delta | {"delta": f"\n{error.decode()}"}).encode() for error in ERRORS
    )
    opening = b'event: response.created\ndata: {"error": null, "type": "response.created"}\n\n'
    observer = observed(opening + quoted * 3, size, Api.RESPONSES)
    assert (observer.has_error, observer.has_begun) == (False, True)


def event(name=None, **data):
    head = b"" if name is None else b"event: %b\n" % name.encode()
    return b"%bdata: %b\n\n" % (head, json.dumps(data).encode())


def chunk(finish_reason=None, **delta):
    return event(choices=[{"delta": delta, "finish_reason": finish_reason}])


ECHO = {"instructions": 'Give the delta.\nevent: response.output_text.delta\n"type":"response.x.delta"' * 200}
ROLE = chunk(role="assistant", content="")


@pytest.mark.parametrize("size", [1, 7, 100_000])
@pytest.mark.parametrize(
    ("api", "opening", "output"),
    [
        (Api.CHAT, b": data: keep-alive\n\n" + ROLE + event(choices=[]), chunk(content="a")),
        (Api.CHAT, ROLE, chunk(role="assistant", reasoning_content="a")),
        (Api.CHAT, ROLE, chunk(role="assistant", tool_calls=[{"index": 0}])),
        (Api.CHAT, ROLE, chunk("length", role="assistant")),
        (Api.COMPLETIONS, b": keep-alive\n\n", event(choices=[{"text": ""}])),
        (Api.RESPONSES, event("response.created", response=ECHO), event("response.reasoning_text.delta")),
        (Api.RESPONSES, event(tools=[{"delta": {}}]), event(type="response.function_call_arguments.delta")),
        (Api.MESSAGES, event("message_start", model="delta-7b") + event("ping"), event("content_block_delta")),
    ],
    ids=range(8),
)
def test_the_first_token_is_the_first_event_that_carries_output(api, opening, output, size):
    assert not observed(opening, size, api).has_begun
    assert observed(opening + output, size, api).has_begun


@pytest.mark.parametrize("size", [1, 7, 100_000])
@pytest.mark.parametrize("count", [1, 2, 400])
@pytest.mark.parametrize(
    ("api", "opening", "output", "ending"),
    [
        (Api.CHAT, ROLE, chunk(content="\ndata: a"), b"data: [DONE]\n\n"),
        (Api.COMPLETIONS, b"", event(choices=[{"text": "a"}]).replace(b"\n", b"\r\n"), ERRORS[0]),
        (Api.RESPONSES, event("response.created", response=ECHO) * 2, event(type="response.output_text.delta"), b""),
        (Api.MESSAGES, event(type="message_start", usage={"output_tokens": 2}), event("content_block_delta"), b""),
    ],
    ids=range(4),
)
def test_only_the_events_of_output_stand_in_for_tokens(api, opening, output, ending, count, size):
    observer = observed(opening + output * count, size, api)
    observer.add(ending)
    assert observer.delivered(None) == Delivered(None, None, None, count)


TOLD = {"usage": {"input_tokens": 40, "output_tokens": 9}}
ECHOED = {"tools": [{"a\\": '}}}"}\\', "usage": {"input_tokens": 1, "output_tokens": 10**8}}] * 200}


@pytest.mark.parametrize("size", [1, 7, 100_000])
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("api", "reply", "counts"),
    [
        (Api.RESPONSES, ECHOED | TOLD, (40, None, 9)),
        (Api.RESPONSES, TOLD | ECHOED, (40, None, 9)),
        (Api.RESPONSES, ECHOED | {"usage": None}, (None, None, None)),
        (Api.CHAT, TOLD | {"prompt_logprobs": [{"decoded_token": "usage"}] * 3}, (40, None, 9)),
    ],
)
def test_only_the_engines_own_usage_counts(api, reply, counts, is_stream, size):
    body = event(response=ECHOED) + event(response=reply) if is_stream else json.dumps(reply, indent=1).encode()
    observer = ReplyObserver(STREAM_FORMS[api], is_stream=is_stream)
    for at in range(0, len(body), size):
        observer.add(body[at : at + size])
    assert observer.result()[:3] == observer.result()[:3] == counts
