"""Learning from only a sample of the replies, where they come very fast."""

from collections import Counter
from random import Random

import pytest

from adp_policies.kernels import DECODE_SLOWNESS, OUTPUT_TOKENS
from adp_router.dispatch.sampling import Sampler
from adp_router.messages.results import Usage
from tests.support.dispatching import Bench


@pytest.mark.parametrize(("ranks", "per_s", "taken"), [(8, 100, 100), (8, 2000, 132), (256, 1000, 1000)])
def test_all_are_taken_up_to_a_rate_that_grows_with_the_ranks(ranks, per_s, taken):
    sampler = Sampler()
    by_second = Counter(at // per_s for at in range(5 * per_s) if sampler.takes(ranks, at / per_s))
    assert by_second[4] == pytest.approx(taken, abs=1)


def test_a_burst_is_taken_whole_and_a_lull_earns_only_one_more():
    sampler = Sampler()
    assert [sum(sampler.takes(8, now_s) for _ in range(1000)) for now_s in (0.0, 3600.0)] == [160, 160]


def test_a_slow_rank_and_the_length_of_replies_are_still_learned_at_a_high_rate():
    bench, rng = Bench(*[{}] * 4), Random(0)
    ranks = bench.fleet.ranks
    running = [(rng.random(), bench.decoding(32, pin=rank, strict=True)) for rank in ranks * 30]
    for _ in range(2500):  # about 500 a second
        running.remove(ending := min(running, key=lambda one: one[0]))
        bench.now_s, rank = ending[0], ending[1].lease.rank
        bench.finish(ending[1], Usage(output_tokens=11))
        running.append((bench.now_s + (0.6 if rank is ranks[3] else 0.2), bench.decoding(32, pin=rank, strict=True)))
    latency = bench.dispatcher.latency
    assert latency.constants[OUTPUT_TOKENS] == pytest.approx(10, rel=0.15)
    assert latency.table[DECODE_SLOWNESS].argmax() == 3
    assert latency.table[DECODE_SLOWNESS, 3] > 1.3 * latency.table[DECODE_SLOWNESS, :3].max()
