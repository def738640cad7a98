import pytest

from adp_router.calibration import fit
from adp_router.calibration.samples import Decode, Samples, Wave
from adp_router.calibration.target import Told


def overlap(*ratios):
    return fit.overlap(2, Samples(waves=[Wave(1000, 2, ratio) for ratio in ratios]), fit.Fit([1e-3, 0, 0, 0], 0))


def test_a_cost_that_would_be_negative_is_zero():
    found = fit.non_negative([(1, 1), (1, 2), (1, 3)], [3.0, 2.0, 1.0], [1.0] * 3)
    assert found.costs == pytest.approx([2.0, 0.0])
    assert found.error == pytest.approx((2 / 3) ** 0.5)


def test_one_spoiled_repeat_of_each_trial_changes_nothing():
    def repeats(batch, context):
        seconds = 0.01 + 1e-4 * batch + 1e-7 * context
        return [Decode(batch, context, seconds * factor, 1) for factor in (9, 1, 1)]

    samples = Samples(decodes=[repeats(1, 20), repeats(16, 320), repeats(4, 40_000)])
    assert fit.decode(1, samples, 0.0).costs == pytest.approx([0.01, 1e-4, 1e-7])


@pytest.mark.parametrize(("times_one", "share"), [(0.9, 0.0), (1.0, 0.0), (1.5, 2 / 3), (2.0, 1.0), (3.0, 1.0)])
def test_the_experts_share_goes_from_free_to_one_after_the_other(times_one, share):
    assert overlap(times_one).expert_share == pytest.approx(share)


@pytest.mark.parametrize("spoiled", range(4))
def test_the_interval_needs_six_waves_and_leaves_out_more_as_they_grow(spoiled):
    least = (6, 9, 12, 15)[spoiled]  # from tables of the sign test
    ratios = [0.5, 5.0] * spoiled + [1.5] * (least - 2 * spoiled)
    assert overlap(*ratios).interval == pytest.approx((2 / 3, 2 / 3))
    assert overlap(*ratios[:-1]).interval == ((0, 1) if spoiled else None)


def test_slots_that_ran_out_only_once_are_no_limit():
    assert [fit.slots(Told(), Samples(slots=seen)) for seen in ([5], [5, 8], [8, 3, 8])] == [None, 8, 8]
