"""Seeded generators of traffic. Arrivals are a Poisson process, and each also has a pause for a closed loop."""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from math import log
from random import Random
from typing import NamedTuple

import numpy as np

from adp_router.sim.simulator.traffic import Arrival

REQUESTS_PER_S = 4.0

_PAUSE_SPREAD = 0.8


class _Text(NamedTuple):
    length: int = 0
    keys: tuple[int, ...] = ()
    contents: tuple[int, ...] = ()


class _Author:
    """Makes up texts, of which only the lengths and the keys of the blocks exist."""

    def __init__(self, rng: Random, block_size: int) -> None:
        self.rng = rng
        self._block_size = block_size
        self._keys = Random(0)  # apart from `rng`, so that the block size changes no length

    def extend(self, text: _Text, tokens: int) -> _Text:
        length = text.length + tokens
        added = (self._keys.getrandbits(64) for _ in range(length // self._block_size - len(text.keys)))
        return _Text(length, (*text.keys, *added), text.contents)

    def join(self, texts: list[_Text]) -> _Text:
        """The whole blocks of the texts, in this order. Each keeps a name for its contents."""
        contents = tuple(key for text in texts for key in text.keys)
        keys = accumulate(contents, lambda parent, content: hash((parent, content)) % 2**64, initial=0)
        return _Text(len(contents) * self._block_size, tuple(keys)[1:], contents)

    def cut(self, text: _Text, length: int) -> _Text:
        return _Text(length, text.keys[: length // self._block_size])

    def write(self, tokens: int) -> _Text:
        return self.extend(_Text(), tokens)

    def about(self, median: int, spread: float) -> int:
        """A log-normal length, cut off at 20 times the median."""
        return max(1, min(round(self.rng.lognormvariate(log(median), spread)), 20 * median))


_Turns = Iterator[tuple[_Text, _Text]]
"""Each prompt, and the same with its reply."""


class _Workload(NamedTuple):
    start: Callable[[], _Turns]
    """Gives the turns of a new session."""
    open_sessions: int = 1
    """How many are under way at a time, where arrivals do not wait for replies."""
    pause_s: float = 0.0
    """The median time from a reply to the user's next request, where they do."""


def _alone(requests: _Turns) -> _Workload:
    return _Workload(lambda: islice(requests, 1))


def _interleave(rng: Random, sessions: int, start: Callable[[], _Turns]) -> Iterator[tuple[int, _Text, _Text]]:
    """The next turn is from one of the half of the sessions that have been silent longest. It comes with its number."""
    started = enumerate(iter(start, None))
    silent = list(islice(started, sessions))
    while True:
        number, session = silent.pop(rng.randrange(sessions // 2) if sessions > 1 else 0)
        turn = next(session, None)
        silent.append(next(started) if turn is None else (number, session))
        if turn is not None:
            yield number, *turn


def _chat(author: _Author) -> _Workload:
    system = author.write(600)

    def converse() -> _Turns:
        prompt = author.extend(system, author.about(2500, 1.1))
        for _ in range(author.about(4, 0.7)):
            answered = author.extend(prompt, author.about(250, 0.7))
            yield prompt, answered
            prompt = author.extend(answered, author.about(120, 1.2))

    return _Workload(converse, 128, 15.0)


def _agents(author: _Author) -> _Workload:
    harnesses = [author.write(tokens) for tokens in (12_000, 8_000, 20_000)]

    def work() -> _Turns:
        (harness,) = author.rng.choices(harnesses, (6, 3, 1))
        prompt = author.extend(harness, author.about(2000, 0.8))
        for _ in range(author.rng.randint(5, 30)):
            answered = author.extend(prompt, author.about(120, 0.8))
            yield prompt, answered
            prompt = author.extend(answered, author.about(700, 1.1))

    return _Workload(work, 64, 1.0)


def _tenants(author: _Author) -> _Turns:
    """Under a salt of its own, even the same system prompt is another prefix."""
    systems = [author.write(author.about(3000, 0.6)) for _ in range(400)]
    popularity = list(accumulate(1 / place for place in range(1, len(systems) + 1)))
    while True:
        (system,) = author.rng.choices(systems, cum_weights=popularity)
        prompt = author.extend(system, author.about(800, 1.0))
        yield prompt, author.extend(prompt, author.about(180, 0.8))


def _llm_d(author: _Author) -> _Turns:
    systems = [author.write(6000) for _ in range(150)]
    prompts = [author.extend(system, 1200) for system in systems for _ in range(5)]
    while True:
        author.rng.shuffle(prompts)
        for prompt in prompts:
            yield prompt, author.extend(prompt, 1000)


def _edits(author: _Author) -> _Workload:
    """A project's context, then a file that has been changed at some point since the last request."""
    projects = [author.write(12_000) for _ in range(16)]

    def edit() -> _Turns:
        project = author.rng.choice(projects)
        prompt = author.extend(project, author.about(4000, 0.5))
        for _ in range(author.about(4, 0.7)):
            yield prompt, author.extend(prompt, author.about(100, 0.7))
            kept = author.rng.randrange(project.length, prompt.length)
            prompt = author.extend(author.cut(prompt, kept), prompt.length - kept)

    return _Workload(edit, 64, 5.0)


def _rag(author: _Author) -> _Turns:
    """A question comes with six of its topic's ten documents, in any order."""
    topics = [[author.write(2048) for _ in range(10)] for _ in range(200)]
    popularity = list(accumulate(place**-0.5 for place in range(1, len(topics) + 1)))
    system = author.write(512)
    while True:
        (documents,) = author.rng.choices(topics, cum_weights=popularity)
        prompt = author.extend(author.join([system, *author.rng.sample(documents, 6)]), author.about(100, 0.6))
        yield prompt, author.extend(prompt, author.about(200, 0.6))


WORKLOADS: dict[str, Callable[[_Author], _Workload]] = {
    "chat": _chat,
    "agents": _agents,
    "tenants": lambda author: _alone(_tenants(author)),
    "llm-d": lambda author: _alone(_llm_d(author)),
    "edits": _edits,
    "rag": lambda author: _alone(_rag(author)),
}


def generate(name: str, requests: int, block_size: int, seed: int, *, for_users: bool = False) -> list[Arrival]:
    """`for_users` gives one whole session after another, for a closed loop to deal out."""
    rng, pauses = Random(seed), Random(f"pauses {seed}")
    workload = WORKLOADS[name](_Author(rng, block_size))
    turns = _interleave(rng, 1 if for_users else workload.open_sessions, workload.start)
    arrivals, time_s = [], 0.0
    for session, prompt, answered in islice(turns, requests):
        time_s += rng.expovariate(REQUESTS_PER_S)
        arrivals.append(
            Arrival(
                time_s,
                prompt.length,
                answered.length - prompt.length,
                np.array(answered.keys, np.uint64),
                contents=prompt.contents,
                session=session if workload.open_sessions > 1 else None,
                pause_s=workload.pause_s * pauses.lognormvariate(0, _PAUSE_SPREAD),
            )
        )
    return arrivals
