"""docs/policies.md names everything, with its true default, and its examples run."""

import re
from random import Random

import pytest
from ruamel.yaml import YAML

from adp_policies import Cost, Filter, Picker
from adp_policies.policy import Policy
from adp_policies.registry import find_term, term_names
from adp_policies.spec import Conversations, PolicySpec, preset_names
from tests.support.paths import ROOT
from tests.support.views import make_ranks, make_request, place

PAGE = (ROOT / "docs" / "policies.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| `([\w-]+)` \| (.*)$", PAGE, re.MULTILINE))


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def read(text):
    return YAML(typ="safe", pure=True).load(text)


def test_every_preset_has_a_row():
    assert set(preset_names()) <= ROWS.keys()


@pytest.mark.parametrize("section", [PolicySpec, Conversations])
def test_every_key_has_a_row_with_its_default(section):
    for key in section.model_fields:
        written = ROWS[key].partition(" | ")[0]
        if written == "none":
            assert getattr(section(), key) in (None, {})
        else:
            assert section.model_validate({key: read(written.strip("`"))}) == section()


@pytest.mark.parametrize("kind", [Filter, Cost, Picker])
def test_every_term_has_a_row_with_its_defaults(kind):
    for name in term_names(kind):
        term = find_term(name, kind)
        written = read("{" + ", ".join(re.findall(r"`(\w+: [^`]+)`", ROWS[name])) + "}")
        assert written.keys() == term.model_fields.keys() - {"weight"}
        assert term.model_validate(written) == term()


@pytest.mark.parametrize("example", examples("yaml"), ids=lambda text: text.split()[1])
def test_a_yaml_example_loads(example):
    assert PolicySpec.model_validate(read(example)).preset in preset_names()


def test_the_example_of_a_term_runs():
    (source,) = examples("python")
    names = {"__name__": __name__}
    exec(source, names)
    policy = Policy(PolicySpec().model_copy(update={"costs": {"remote": names["Remote"](prefix="a/0")}}))
    assert place(policy, [make_request(10, [0, 0])], make_ranks([0, 0]), 0.0, Random(0)) == [1]
