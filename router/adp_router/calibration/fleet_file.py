"""The fleet file, with a comment on each key that says whether it was told, measured or assumed."""

from collections.abc import Iterator
from typing import NamedTuple

from adp_router.calibration import fit
from adp_router.calibration.samples import Samples
from adp_router.calibration.target import Told
from adp_router.fleet.lockstep import Basis
from adp_router.sim.model import FleetSpec

_MIN_BLOCK_SIZE = 16  # smaller blocks only make a simulation slow
_MIN_STEP_S = 1e-6
_POOR_FIT = 0.25
_UNSURE_SHARE = 0.2
_UNITS = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9))
_TOLD = "told by the engine"
_LOCKSTEP_FROM = {
    Basis.CONFIGURATION: "told by the configuration",
    Basis.ONE_RANK: "there is one rank",
    Basis.ENGINE: _TOLD,
    Basis.MODEL: "told by the model's config.json",
    Basis.TRAFFIC: "measured: by whether a prefill stalls a stream on another rank",
}


class FleetFile(NamedTuple):
    text: str
    warnings: list[str]


def compose(title: str, told: Told, samples: Samples) -> FleetFile:
    lockstep, prefill = fit.lockstep(told, samples), fit.lone_prefill(samples)
    overlap = fit.overlap(told.ranks, samples, prefill)
    share = overlap.expert_share if overlap else 0.0
    decode = fit.decode(told.ranks, samples, share)
    warnings = list(_warnings(told, samples, {"prefill": prefill, "decode": decode}, overlap))
    lines = [
        f"# {title}, measured by adp-router calibrate with {samples.requests} requests.",
        "# Use it with: adp-router simulate --fleet THIS_FILE",
        *(f"# Warning: {warning}." for warning in warnings),
        *(["# The engine reports no load, so other traffic was not seen."] if samples.other_requests is None else []),
        _line("replicas", told.replicas, "told by the configuration; one was measured, and the rest are assumed alike"),
        _line("ranks", told.ranks, "told by the engine or the configuration, or else assumed"),
        _line("lockstep", str(lockstep.holds).lower(), _LOCKSTEP_FROM.get(lockstep.basis, "assumed")),
    ]
    if overlap:
        note = f"measured: {overlap.ranks} prefills side by side cost {overlap.times_one:.2f} times one"
        note += f", in {len(samples.waves)} trial(s){_range(overlap)}"
        lines.append(_line("expert_share", f"{share:.3f}", note))
    elif lockstep.holds:
        lines.append(_line("expert_share", 0, "assumed"))
    lines += [*_memory(told), *_limits(told, samples), *_costs(told, samples, prefill, decode, share)]
    if admission := fit.admission(samples, prefill, decode.costs[0]):
        request_s, token_s = admission.costs
        by_length = "measured" if len(samples.bursts) > 1 else "assumed: replies tell of no cached tokens"
        lines += [
            "admission:",
            _line("  request", _cost(request_s), f"measured: bursts of {samples.bursts[0][0].requests} requests"),
            _line("  token", _cost(token_s), by_length),
        ]
    else:
        lines.append("# admission is assumed to take no time: a rank has too few slots for a burst.")
    return FleetFile("\n".join(lines) + "\n", warnings)


def _warnings(told: Told, samples: Samples, fits: dict[str, fit.Fit], overlap: fit.Overlap | None) -> Iterator[str]:
    if samples.other_requests:
        yield f"the engine served {samples.other_requests} other request(s), so the costs are too high"
    if (spread := fit.unsteadiness(samples)) > _POOR_FIT:
        yield f"repeats of the same step differed by {spread:.0%}; calibrate again when the machine is quiet"
    for name, found in fits.items():
        if found.error > _POOR_FIT:
            yield f"the {name} costs miss the timings by {found.error:.0%}, so simulated times are as rough"
    holds, stalls = fit.lockstep(told, samples).holds, fit.stalls_others(samples)
    if stalls not in (None, holds):
        yield f"lockstep is {str(holds).lower()}, but a prefill {'stalled' if stalls else 'did not stall'} another rank"
    if holds and not samples.waves:
        yield "no prefills could be timed side by side, so they are assumed to overlap fully"
    if overlap and not overlap.is_within(_UNSURE_SHARE):
        fix = "simulate with both ends" if overlap.interval else "too few trials were made, so raise --requests"
        yield f"expert_share is unsure{_range(overlap)}; {fix}"
    if not told.capacity_tokens:
        yield "the engine does not tell the size of its cache; set cache_blocks"


def _range(overlap: fit.Overlap) -> str:
    return " (95% interval: {:.2f} to {:.2f})".format(*overlap.interval) if overlap.interval else ""


def _memory(told: Told) -> Iterator[str]:
    size, reference = max(told.block_size or 0, _MIN_BLOCK_SIZE), FleetSpec()
    rounded = f"assumed: the engine's {told.block_size} would make a simulation slow" if told.block_size else "assumed"
    yield _line("block_size", size, _TOLD if size == told.block_size else rounded)
    tokens = told.capacity_tokens or reference.cache_blocks * reference.block_size
    yield _line("cache_blocks", max(tokens // size, 1), _TOLD if told.capacity_tokens else "assumed")
    yield _line("pin_running", "true", "assumed: running requests take their memory from the cache")


def _limits(told: Told, samples: Samples) -> Iterator[str]:
    longest = max(repeats[0].tokens for repeats in samples.prefills)
    if tokens := fit.step_tokens(told, samples):
        note = _TOLD if told.step_tokens else f"measured: by the steps that a prompt of {longest} tokens took"
        yield _line("step_tokens", tokens, note)
    else:
        note = f"assumed: a prompt of {longest} tokens was not seen to be split"
        yield _line("step_tokens", max(longest, FleetSpec().step_tokens), note)
    if slots := fit.slots(told, samples):
        yield _line("max_running", slots, _TOLD if told.max_running else "measured: further requests had to wait")
    else:
        yield f"# max_running is assumed to be unlimited: no batch above {_largest_batch(samples)} was timed."


def _costs(told: Told, samples: Samples, prefill: fit.Fit, decode: fit.Fit, expert_share: float) -> Iterator[str]:
    step_s, request_s, context_s = decode.costs
    context = max(round(repeats[0].context_tokens / repeats[0].batch) for repeats in samples.decodes)
    lengths = [repeats[0].tokens for repeats in samples.prefills]
    position = max(repeats[0].position + repeats[0].tokens for repeats in samples.prefills)
    token_s = prefill.costs[0] / fit.paid_share(expert_share, 1, told.ranks)
    batches = f"batches of up to {_largest_batch(samples)} on {samples.decodes[0][0].ranks} rank(s)"
    yield "costs:"
    yield _line("  step", _cost(max(step_s, _MIN_STEP_S)), f"measured: the decode costs fit within {decode.error:.0%}")
    yield _line("  decode_request", _cost(request_s), f"measured: {batches}")
    yield _line("  decode_context_token", _cost(context_s), f"measured: contexts of up to {context} tokens")
    note = f"measured: {min(lengths)} to {max(lengths)} tokens; the prefill costs fit within {prefill.error:.0%}"
    yield _line("  prefill_token", _cost(token_s), note)
    yield _line("  prefill_context_token", _cost(prefill.costs[1]), f"measured: positions of up to {position}")
    yield _line("  prompt", _cost(prefill.costs[2]), "measured: what a prompt takes from a step, even if cached")
    yield _line("  prompt_token", _cost(prefill.costs[3]), "measured")


def _largest_batch(samples: Samples) -> int:
    return max(repeats[0].batch for repeats in samples.decodes)


def _line(key: str, value: object, note: str) -> str:
    return f"{f'{key}: {value}':<34} # {note}"


def _cost(seconds: float) -> str:
    unit, size = next((entry for entry in _UNITS if seconds >= entry[1]), _UNITS[-1])
    return f"{seconds / size:.3f}".rstrip("0").rstrip(".") + unit
