"""Proves that a decode rank took a prompt's cache from a prefill rank.

A right answer is no proof, since a decode rank of vLLM that gets nothing prefills by itself.
"""

from collections import Counter
from contextlib import suppress
from typing import Any

from adp_router.doctor.findings import Finding, Grade, failure, ok, skipped, warning
from adp_router.doctor.layout import Seat
from adp_router.doctor.pairs import BootstrapError, NoHandoverError, Pair, Replies
from adp_router.doctor.replies import served_of
from adp_router.engines.client import CallError
from adp_router.engines.prometheus import samples
from adp_router.prompts.apis import Api

_CHECK = "transfer"
_REPLY_TOKENS = 8
_WORDS_TO_COPY = 16
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_FLAGS = {
    "nixl": "start both engines with NixlConnector in --kv-transfer-config",
    "mooncake": "start both engines with MooncakeConnector in --kv-transfer-config",
    "sglang": "start each engine with its --disaggregation-mode",
    "trtllm": "give both engines a cache_transceiver_config",
}
_PATHS = {
    "nixl": "decode servers must reach each prefill rank at its VLLM_NIXL_SIDE_CHANNEL_HOST and port",
    "mooncake": "the servers must reach each other, and decode servers the bootstrap_host",
    "sglang": "the servers must reach each other, and decode servers the bootstrap_host",
    "trtllm": "the servers must reach each other, and transfer.auth_key must be theirs",
}
_BOOTSTRAP_FIX = "correct the prefill endpoint's bootstrap_host and bootstrap_port, and open that port"


async def prove(pair: Pair, alone: Seat | None) -> Finding:
    """`alone` is a rank that serves whole requests, whose text is the right one."""
    body = _new_request(pair)
    before = await _tokens_by_source(pair)
    try:
        replies = await pair.run(Api.COMPLETIONS, body, {})
        finding = await _judge(pair, body, replies, before)
    except CallError as error:
        finding = await _explain(pair, error)
    else:
        if finding.grade is not Grade.FAILURE and alone is not None:
            finding = await _compare(finding, _text(replies.decode), body, alone)
    return finding._replace(verdict=f"{pair}: {finding.verdict}")


def _new_request(pair: Pair) -> dict[str, Any]:
    """No cache has the prompt. It breaks off while it repeats itself, so the reply depends on what came early."""
    words = max(pair.prefill.subject.new_words(), pair.decode.subject.new_words(), key=len).split()
    half = words[: len(words) // 2 + _WORDS_TO_COPY]
    prompt = " ".join(half + half[:-_WORDS_TO_COPY])
    return {"prompt": prompt, "max_tokens": _REPLY_TOKENS, "temperature": 0, "ignore_eos": True}


async def _judge(pair: Pair, body: dict[str, Any], replies: Replies, before: Counter[str]) -> Finding:
    if pair.split.name == "trtllm":
        return skipped(_CHECK, "not proven: both legs were answered, but TensorRT-LLM shows no sign of a transfer")
    if pair.split.name == "sglang":
        return _judge_sglang(pair, replies)
    served = served_of(replies.decode)
    if served.is_hit:
        counts = f"{served.cached_tokens} of {served.prompt_tokens}"
        return ok(_CHECK, f"proven, as the decode rank had {counts} tokens of a prompt that it had never seen")
    if served.cached_tokens is not None:
        return _recomputed(pair)
    # Other traffic only adds to the counters, so the one that has stood still is the evidence.
    moved, half = await _tokens_by_source(pair) - before, (served.prompt_tokens or 0) / 2
    if before and moved["external_kv_transfer"] > half > moved["local_compute"]:
        return ok(_CHECK, "proven, as the decode rank's counters show the prompt fetched and not computed")
    if before and moved["local_compute"] > half > moved["external_kv_transfer"]:
        return _recomputed(pair)
    if (await pair.decode.subject.send(body, pair.decode.rank.number)).is_hit:  # so it leaves out only a count of 0
        return _recomputed(pair)
    fix = "start the decode server with --enable-prompt-tokens-details"
    return warning(_CHECK, "not proven: both legs were answered, but the decode rank counts no cached tokens", fix)


def _judge_sglang(pair: Pair, replies: Replies) -> Finding:
    """Ordinary servers would skip the room's fields, and each answer in full."""
    made = _completion_tokens(replies.prefill)
    if pair.decode.member.part.role == "decode":
        return ok(_CHECK, "proven, as the decode server has answered, and it cannot prefill")
    if made is None:
        return skipped(_CHECK, "not proven: both legs were answered, but neither shows that it is of a pair")
    if made > 1:
        return failure(_CHECK, "each server answered by itself", _FLAGS["sglang"])
    return ok(_CHECK, "proven, as the prefill leg ended after one token, which it does once its cache is taken")


def _recomputed(pair: Pair) -> Finding:
    fix = f"{_FLAGS[pair.split.name]}, and let kv_transfer_params through any proxy; {_PATHS[pair.split.name]}"
    return failure(_CHECK, "nothing was transferred, and the decode rank prefilled by itself", fix)


async def _explain(pair: Pair, error: CallError) -> Finding:
    name = pair.split.name
    if isinstance(error, BootstrapError):
        return failure("bootstrap", str(error), _BOOTSTRAP_FIX)
    if isinstance(error, NoHandoverError):
        return failure(_CHECK, str(error), f"{_FLAGS[name]}, or correct transfer.protocol")
    if error.status in (401, 403):
        return failure(_CHECK, str(error), "check the endpoint's api_key, cache.token and transfer.auth_key")
    if name == "sglang":  # only now, as none but the decode servers have to reach it
        try:
            await pair.call_bootstrap()
        except CallError as cause:
            return failure("bootstrap", f"{error}, and {cause}", _BOOTSTRAP_FIX)
    return failure(_CHECK, str(error), f"see both engines' logs; {_PATHS[name]}")


async def _compare(finding: Finding, text: str | None, body: dict[str, Any], alone: Seat) -> Finding:
    right = None
    with suppress(CallError):
        right = _text(await alone.subject.post(Api.COMPLETIONS, body, alone.rank.number))
    if not right or text is None:
        return finding
    if text == right:
        return finding._replace(verdict=f"{finding.verdict}; the text equals one server's")
    fix = "rounding can do that once; if it recurs, give both engines the same weights, KV type and block size"
    return warning(_CHECK, f"{finding.verdict}; but the text differs from that of {alone.rank.id} alone", fix)


async def _tokens_by_source(pair: Pair) -> Counter[str]:
    """Of all the decode server's ranks. Empty where there are none, as behind a sidecar."""
    subject, counts = pair.decode.subject, Counter[str]()
    if subject.config.engine == "vllm":  # another engine's metrics may be gone once they are read
        with suppress(CallError):
            for sample in samples(await subject.engine.client.get("/metrics"), _BY_SOURCE, below=2**63):
                counts[sample.labels.get("source", "")] += int(sample.value)
    return counts


def _text(reply: object) -> str | None:
    match reply:
        case {"choices": [{"text": str(text)}]}:
            return text
    return None


def _completion_tokens(reply: object) -> int | None:
    match reply:
        case {"usage": {"completion_tokens": int(count)}}:
            return count
    return None
