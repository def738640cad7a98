"""The built-in costs. Each is in a real unit, so that weights keep their meaning as the load changes."""

import numpy as np
from pydantic import Field

from adp_policies import splits
from adp_policies.arrays import FloatArray, IntArray
from adp_policies.legs import Leg
from adp_policies.terms import Cost
from adp_policies.views import Choice


class Seconds(Cost):
    """What the choice costs this request and the others, at the speeds learned from traffic."""

    parts = ("wait", "prefill", "delay", "stall", "decode", "memory")
    unit = "seconds"

    def cost(self, choice: Choice) -> FloatArray:
        request = choice.request
        if request.leg is Leg.WHOLE:
            return choice.ranks.latency.price(choice)
        if request.leg is Leg.DECODE:
            return splits.price_decode(request, choice.ranks, choice.work_s, choice.now_s)
        return splits.price_prefill(request, choice.ranks, choice.work_s, choice.eligible, choice.now_s)


class _PrefillTime(Cost):
    unit = "seconds"
    tokens_per_s: float = Field(25_000, gt=0)


class PrefillSeconds(_PrefillTime):
    """The time to prefill what the rank does not hold."""

    def cost(self, choice: Choice) -> FloatArray:
        return choice.uncached_tokens / self.tokens_per_s


class QueueSeconds(_PrefillTime):
    """The time to finish the prefills that are ahead on the rank."""

    def cost(self, choice: Choice) -> FloatArray:
        return choice.ranks.queued_prefill_tokens / self.tokens_per_s


class UncachedTokens(Cost):
    """The prompt tokens that the rank does not hold."""

    unit = "tokens"

    def cost(self, choice: Choice) -> IntArray:
        return choice.uncached_tokens


class LoadShare(Cost):
    """The prompt's length times the rank's share of the eligible ranks' active tokens."""

    unit = "tokens"

    def cost(self, choice: Choice) -> FloatArray:
        tokens, length = choice.ranks.active_tokens, choice.request.prompt_tokens
        return tokens / max(int(tokens.dot(choice.eligible)), length, 1) * length


class ActiveRequests(Cost):
    """The requests that the rank is serving."""

    unit = "requests"

    def cost(self, choice: Choice) -> IntArray:
        return choice.ranks.active_requests


class ActiveTokens(Cost):
    """The uncached prompt tokens of the rank's active requests."""

    unit = "tokens"

    def cost(self, choice: Choice) -> IntArray:
        return choice.ranks.active_tokens


class ContextTokens(Cost):
    """The whole prompts of the rank's active requests."""

    unit = "tokens"

    def cost(self, choice: Choice) -> IntArray:
        return choice.ranks.context_tokens


class KvUsage(Cost):
    """The share of the rank's cache that running requests hold, from 0 to 1."""

    def cost(self, choice: Choice) -> FloatArray:
        return choice.ranks.kv_usage


class QueuedPrefillTokens(Cost):
    """The uncached prompt tokens of the rank's requests that have no first token yet."""

    unit = "tokens"

    def cost(self, choice: Choice) -> IntArray:
        return choice.ranks.queued_prefill_tokens


class ResidentTokens(Cost):
    """The prompts of the rank's active requests and of this one, with the blocks that they share counted once."""

    unit = "tokens"

    def cost(self, choice: Choice) -> IntArray:
        return choice.ranks.context_tokens + (choice.request.prompt_tokens - choice.request.repeated_tokens)


class UncachedShare(Cost):
    """The share of the prompt that the rank does not hold."""

    def cost(self, choice: Choice) -> FloatArray:
        return choice.uncached_tokens / max(choice.request.prompt_tokens, 1)


class QueueShare(Cost):
    """The requests that wait behind the rank's present prefill, from 0 for the fewest to 1 for the most."""

    def cost(self, choice: Choice) -> FloatArray:
        waiting = np.maximum(choice.ranks.latency.prefilling_requests - 1, 0)
        counts = waiting[choice.eligible].tolist()
        shares: FloatArray = (waiting - min(counts)) / max(max(counts) - min(counts), 1)
        return shares


class PrefillTimesBatch(Cost):
    """The tokens to prefill up to this request's first token, times the rank's requests with this one."""

    def cost(self, choice: Choice) -> IntArray:
        return (choice.ranks.queued_prefill_tokens + choice.uncached_tokens) * (choice.ranks.active_requests + 1)
