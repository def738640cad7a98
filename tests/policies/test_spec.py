"""Laying settings over a preset, and terms that come from another package."""

import sys
from random import Random

import pytest
from pydantic import ValidationError

from adp_policies.spec import PolicySpec
from tests.support.views import make_policy, make_ranks, make_request

TERMS = """
import numpy as np
from adp_policies import Cost, Picker

class Avoid(Cost):
    rank: str = "a/0"

    def cost(self, choice):
        return np.array([name == self.rank for name in choice.ranks.ids], float)

class NotANumber(Cost):
    def cost(self, choice):
        return np.array([0, np.nan])

class Always(Picker):
    rank: int

    def pick(self, choice, costs):
        return self.rank
"""
ENTRY_POINTS = """
[adp_policies.terms]
avoid = acme_terms:Avoid
kv_usage = acme_terms:Avoid
not_a_number = acme_terms:NotANumber
always = acme_terms:Always
broken = acme_terms:Absent
"""


@pytest.fixture
def _installed(tmp_path, monkeypatch):
    (tmp_path / "acme_terms.py").write_text(TERMS)
    info = tmp_path / "acme_terms-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-terms\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("acme_terms", None)


def spec(**settings):
    return PolicySpec.model_validate(settings)


def place(settings, available=(True, True)):
    ranks = make_ranks([0, 0], available=available)
    return make_policy(**settings).place([make_request(10, [0, 0])], ranks, 0.0, Random(0))[0].rank


def test_a_change_to_one_setting_keeps_the_rest_of_the_preset():
    changed = spec(preset="threshold", picker={"threshold": {"min_match": 0.5}})
    assert changed.picker["threshold"].model_dump() == {"min_match": 0.5, "max_spread": 64, "max_ratio": 1.5}
    assert list(changed.costs) == list(spec(preset="threshold").costs)


def test_false_removes_a_term():
    assert not spec(preset="trtllm", filters={"fair_share": False}).filters


@pytest.mark.parametrize("picker", ["softmax", {"softmax": None}, {"softmax": {"temperature": 1}}])
def test_another_picker_replaces_the_presets(picker):
    assert list(spec(preset="default", picker=picker).picker) == ["softmax"]


@pytest.mark.parametrize("costs", [None, {"uncached_share": None}, "uncached_share"])
def test_a_section_or_term_with_nothing_under_it_keeps_the_presets_settings(costs):
    assert spec(preset="llm-d", costs=costs) == spec(preset="llm-d")


@pytest.mark.usefixtures("_installed")
class TestInstalledTerms:
    def test_one_takes_its_settings_and_decides(self):
        assert [place({"costs": {"avoid": {"rank": name}}}) for name in ("a/0", "a/1")] == [1, 0]

    def test_one_wins_over_a_built_in_of_the_same_name(self):
        assert place({"costs": "kv_usage"}) == 1

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"costs": "avoyd"}, "did you mean avoid"),
            ({"costs": {"avoid": {"rnak": "a/0"}}}, "did you mean rank"),
            ({"filters": "avoid"}, "not a filter"),
            ({"costs": "broken"}, "acme_terms:Absent cannot be imported"),
        ],
    )
    def test_mistakes_are_explained(self, settings, message):
        with pytest.raises(ValidationError, match=message):
            spec(**settings)

    def test_a_cost_that_is_not_a_number_is_an_error(self):
        with pytest.raises(ValueError, match="not finite"):
            place({"costs": "not_a_number"})

    @pytest.mark.parametrize("rank", [-1, 0, 2])
    def test_a_picker_cannot_choose_outside_the_eligible_ranks(self, rank):
        with pytest.raises(ValueError, match="not eligible"):
            place({"picker": {"always": {"rank": rank}}}, available=[False, True])
