"""Requests at temperature 0 on the four APIs, sent with no SDK so that a reply which is cut or fails can be read."""

import json
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection, HTTPMessage, IncompleteRead
from secrets import token_hex
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.engines_real.setups import MODEL
from tests.engines_real.traffic import asked

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TOKENS = 8

_PATIENCE_S = 120  # less than an engine waits for a leg that never comes
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


class Reply(NamedTuple):
    status: int
    headers: HTTPMessage
    parts: list
    """The body, or a stream's events."""
    has_ended: bool

    @property
    def is_whole(self):
        """Nothing tells its client of a failure."""
        return self.status == 200 and self.has_ended and not any(part.get("error") for part in self.parts)

    @property
    def texts(self):
        texts = defaultdict(str)
        for part in self.parts:
            for index, text in _pieces(part):
                texts[index] += text or ""
        return [texts[index] for index in sorted(texts)]

    @property
    def usage(self):
        holders = [part.get("response") or part.get("message") or part for part in self.parts]
        return {key: value for holder in holders for key, value in (holder.get("usage") or {}).items()}

    @property
    def cached(self):
        details = self.usage.get("prompt_tokens_details") or self.usage.get("input_tokens_details") or {}
        return details.get("cached_tokens") or self.usage.get("cache_read_input_tokens") or 0

    @property
    def matched(self):
        return int(self.headers["x-adp-matched-tokens"])

    @property
    def prefill_rank(self):
        return self.headers["x-adp-prefill-rank"]

    @property
    def rank(self):
        return self.headers["x-adp-rank"]


def _pieces(part):
    match part:
        case {"choices": choices}:
            holders = [(one["index"], one.get("message") or one.get("delta") or one) for one in choices]
            return [(index, holder.get("content") or holder.get("text")) for index, holder in holders]
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            return [(0, text)]
        case {"output": [{"content": blocks}]} | {"type": "message", "content": blocks}:
            return [(0, block["text"]) for block in blocks]
    return []


class Ask(NamedTuple):
    route: str
    body: dict

    @classmethod
    def of(cls, route, text, **fields):
        """Under a salt that no server has seen."""
        own = {
            CHAT: {"messages": [asked(text)], "max_tokens": TOKENS},
            COMPLETIONS: {"prompt": text, "max_tokens": TOKENS},
            RESPONSES: {"input": text, "max_output_tokens": TOKENS},
            MESSAGES: {"messages": [asked(text)], "max_tokens": TOKENS},
        }
        return cls(route, {"model": MODEL, "temperature": 0, "cache_salt": token_hex(8), **own[route], **fields})

    def but(self, **fields):
        return Ask(self.route, self.body | fields)

    def send(self, url):
        wants_usage = self.body.get("stream") and self.route in (CHAT, COMPLETIONS)
        body = self.body | ({"stream_options": {"include_usage": True}} if wants_usage else {})
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=_PATIENCE_S)) as connection:
            connection.request("POST", self.route, json.dumps(body), {"content-type": "application/json"})
            with connection.getresponse() as reply:
                try:
                    data, is_cut = reply.read(), False
                except IncompleteRead as error:
                    data, is_cut = error.partial, True
                except ConnectionResetError:
                    data, is_cut = b"", True
        if reply.headers.get_content_type() != "text/event-stream":
            return Reply(reply.status, reply.headers, [] if is_cut else [json.loads(data)], not is_cut)
        lines = data.split(b"\n")[:-1]
        events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
        has_last = b"data: [DONE]" in lines or any(event.get("type") in _LAST_EVENTS for event in events)
        return Reply(reply.status, reply.headers, events, has_last and not is_cut)
