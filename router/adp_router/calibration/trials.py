"""The single measurements.

A *witness* is a stream that only decodes. Its tokens mark the ends of the engine's steps, so the time that it loses is
what a prefill added to them, without the time that the request spent on its way.

Say that it gets a token every 20 ms, but only 2 in the 340 ms that another request takes to its first token. That
request's prefill then cost 340 - 2 * 20 = 300 ms.
"""

from collections.abc import Sequence
from random import Random

import numpy as np

from adp_router.calibration.samples import Burst, Decode, Prefill, Wave
from adp_router.calibration.streams import Sender, Stream
from adp_router.calibration.target import CalibrationError, Call
from adp_router.sim.tokenizer import WORDS

SHORT_TOKENS = 16
_SPECIAL_TOKENS = 2
_SETTLING_STEPS = 3
_USUAL_STEPS = 8
_TIMED_STEPS = 24
_STUCK_STEPS = 32  # a request that has not begun after so many, while no other has either, waits for a slot
_SLOW_SHARE = 0.2


class Trials:
    def __init__(self, sender: Sender, rng: Random) -> None:
        self.witness_tokens = 0
        """The most that a witness makes. 0 for an engine that has no slot for one."""
        self._sender = sender
        self._rng = rng
        self._tokens_a_word = 1.0

    def text(self, tokens: int) -> str:
        """Random words, which no cache holds."""
        return "".join(f" {word}" for word in self._rng.choices(WORDS, k=max(int(tokens / self._tokens_a_word), 1)))

    def learn_length(self, stream: Stream) -> None:
        """How many tokens the engine makes of a word. A few more may be special ones."""
        if not stream.prompt_tokens:
            raise CalibrationError("replies have no usage; the engine must obey stream_options.include_usage")
        self._tokens_a_word = max((stream.prompt_tokens - _SPECIAL_TOKENS) / stream.call.prompt.count(" "), 1.0)

    async def ask(self, *calls: Call) -> list[Stream]:
        async with self._sender.trial():
            streams = [self._sender.start(call) for call in calls]
            await self._sender.finish(*streams)
        return streams

    async def prefill(self, prompt: str, rank: int = 0) -> Prefill | None:
        """Two requests. The witness is on rank 0. None if it ended too soon."""
        if not self.witness_tokens:
            (short,), (stream,) = await self.ask(Call(rank, self.text(1))), await self.ask(Call(rank, prompt))
            return self._sample(stream, max(stream.ttft_s - short.ttft_s, 0.0), stream.ttft_s, 1)
        async with self._sender.trial():
            witness, step_s = await self._witness()
            await self._sender.finish(stream := self._sender.start(Call(rank, prompt)))
            if not await self._sender.follow_for(witness, 1) and rank == 0:
                return None
        end_s = min(stream.times_s[0], witness.times_s[-1])
        return self._sample(stream, *_loss(witness, step_s, stream.sent_s, end_s))

    async def wave(self, tokens: int, ranks: int, prefill_s: float) -> Wave | None:
        """Prefills on `ranks` lockstep ranks in one step, by that many requests and three. None if they missed it.

        Sent at once they would often fall into two steps, so they are sent while a lone prefill holds the ranks up.
        Another follows them. Against the mean of those two, a drift in the machine's speed cancels.
        """
        holding, following, *calls = (Call(rank, self.text(tokens)) for rank in (0, ranks - 1, *range(ranks)))
        async with self._sender.trial():
            witness, step_s = await self._witness()
            first = self._sender.start(holding)
            await self._sender.target.sleep(2 * step_s + prefill_s / 5)
            streams = [self._sender.start(call) for call in calls]
            await self._sender.finish(first, *streams)
            ends_s = [stream.times_s[0] for stream in streams]
            if max(ends_s) - min(ends_s) > prefill_s / 2 or min(ends_s) - first.times_s[0] < prefill_s / 2:
                return None
            await self._sender.finish(last := self._sender.start(following))
            if not await self._sender.follow_for(witness, 1):
                return None
        alone_s = sum(_loss(witness, step_s, one.sent_s, one.times_s[0])[0] for one in (first, last)) / 2
        together_s, *_ = _loss(witness, step_s, first.times_s[0], max(ends_s))
        return Wave(self._length(first), ranks, together_s / alone_s) if alone_s else None

    async def stairs(
        self, batches: Sequence[int], ranks: int, prompt_tokens: int, output_tokens: int
    ) -> tuple[list[Decode], int | None]:
        """Grow the batch of each rank, and time a step at each size. Also gives a rank's slots, if they ran out."""
        streams: list[Stream] = []
        found: list[Decode] = []
        async with self._sender.trial():
            for batch in batches:
                for number in range(len(streams), batch * ranks):
                    streams.append(self._sender.start(Call(number % ranks, self.text(prompt_tokens), output_tokens)))
                own = streams[::ranks]
                await self._until_begun(streams)
                await self._sender.follow_for(own[0], _SETTLING_STEPS)
                running = [stream for stream in own if stream.times_s]
                context = sum(self._length(stream) + len(stream.times_s) + _TIMED_STEPS / 2 for stream in running)
                first = len(own[0].times_s) - 1
                await self._sender.follow_for(own[0], _TIMED_STEPS)
                if any(stream.has_ended for stream in streams) or len(running) < _begun(own):
                    break
                found.append(Decode(len(running), context, _step_s(own[0], first), ranks))
                if len(running) < batch:
                    return found, len(running)
        return found, None

    async def burst(self, tokens: int, requests: int) -> Burst:
        """That many requests and two."""
        call = Call(0, self.text(tokens))
        await self.ask(call)
        (alone,) = await self.ask(call)
        streams = await self.ask(*[call] * requests)
        times_s = [stream.times_s[0] - streams[0].sent_s for stream in streams]
        return Burst(requests, self._length(alone), alone.cached_tokens or 0, alone.ttft_s, min(times_s), max(times_s))

    async def _witness(self) -> tuple[Stream, float]:
        """With the time of its usual step."""
        witness = self._sender.start(Call(0, self.text(SHORT_TOKENS), self.witness_tokens))
        if not await self._sender.follow_for(witness, _SETTLING_STEPS + _USUAL_STEPS + 1) or witness.has_ended:
            raise CalibrationError(
                "a reply ended before it could be timed; the engine must obey ignore_eos, and stream"
            )
        return witness, _step_s(witness, _SETTLING_STEPS)

    async def _until_begun(self, streams: list[Stream]) -> None:
        """Or until the rest must be waiting for a slot."""
        begun, idle_steps = 0, 0
        while begun < len(streams) and idle_steps < _STUCK_STEPS and await self._sender.follow_for(streams[0], 1):
            before, begun = begun, _begun(streams)
            idle_steps = idle_steps + 1 if begun == before else 0

    def _length(self, stream: Stream) -> int:
        return stream.prompt_tokens or round(stream.call.prompt.count(" ") * self._tokens_a_word)

    def _sample(self, stream: Stream, seconds: float, span_s: float, slow_steps: int) -> Prefill:
        cached = min(stream.cached_tokens or 0, self._length(stream) - 1)
        return Prefill(self._length(stream) - cached, cached, seconds, span_s, slow_steps)


def _begun(streams: list[Stream]) -> int:
    return sum(bool(stream.times_s) for stream in streams)


def _step_s(stream: Stream, first: int) -> float:
    """The mean, since throughput depends on the slow steps too."""
    return (stream.times_s[-1] - stream.times_s[first]) / (len(stream.times_s) - 1 - first)


def _loss(witness: Stream, step_s: float, from_s: float, to_s: float) -> tuple[float, float, int]:
    """The seconds that the witness lost between two times, the span of those, and how many of its steps were slow."""
    times_s = np.array(witness.times_s)
    before, after = np.interp((from_s, to_s), times_s, np.arange(len(times_s)))
    added_s = np.diff(times_s[int(before) :]) - step_s
    slow_steps = np.count_nonzero(added_s > _SLOW_SHARE * added_s.max(initial=0))
    return max(float(to_s - from_s - (after - before) * step_s), 0.0), to_s - from_s, max(int(slow_steps), 1)
