"""docs/reference/policies.md names everything, with its true default, and its examples run."""

import re
from random import Random

import pytest
from ruamel.yaml import YAML

from adp_policies import Cost, Filter, Picker
from adp_policies.policy import Policy
from adp_policies.registry import find_term, term_names
from adp_policies.spec import Conversations, PolicySpec, preset_names
from tests.manual.pages import notes, page, quoted, section
from tests.support.views import make_ranks, make_request, place

PAGE = page("reference/policies.md")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def read(text):
    return YAML(typ="safe", pure=True).load(text)


def test_every_preset_has_an_entry():
    assert set(preset_names()) == notes(section(PAGE, "Presets")).keys()


@pytest.mark.parametrize(("settings", "heading"), [(PolicySpec, "Keys"), (Conversations, "Conversations")])
def test_every_key_has_an_entry_with_its_default(settings, heading):
    defaults = notes(section(PAGE, heading))
    assert defaults.keys() == settings.model_fields.keys()
    for key, written in defaults.items():
        if written:
            assert settings.model_validate({key: read(written.strip("`"))}) == settings()
        else:
            assert getattr(settings(), key) in (None, {})


@pytest.mark.parametrize("kind", [Filter, Cost, Picker])
def test_every_term_has_an_entry_with_its_defaults(kind):
    defaults = notes(section(PAGE, "Terms"))
    for name in term_names(kind):
        term = find_term(name, kind)
        written = read("{" + ", ".join(quoted(defaults[name])) + "}")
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
