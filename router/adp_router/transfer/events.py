"""A whole reply as a stream's events, for a client that asked for a stream and is answered by its prefill leg."""

from collections.abc import Iterator
from typing import Any

import orjson

from adp_router.prompts.apis import Api


def as_events(api: Api, reply: dict[str, Any], *, with_usage: bool) -> bytes:
    if api is Api.RESPONSES:
        events = ({**event, "sequence_number": at} for at, event in enumerate(_of_response(reply)))
        return b"".join([b"event: %b\ndata: %b\n\n" % (one["type"].encode(), orjson.dumps(one)) for one in events])
    usage, chunk = reply.get("usage"), {key: value for key, value in reply.items() if key != "usage"}
    if api is Api.CHAT:
        chunk |= {"object": "chat.completion.chunk", "choices": [*map(_as_delta, reply["choices"])]}
    chunks = [chunk, chunk | {"choices": [], "usage": usage}] if with_usage else [chunk]
    return b"".join([b"data: %b\n\n" % orjson.dumps(one) for one in chunks]) + b"data: [DONE]\n\n"


def _as_delta(choice: dict[str, Any]) -> dict[str, Any]:
    delta = dict(choice.get("message") or {})
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
    return {key: value for key, value in choice.items() if key != "message"} | {"delta": delta}


def _of_response(reply: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {"type": "response.created", "response": reply | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(reply.get("output") or ()):
        is_message = item.get("type") == "message"
        opened = item | {"content": []} if is_message else item
        yield {"type": "response.output_item.added", "output_index": index, "item": opened}
        for at, part in enumerate(item.get("content") or () if is_message else ()):
            place = {"item_id": item.get("id"), "output_index": index, "content_index": at}
            yield {"type": "response.content_part.added", **place, "part": part | {"text": ""}}
            yield {"type": "response.output_text.delta", **place, "delta": part.get("text", ""), "logprobs": []}
            yield {"type": "response.output_text.done", **place, "text": part.get("text", ""), "logprobs": []}
            yield {"type": "response.content_part.done", **place, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    ending = "incomplete" if reply.get("status") == "incomplete" else "completed"
    yield {"type": f"response.{ending}", "response": reply}
