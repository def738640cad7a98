"""Whatever this release offers is in a sample, so that a later one cannot drop it unnoticed."""

import json
from typing import get_args

import pytest
import typer
from pydantic import BaseModel
from ruamel.yaml import YAML

from adp_policies.registry import find_term, term_names
from adp_policies.spec import PolicySpec
from adp_policies.terms import Cost, Filter, Picker
from adp_router.cli.main import app
from adp_router.config.schema import Config
from adp_router.sim.model.spec import FleetSpec
from tests.support.paths import DATA

STORED = DATA / "stored"
TERMS = {"filters": Filter, "costs": Cost, "picker": Picker}


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)


def keys_of(model, prefix=""):
    for name, field in model.model_fields.items():
        yield (key := prefix + (field.alias or name))
        for inner in models_in(field.annotation):
            if inner in TERMS.values():
                for term in term_names(inner):
                    yield f"{key}.{term}"
                    yield from keys_of(find_term(term, inner), f"{key}.{term}.")
            elif inner is not PolicySpec:  # policies have samples of their own
                yield from keys_of(inner, f"{key}.")


def keys_in(given, prefix=""):
    if isinstance(given, list):
        for item in given:
            yield from keys_in(item, prefix)
    elif isinstance(given, dict):
        for key, value in given.items():
            yield prefix + key
            yield from keys_in(value, f"{prefix}{key}.")


@pytest.mark.parametrize(("kind", "model"), [("router", Config), ("policy", PolicySpec), ("fleet", FleetSpec)])
def test_every_key_is_in_a_sample(kind, model):
    sampled = {key for path in STORED.glob(f"*/*{kind}.yaml") for key in keys_in(YAML(typ="safe").load(path))}
    assert [key for key in keys_of(model) if key not in sampled] == []


def flags_of(group, prefix=""):
    for name, command in group.commands.items():
        yield prefix + name, None
        for option in command.params:
            yield from ((prefix + name, flag) for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-")
        if hasattr(command, "commands"):
            yield from flags_of(command, f"{prefix}{name} ")


def test_the_commands_and_flags_are_those_of_all_releases():
    releases = [json.loads(path.read_text()) for path in STORED.glob("*/flags.json")]
    kept = {(name, flag) for release in releases for name, flags in release.items() for flag in (None, *flags)}
    assert set(flags_of(typer.main.get_command(app))) == kept
