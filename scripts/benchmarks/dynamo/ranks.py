"""The stubs as the ranks of a Dynamo worker: they take a prompt's tokens, and answer with tokens."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import orjson
from msgspec import msgpack

from ..calls import UNSTREAMED_TOKENS, BenchError, Call, verify_status
from ..stubs import Stubs
from ..traffic import Request

Output = dict[str, Any]

_MOST_MISSES = 0.8
_LEAST_FORESEEN = 0.9


class Word(NamedTuple):
    token: int
    text: str


class TokenCall(Call):
    """The frontend writes the reply, so it is judged by what it says and not by its bytes.

    A stream has as many events as a stub's: one for each token, the usage, and its end. A rank sends a token only once
    the client has the one before. A reply that is not streamed leaves the rank in one piece.
    """

    def __init__(self, words: Sequence[Word], request: Request) -> None:
        super().__init__(request)
        self.is_served = False
        self._words = list(islice(cycle(words), request.events - 2 if request.events else UNSTREAMED_TOKENS))
        self._words_sent = 0

    def has_prompt(self, packed: bytes) -> bool:
        chat, new = self.request.chat.tokens, self.request.new_tokens
        return len(packed) == chat.nbytes + new.nbytes and packed.endswith(new.data) and packed.startswith(chat.data)

    def generate(self, send: Callable[[Output], None], cached_tokens: int) -> None:
        self.is_served, self._send = True, send
        self._usage = self.usage(len(self._words), cached_tokens)
        self._send_words(1 if self.request.events else len(self._words))

    def receive(self, data: bytes) -> None:
        self._received.append(data)
        if self.is_served and self._words_sent < len(self._words) and data.endswith(b"\n\n"):
            self._send_words(1)

    def verify(self, status: int) -> None:
        received = b"".join(self._received)
        verify_status(status, received)
        if not self.is_served:
            raise BenchError("a prompt's tokens did not reach a rank")
        texts = [word.text for word in self._words]
        expected = texts if self.request.events else ["".join(texts)], _counts(self._usage)
        try:
            said, usage = _read_stream(received) if self.request.events else _read_whole(received)
            is_right = (said, _counts(usage)) == expected
        except (ValueError, LookupError, TypeError):
            is_right = False
        if not is_right:
            raise BenchError(f"a reply is not the one that the rank sent: {received[-300:].decode(errors='replace')}")

    def _send_words(self, number: int) -> None:
        output: Output = {
            "token_ids": [word.token for word in self._words[self._words_sent : self._words_sent + number]]
        }
        self._words_sent += number
        if self._words_sent == len(self._words):
            output |= {"finish_reason": "stop", "completion_usage": self._usage}
        self._send(output)


def _read_whole(body: bytes) -> tuple[list[str], Any]:
    reply = orjson.loads(body)
    (choice,) = reply["choices"]
    return [choice["message"]["content"] if "message" in choice else choice["text"]], reply["usage"]


def _read_stream(body: bytes) -> tuple[list[str], Any]:
    *events, end, rest = body.split(b"\n\n")
    if end != b"data: [DONE]" or rest:
        raise ValueError("the stream has no end")
    *chunks, last = (orjson.loads(event.removeprefix(b"data: ")) for event in events)
    return [chunk["choices"][0]["delta"]["content"] for chunk in chunks], last["usage"]


def _counts(usage: Any) -> tuple[int, int, int]:
    return usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


class Ranks:
    """Each endpoint of the stubs is one rank. worker.py has the format of the messages."""

    def __init__(self, stubs: Stubs) -> None:
        self._stubs = stubs
        self._later_turns = self._misses = 0
        self._misses_by_chance = 0.0
        self._held_share = 0.0

    def audit(self, foreseen_share: float) -> str:
        """`foreseen_share` is the share of a prompt that the router expected its rank to hold, summed over requests.

        Dynamo's policy gives up a hit for a rank with less load, so its misses are set against those of a blind choice.
        """
        if not self._later_turns:
            return "no chat came twice"
        summary = f"{self._later_turns - self._misses} of {self._later_turns} later turns hit"
        summary += f" ({self._later_turns - self._misses_by_chance:.0f} would by chance)"
        if self._held_share:
            summary += f", and its router foresaw {foreseen_share / self._held_share:.0%} of what the ranks held"
        if self._misses > _MOST_MISSES * self._misses_by_chance or foreseen_share < _LEAST_FORESEEN * self._held_share:
            raise BenchError(f"it did not route by its KV events: {summary}")
        return summary

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def send(number: int, output: Output) -> None:
            message = msgpack.encode([number, output])
            if not writer.is_closing():
                writer.write(len(message).to_bytes(4) + message)

        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                number, rank, packed = msgpack.decode(await reader.readexactly(size))
                self._generate(rank, packed, partial(send, number))

    def _generate(self, rank: int, packed: bytes, send: Callable[[Output], None]) -> None:
        """A worker is not told a request's serial number, so the prompt itself must tell whose it is."""
        for call in self._stubs.calls.values():
            if isinstance(call, TokenCall) and not call.is_served and call.has_prompt(packed):
                call.generate(send, self._admit(rank, call.request))
                return
        send({"token_ids": [], "finish_reason": {"error": "no client waits with this prompt"}})

    def _admit(self, rank: int, request: Request) -> int:
        """Gives the tokens that were cached."""
        chat, ranks = request.chat, len(self._stubs.ports)
        holders = sum((other, int(chat.keys[0])) in self._stubs.holdings for other in range(ranks))
        is_held = self._stubs.hold(rank, 0, chat)
        self._stubs.publish(rank, request, is_held, rank)
        if holders:
            self._later_turns += 1
            self._misses += not is_held
            self._misses_by_chance += 1 - holders / ranks
        self._held_share += chat.block_tokens * is_held / request.prompt_tokens
        return chat.block_tokens * is_held
