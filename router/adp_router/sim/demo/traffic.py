"""Seeded multi-turn chats of several tenants, and the client that holds them."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
import orjson

from adp_router.sim.tokenizer import WORDS

TENANTS = 4
TURNS = 5
_SEED = 0
_CHATS_PER_S = 12
_SYSTEM_WORDS = 800
_TIMEOUT = aiohttp.ClientTimeout(total=60)


@dataclass(frozen=True, slots=True)
class Turn:
    pause_s: float
    text: str
    reply_tokens: int


@dataclass(frozen=True, slots=True)
class Chat:
    salt: str
    system: str
    turns: tuple[Turn, ...]


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    ttft_s: float
    prompt_tokens: int
    cached_tokens: int
    predicted_tokens: int


class DemoError(Exception):
    """The demo cannot go on. Its text is meant for the user."""


def make_chats(count: int, seed: int = _SEED) -> list[Chat]:
    """Chats start at random times. Each opens with a document of its own, and goes on with short questions.

    All tenants have the same system prompt, so a router that ignored the salt would predict hits that do not happen.
    """
    rng = random.Random(seed)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    system = text(_SYSTEM_WORDS)
    chats = []
    start_s = 0.0
    for _ in range(count):
        start_s += rng.expovariate(_CHATS_PER_S)
        turns = [Turn(start_s, text(rng.randint(500, 5000)), rng.randint(8, 40))]
        turns += [Turn(rng.uniform(0.1, 0.5), text(rng.randint(20, 300)), rng.randint(8, 40)) for _ in range(TURNS - 1)]
        chats.append(Chat(f"tenant-{rng.randrange(TENANTS)}", system, tuple(turns)))
    return chats


async def send_chats(url: str, model: str, chats: list[Chat], on_answer: Callable[[], None]) -> list[Answer]:
    """Raises `DemoError` at the first request that fails."""
    answers = []

    async def hold(client: aiohttp.ClientSession, chat: Chat) -> None:
        messages = [{"role": "system", "content": chat.system}]
        for turn in chat.turns:
            await asyncio.sleep(turn.pause_s)
            messages.append({"role": "user", "content": turn.text})
            body = {"model": model, "messages": messages, "max_tokens": turn.reply_tokens, "cache_salt": chat.salt}
            answer = await _ask(client, {**body, "stream": True, "stream_options": {"include_usage": True}})
            messages.append({"role": "assistant", "content": answer.text})
            answers.append(answer)
            on_answer()

    connector = aiohttp.TCPConnector(limit=len(chats))
    try:
        async with (
            aiohttp.ClientSession(url, connector=connector, timeout=_TIMEOUT) as client,
            asyncio.TaskGroup() as group,
        ):
            for chat in chats:
                group.create_task(hold(client, chat))
    except* (DemoError, aiohttp.ClientError, TimeoutError) as failures:
        first = failures.exceptions[0]
        raise DemoError(f"a request failed: {str(first) or 'it timed out'}") from None
    return answers


async def _ask(client: aiohttp.ClientSession, body: dict[str, object]) -> Answer:
    pieces: list[str] = []
    usage = None
    sent_at = first_token_at = time.perf_counter()
    async with client.post("/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise DemoError(f"status {response.status}, {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = orjson.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise DemoError(f"the stream reported {chunk['error']}")
            usage = chunk.get("usage") or usage
            if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                if not pieces:
                    first_token_at = time.perf_counter()
                pieces.append(piece)
    if usage is None:
        raise DemoError("the stream ended early")
    return Answer(
        text="".join(pieces),
        ttft_s=first_token_at - sent_at,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
        predicted_tokens=int(response.headers.get("x-adp-matched-tokens", -1)),
    )
