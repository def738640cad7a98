"""Chats and requests, with the tokens that an engine would make of them."""

import random
import re
from dataclasses import dataclass
from itertools import count, cycle
from pydoc_data.topics import topics

import numpy as np
import orjson

from adp_router.cache.kernels import Keys, chain
from adp_router.cache.keys import Scope, Tokens
from adp_router.prompts.files import ModelFiles

MODEL = "smol"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 16
MARK = b'"bench-'
"""Precedes a request's serial number in its body, where it survives a router that writes the body anew."""

_NEW_MESSAGE_CHARS = 200
_CORPUS_WORDS = 500_000


@dataclass(frozen=True)
class Workload:
    title: str
    messages: int
    message_chars: int
    requests: int
    """For each router in each round."""
    chats: int | None = 200
    """How many are in rotation. None makes a new one for each request."""
    events: int = 0
    as_token_ids: bool = False
    per_event: bool = False
    most_ratio: float | None = None
    """The target for our CPU time, against the cheaper of SMG and vllm-router."""
    most_sidecar_ratio: float | None = None
    """The target for a front and its sidecar together, against our single router."""
    most_scheduler_share: float | None = None
    """The target for the scheduler's share of the CPU time, with workers."""


WORKLOADS = {
    "event": Workload("One stream event", 3, 200, 64, events=2000, per_event=True, most_ratio=1.0),
    "turn": Workload(
        "A whole turn: a 48 KB chat and 343 events",
        21,
        2240,
        200,
        events=343,
        most_ratio=1.0,
        most_scheduler_share=0.05,
    ),
    "chat-48k": Workload("A 48 KB chat, not streamed", 21, 2240, 2000, most_ratio=1.0),
    "chat-400k": Workload("A 400 KB chat, not streamed", 177, 2220, 400, most_ratio=0.8),
    "chat-1k": Workload("A 1 KB chat, not streamed", 3, 200, 4000, most_ratio=1.25, most_sidecar_ratio=1.6),
    "unseen-48k": Workload("A 48 KB chat never seen before", 21, 2240, 400, chats=None),
    "token-ids": Workload("The token ids of a 48 KB chat", 21, 2240, 1000, as_token_ids=True),
    "chat-128k": Workload("A new turn of a 128k-token chat", 301, 2240, 200, chats=32),
}


@dataclass(frozen=True, eq=False)
class Chat:
    opening: bytes
    """The body of each of its requests, up to the new message."""
    tokens: Tokens
    keys: Keys

    @property
    def block_tokens(self) -> int:
        """Those of its tokens that fill whole blocks."""
        return len(self.keys) * BLOCK_SIZE


@dataclass(frozen=True)
class Request:
    serial: int
    path: bytes
    chat: Chat
    ending: bytes
    new_tokens: Tokens
    events: int

    @property
    def prompt_tokens(self) -> int:
        return len(self.chat.tokens) + len(self.new_tokens)


class Writer:
    """Makes up English-like text. It applies the model's template by itself, so that the audit checks the router's."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._tokenizer = ModelFiles(TOKENIZER).tokenizer()
        words = [word for word in " ".join(topics.values()).split() if re.fullmatch(r"[A-Za-z]+[.,]?", word)]
        self._corpus = " ".join(self._random.choices(words, k=_CORPUS_WORDS)).replace(". The", ".\n\nThe")
        self._serials = count()

    def chat(self, workload: Workload) -> Chat:
        texts = [self._text(workload.message_chars) for _ in range(workload.messages)]
        texts[0] = f"{next(self._serials)} {texts[0]}"  # no two chats share a block
        roles = ["system", *(("user", "assistant")[at % 2] for at in range(len(texts) - 1))]
        turns = list(zip(roles, texts, strict=True))
        history = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
        tokens = self._encode(f"{history}<|im_start|>user\n")
        if workload.as_token_ids:
            opening = orjson.dumps({"model": MODEL, "prompt": tokens.tolist()})
        else:
            opening = orjson.dumps({"model": MODEL, "messages": [{"role": r, "content": text} for r, text in turns]})
        return Chat(opening.removesuffix(b"]}") + b",", tokens, chain(tokens, Scope(MODEL).root_key(), BLOCK_SIZE))

    def request(self, workload: Workload, chat: Chat, events: int) -> Request:
        serial, text = next(self._serials), self._text(_NEW_MESSAGE_CHARS)
        tokens = self._encode(f"{text}<|im_end|>\n<|im_start|>assistant\n")
        if workload.as_token_ids:
            path, new = b"/v1/completions", orjson.dumps(tokens.tolist())[1:-1]
        else:
            path, new = b"/v1/chat/completions", orjson.dumps({"role": "user", "content": text})
        stream = b'true,"stream_options":{"include_usage":true}' if events else b"false"
        ending = b'%b],"max_tokens":4096,"stream":%b,"user":%b%d"}' % (new, stream, MARK, serial)
        return Request(serial, path, chat, ending, tokens, events)

    def _text(self, chars: int) -> str:
        start = self._random.randrange(len(self._corpus) - chars)
        return self._corpus[start : start + chars].strip()

    def _encode(self, text: str) -> Tokens:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)


class Traffic:
    """The requests of one workload. Each has a new last message."""

    def __init__(self, writer: Writer, workload: Workload) -> None:
        self.workload = workload
        self.chats = [writer.chat(workload) for _ in range(workload.chats or 0)]
        self._writer = writer
        self._rotation = cycle(self.chats)

    def first_turns(self) -> list[Request]:
        return [self._writer.request(self.workload, chat, 0) for chat in self.chats]

    def take(self, number: int) -> list[Request]:
        chats = (next(self._rotation, None) or self._writer.chat(self.workload) for _ in range(number))
        return [self._writer.request(self.workload, chat, self.workload.events) for chat in chats]
