"""Seeded chats, sent by the `openai` SDK."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from openai import OpenAI

from tests.engines_real.processes import PATIENCE_S
from tests.engines_real.setups import MODEL

BLOCK = 32
WORDS = ("apple", "bridge", "cloud", "door", "engine", "field", "garden", "island", "market", "paper", "river")
SYSTEM = {"role": "system", "content": "You name the odd word out, and say nothing more than that one word. " * 2}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": '{"word": "river"}'}}
_TURNS = 4


class Result(NamedTuple):
    rank: str
    matched: int
    cached: int
    prompt_tokens: int
    scope: tuple
    ids: list
    """The prompt's, where the engine gives them."""
    id: str | None

    @property
    def is_partial_hit(self):
        return 0 < self.cached < (self.prompt_tokens - 1) // BLOCK * BLOCK


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def asked(text):
    return {"role": "user", "content": text}


def connect(url):
    return OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE_S)


@dataclass
class Chat:
    model: str = "smol"
    salt: str | None = None
    has_tools: bool = False
    messages: list = field(default_factory=lambda: [SYSTEM])
    turns: int = 0

    def add_turn(self, rng):
        if self.has_tools and self.turns == 1:
            self.messages.append({"role": "assistant", "content": None, "tool_calls": [CALL]})
            self.messages.append({"role": "tool", "tool_call_id": CALL["id"], "content": words(rng, 10)})
        else:
            self.messages += [{"role": "assistant", "content": words(rng, 2)}] * bool(self.turns)
            self.messages.append(asked(words(rng, rng.randint(20, 34))))
        self.turns += 1
        return self

    def send(self, client, *, stream=False, wants_ids=True):
        raw = client.chat.completions.with_raw_response.create(
            model=self.model,
            messages=self.messages,
            max_tokens=1,
            extra_body={"return_token_ids": wants_ids, "cache_salt": self.salt},
            **({"tools": [TOOL]} if self.has_tools else {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
        )
        parts = list(raw.parse()) if stream else [raw.parse()]
        usage = parts[-1].usage
        return Result(
            raw.headers.get("x-adp-rank"),
            int(raw.headers.get("x-adp-matched-tokens", 0)),
            usage.prompt_tokens_details.cached_tokens,
            usage.prompt_tokens,
            (self.model, self.salt),
            getattr(parts[0], "prompt_token_ids", None),
            raw.headers.get("x-request-id"),
        )


def new_chat(rng):
    return Chat(rng.choice(["smol", "smol", "tuned"]), rng.choice([None, "red", "blue"]), rng.random() < 0.3)


def mixed(rng, count, live=6):
    """Mostly next turns. Some requests are repeated as they were, and some under a salt that is new."""
    chats = [new_chat(rng) for _ in range(live)]
    for number in range(count):
        at, draw = rng.randrange(live), rng.random()
        if chats[at].turns and draw < 0.25:
            yield replace(chats[at], salt=f"once-{number}") if draw < 0.04 else chats[at]
            continue
        if chats[at].turns == _TURNS:
            chats[at] = new_chat(rng)
        yield chats[at].add_turn(rng)


def chats(rng, count):
    """Next turns, repeats, repeats under a new salt, and old chats that come back after the caches have turned over."""
    live, ended = [], []
    for number in range(count):
        draw = rng.random()
        if len(live) < 5:
            opening = [SYSTEM, asked(words(rng, rng.randint(150, 400))), {"role": "assistant", "content": "None."}]
            live.append(Chat(MODEL, rng.choice([None, "red", "blue"]), rng.random() < 0.3, opening))
            yield live[-1].add_turn(rng)
        elif draw < 0.15 and len(ended) > 6:
            yield ended.pop(0)
        elif draw < 0.35:
            yield replace(rng.choice(live), salt=f"once-{number}") if draw < 0.2 else rng.choice(live)
        else:
            yield (chat := rng.choice(live)).add_turn(rng)
            if chat.turns == 4:
                live.remove(chat)
                ended.append(chat)


def exact(results):
    return sum(result.matched == result.cached for result in results)


def misses(results):
    wrong = [(at, result) for at, result in enumerate(results, 1) if result.matched != result.cached]
    return "; ".join(f"no. {at} on {r.rank}, {r.matched} for {r.cached}" for at, r in wrong) or "none"


def summary(results):
    hits, partial = sum(bool(result.cached) for result in results), sum(result.is_partial_hit for result in results)
    error = sum(abs(result.matched - result.cached) for result in results)
    return (
        f"{exact(results)} of {len(results)} exact; {hits} hits, {partial} of them partial; "
        f"off by {error} of {sum(result.prompt_tokens for result in results)} prompt tokens"
    )
