"""What was sent, as a text that the next turn extends. It is matched where the engine's ids cannot be had.

Whatever a template might print makes a difference to it. What clients change from turn to turn does not: Claude Code's
billing line and cache marks, the ids of Codex's items, and earlier reasoning, which either may drop or replace.
"""

from collections.abc import Iterator

from adp_router.prompts.apis import Api
from adp_router.prompts.bodies import (
    BILLING_HEADER,
    TEXT_TYPES,
    Json,
    UnreadableError,
    input_items,
    listed,
    text_part,
    written,
)
from adp_router.prompts.dialects import vllm
from adp_router.prompts.media import Media

_PASSING_KEYS = frozenset({"cache_control", "id", "status", "encrypted_content", "type", "role", "content", "output"})
_REASONING = ("thinking", "redacted_thinking", "reasoning")
_MEDIA = ("image", "document", "input_image", "input_file", "input_audio", "image_url")


def of_chat(body: Json, media: Media) -> str:
    tools = body.get("tools")
    texts = [written(tools).decode()] if tools else []
    for message in vllm.normalise_messages(body, False, media):
        texts += ("\x1e", message.pop("role"), "\x1f", message.pop("content"))
        if message:
            texts += ("\x1f", repr(message))
    return "".join(texts)


def of_agent(api: Api, body: Json, media: Media) -> str:
    """Of a Messages or Responses request. It needs no conversion, so items of any type will do."""
    items = listed(body["messages"]) if api is Api.MESSAGES else input_items(body)
    if not items:
        raise UnreadableError("no messages")
    tools = [{key: value for key, value in tool.items() if key != "cache_control"} for tool in body.get("tools") or ()]
    texts = [written(tools).decode()] if tools else []
    texts += _content(body.get("system" if api is Api.MESSAGES else "instructions"), media)
    for item in items:
        if item.get("type") not in _REASONING and not item.get("clear_at"):
            texts += ("\x1e", item.get("role") or item["type"], *_item(item, media))
    return "".join(texts)


def _item(item: Json, media: Media) -> Iterator[str]:
    if details := {key: value for key, value in item.items() if key not in _PASSING_KEYS and value is not None}:
        yield written(details).decode()
    yield from _content(item.get("content") or item.get("output"), media)


def _content(content: object, media: Media) -> Iterator[str]:
    for given in content if isinstance(content, list) else [content] if content else []:
        part = given if isinstance(given, dict) else text_part(str(given))
        if (kind := part.get("type")) in TEXT_TYPES:
            if text := part["text"].partition("\n")[2] if part["text"].startswith(BILLING_HEADER) else part["text"]:
                yield from ("\x1f", text)
        elif kind in _MEDIA:
            yield media.mark(part)
        elif kind not in _REASONING:
            yield from ("\x1d", str(kind), *_item(part, media))
