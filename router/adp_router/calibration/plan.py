"""Which trials are made, and how large, within the budget and the engine's limits."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from random import Random
from statistics import median

from adp_router.calibration import fit
from adp_router.calibration.samples import Decode, Prefill, Samples
from adp_router.calibration.streams import Sender, Stream
from adp_router.calibration.target import CalibrationError, Call, RefusalError, Target
from adp_router.calibration.trials import SHORT_TOKENS, Trials

REPEATS = 3
_LENGTHS = tuple(240 * 2**power for power in range(8))  # each a little under a usual limit of context or step
_LONG_PREFILL_S = 1.0  # no longer prompt is tried after one that took this
_FILL_S = 6.0  # for the prefills of one rank's batch of long contexts
_MEMORY_SHARE = 0.9
_UNLIMITED = 2**31
_MIN_BATCH, _USEFUL_BATCH, _MAX_BATCH, _LONG_BATCH = 4, 16, 256, 8
_MIN_STREAM_TOKENS, _MAX_STREAM_TOKENS = 192, 1024
_WAVE_RANKS, _MAX_WAVES = 8, 32
_WAVES_SHARE = 0.1  # of what the budget has above the least
_SETTLED_SHARE = 0.1  # no more waves are timed once the interval of expert_share is this narrow
_BURST = 12
_BURSTS_REQUESTS = REPEATS * 2 * (_BURST + 2)
_IDLE_POLLS, _IDLE_POLL_S = 20, 0.1


def least_requests(ranks: int) -> int:
    return _other_requests(ranks) + REPEATS * 2 * _MIN_BATCH


def _other_requests(ranks: int) -> int:
    """The most that all trials take, but those of decoding and any further waves."""
    first, prefills = ranks + len(_LENGTHS), 2 * (4 + 4)
    overlap = 2 + 2 + 2 * (min(ranks, _WAVE_RANKS) + 2) if ranks > 1 else 0
    return first + REPEATS * (prefills + overlap) + _BURSTS_REQUESTS


class Plan:
    """Repeats of a trial are apart in time, so that one disturbance spoils only one of them."""

    def __init__(self, target: Target, budget: int, rng: Random, announce: Callable[[str], None]) -> None:
        told = target.told
        if budget < (least := least_requests(told.ranks)):
            raise CalibrationError(f"{told.ranks} rank(s) need a budget of {least}; raise --requests")
        self._target, self._told, self._announce = target, told, announce
        self._sender = Sender(target, budget)
        self._for_further_waves = int(_WAVES_SHARE * (budget - least)) if told.ranks > 1 else 0
        self._memory = int(_MEMORY_SHARE * (told.capacity_tokens or _UNLIMITED))
        self._context = min(told.context_tokens or _UNLIMITED, self._memory - _MIN_STREAM_TOKENS - SHORT_TOKENS)
        if self._context < 2 * _LENGTHS[0] + SHORT_TOKENS:
            raise CalibrationError("the engine's context or cache is too small; it needs room for about 1,000 tokens")
        self._trials = Trials(self._sender, rng)
        self._samples = Samples()

    async def run(self) -> Samples:
        await self._note_other_traffic()
        self._announce("Warming up")
        longest, longest_s, reports_reuse = await self._warm_up()
        for name, phase in (
            ("Timing decode steps", partial(self._decodes, longest, longest_s)),
            ("Timing prefills", partial(self._prefills, longest, reports_reuse)),
            ("Timing prefills on several ranks", partial(self._overlap, longest)),
            ("Timing admission", partial(self._bursts, longest, reports_reuse)),
        ):
            self._announce(name)
            await phase()
            await self._note_other_traffic()
        self._samples.requests = self._sender.sent
        return self._samples

    async def _warm_up(self) -> tuple[int, float, bool]:
        """The longest prompt to use, its seconds, and whether replies tell of cached tokens."""
        trials = self._trials
        first, *_ = await trials.ask(*(Call(rank, trials.text(200), 4) for rank in range(self._told.ranks)))
        trials.learn_length(first)
        served: list[tuple[int, Stream]] = []
        for tokens in _LENGTHS[1:]:
            if tokens + SHORT_TOKENS > self._context:
                break
            try:
                (stream,) = await trials.ask(Call(0, trials.text(tokens)))
            except RefusalError:
                if not served:
                    raise
                self._context = tokens // 2
                break
            trials.learn_length(stream)
            served.append((tokens, stream))
            if stream.ttft_s > _LONG_PREFILL_S and len(served) > 2:
                break
        tokens, stream = served[-1]
        (again,) = await trials.ask(stream.call)
        return tokens, stream.ttft_s, bool(again.cached_tokens)

    async def _decodes(self, longest: int, longest_s: float) -> None:
        """On as many ranks as the budget allows, since a busy replica's ranks also share its API server."""
        each = (self._sender.budget - _other_requests(self._told.ranks) - self._for_further_waves) // REPEATS
        ranks = min(max(each // (_USEFUL_BATCH + _LONG_BATCH), 1), self._told.ranks)
        long_batch = min(_LONG_BATCH, each // ranks // 2, self._told.max_running or _UNLIMITED)
        fitting = self._memory // (SHORT_TOKENS + _MIN_STREAM_TOKENS)
        batch = min(each // ranks - long_batch, _MAX_BATCH, fitting, self._told.max_running or _UNLIMITED)
        found: defaultdict[tuple[int, int], list[Decode]] = defaultdict(list)
        for _ in range(REPEATS):
            slots = await self._climb(found, {1, batch // 16, batch // 4, batch}, ranks, SHORT_TOKENS)
            if slots is not None:
                self._samples.slots.append(slots)
                batch = min(batch, slots + 2)
            size = max(min(long_batch, slots or batch, fitting // 4), 1)
            room = min(self._memory // size, self._context) - _MIN_STREAM_TOKENS
            tokens = min(longest // 2, room, int(longest * _FILL_S / size / longest_s))
            await self._climb(found, {size // 2, size}, ranks, tokens)
        repeated = [decodes for decodes in found.values() if len(decodes) > 1]  # the sizes change once slots are known
        self._samples.decodes = repeated if len(repeated) > 3 else list(found.values())
        if not found:
            raise CalibrationError("no reply lasted until it was timed; the engine must obey ignore_eos, and stream")
        if fit.slots(self._told, self._samples) != 1:
            self._trials.witness_tokens = min(
                self._stream_tokens(SHORT_TOKENS, 1), self._memory - longest - SHORT_TOKENS
            )

    async def _climb(
        self, found: defaultdict[tuple[int, int], list[Decode]], batches: set[int], ranks: int, tokens: int
    ) -> int | None:
        output_tokens = self._stream_tokens(tokens, max(batches))
        decodes, slots = await self._trials.stairs(sorted(batches - {0}), ranks, tokens, output_tokens)
        for decode in decodes:
            found[decode.batch, tokens].append(decode)
        await self._note_other_traffic()  # which also waits until the aborted requests have left
        return slots

    async def _prefills(self, longest: int, reports_reuse: bool) -> None:
        """Four lengths of new prompt, and two of them again: as they were, and with a new end as in a later turn."""
        trials, found = self._trials, defaultdict[tuple[int, int], list[Prefill]](list)
        added = max(longest // 16, min(2 * (self._told.block_size or 0), longest // 4))
        for _ in range(REPEATS):
            for tokens in (longest // 16, longest // 4, longest // 2, longest):
                prompt = trials.text(tokens)
                prompts = {0: prompt}
                if reports_reuse and tokens >= longest // 2:
                    kept = prompt[: prompt.rindex(" ", 0, len(prompt) * (tokens - added) // tokens)]
                    prompts |= {1: prompt, added: kept + trials.text(added)}
                for new, text in prompts.items():
                    if prefill := await trials.prefill(text):
                        found[tokens, new].append(prefill)
        self._samples.prefills = list(found.values())
        if len(found) < 2:
            raise CalibrationError("too few prefills could be timed; the engine must obey ignore_eos")

    async def _overlap(self, longest: int) -> None:
        samples, trials, ranks = self._samples, self._trials, self._told.ranks
        if ranks == 1 or not trials.witness_tokens:
            return
        tokens = min(longest // 2, (fit.step_tokens(self._told, samples) or longest) * 15 // 16)
        for _ in range(REPEATS):
            for rank, found in ((0, samples.alone), (ranks - 1, samples.beside)):
                if prefill := await trials.prefill(trials.text(tokens), rank):
                    found.append(prefill)
        if samples.alone and fit.lockstep(self._told, samples).holds:
            await self._waves(tokens, median(prefill.seconds for prefill in samples.alone))

    async def _waves(self, tokens: int, prefill_s: float) -> None:
        """Until their median is sure, as far as the budget goes."""
        samples, ranks, prefill = self._samples, self._told.ranks, fit.lone_prefill(self._samples)
        width = min(ranks, _WAVE_RANKS)
        for _ in range(_MAX_WAVES):
            found = fit.overlap(ranks, samples, prefill)
            left = self._sender.budget - self._sender.sent - _BURSTS_REQUESTS
            if left < width + 3 or (found and found.is_within(_SETTLED_SHARE)):
                return
            if wave := await self._trials.wave(tokens, width, prefill_s):
                samples.waves.append(wave)
            elif not samples.waves:  # the API server may be too slow to pass that many on in one step
                width = max(width // 2, 2)

    async def _bursts(self, longest: int, reports_reuse: bool) -> None:
        requests = min(_BURST, fit.slots(self._told, self._samples) or _BURST)
        size = self._told.block_size or 1
        lengths = [4, longest // 2 // size * size + 4] if reports_reuse else [4]  # so that little is left to prefill
        if requests > 2:
            rounds = [[await self._trials.burst(tokens, requests) for tokens in lengths] for _ in range(REPEATS)]
            self._samples.bursts = [list(repeats) for repeats in zip(*rounds, strict=True)]

    def _stream_tokens(self, prompt_tokens: int, batch: int) -> int:
        """So few that the whole batch could end in the cache, or an engine would keep some of it waiting for memory."""
        room = min(self._memory // batch, self._context * 15 // 16) - prompt_tokens
        return min(room, _MAX_STREAM_TOKENS)

    async def _note_other_traffic(self) -> None:
        if self._samples.other_requests:
            return await self._target.sleep(_IDLE_POLL_S)
        for _ in range(_IDLE_POLLS):
            await self._target.sleep(_IDLE_POLL_S)
            if not (active := await self._target.active_requests()):
                break
        self._samples.other_requests = active
        if active:
            self._announce(f"Warning: the engine is serving {active} other request(s), so the costs will be too high")
        return None
