"""One answer in the shape of each generating API, whole or as events."""

import json

from tests.support.routers import CHAT, COMPLETIONS

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
PROMPT_TOKENS = 40


def whole(route, texts, cached, *, is_cut):
    """`is_cut`: it has ended on its limit."""
    head = {"id": "resp_1", "model": "emulated"}
    if route == MESSAGES:
        usage = {"input_tokens": PROMPT_TOKENS - cached, "output_tokens": 2, "cache_read_input_tokens": cached}
        message = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": texts[0]}]}
        return head | message | {"stop_reason": "max_tokens" if is_cut else "end_turn", "usage": usage}
    if route == RESPONSES:
        part = {"type": "output_text", "text": texts[0], "annotations": []}
        item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
        usage = {"input_tokens": PROMPT_TOKENS, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": 2}
        status = "incomplete" if is_cut else "completed"
        return head | {"object": "response", "status": status, "output": [item], "usage": usage}
    said = [{"message": {"role": "assistant", "content": text}} if route == CHAT else {"text": text} for text in texts]
    choices = [{"index": at, **one, "finish_reason": "length" if is_cut else "stop"} for at, one in enumerate(said)]
    details = {"cached_tokens": cached}
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": 2, "prompt_tokens_details": details}
    kind = "chat.completion" if route == CHAT else "text_completion"
    return head | {"object": kind, "choices": choices, "usage": usage}


def streamed(route, text, cached, *, with_usage):
    """The events up to the first token, and the rest."""
    reply = whole(route, [text], cached, is_cut=False)
    if route == MESSAGES:
        first = [
            {"type": "message_start", "message": reply | {"content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        ]
        rest = [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": reply["usage"]},
            {"type": "message_stop"},
        ]
    elif route == RESPONSES:
        [item], place = reply["output"], {"output_index": 0, "content_index": 0, "item_id": "msg_1"}
        first = [
            {"type": "response.created", "response": reply | {"output": [], "usage": None}},
            {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
            {"type": "response.content_part.added", **place, "part": item["content"][0] | {"text": ""}},
            {"type": "response.output_text.delta", **place, "delta": text},
        ]
        rest = [{"type": "response.completed", "response": reply}]
    else:
        said = {"delta": {"role": "assistant", "content": text}} if route == CHAT else {"text": text}
        chunk = {"id": reply["id"], "object": "chat.completion.chunk" if route == CHAT else reply["object"]}
        first = [chunk | {"choices": [{"index": 0, **said, "finish_reason": "stop"}]}]
        rest = [chunk | {"choices": [], "usage": reply["usage"]}] * with_usage
        return _events(first), _events(rest) + b"data: [DONE]\n\n"
    return _events(first), _events(rest)


def _events(events):
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    return "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True)).encode()
