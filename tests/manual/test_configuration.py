"""docs/configuration.md and the examples stay true to the code."""

import re
from typing import get_args, get_origin

import pytest
from pydantic import TypeAdapter
from ruamel.yaml import YAML

from adp_policies.settings import Settings
from adp_policies.spec import PolicySpec
from adp_router.config.changes import FIXED_KEYS
from adp_router.config.document import Document
from adp_router.config.load import load_config
from adp_router.config.schema import Config
from adp_router.request.isolation import PASSED_HEADERS, STEERING_FIELDS
from tests.support.paths import ROOT

DOCS = ROOT / "docs"


def fields_of(section, prefix=""):
    for name, field in section.model_fields.items():
        key, kinds = prefix + (field.alias or name), (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)
        if inner in (None, PolicySpec):
            yield key, field
        else:
            yield from fields_of(inner, key + ("[]." if get_origin(field.annotation) is tuple else "."))


def documented_defaults():
    defaults, prefix = {}, ""
    for line in (DOCS / "configuration.md").read_text().splitlines():
        if line.startswith("| Key"):
            prefix = "".join(f"{section}." for section in re.findall("`(.+?)`", line))
        elif line.startswith("| `"):
            keys, default = line.split(" | ")[:2]
            defaults |= {prefix + key: default for key in re.findall("`(.+?)`", keys)}
    return defaults


def test_every_key_has_a_row_with_its_real_default():
    fields, defaults = dict(fields_of(Config)), documented_defaults()
    assert sorted(defaults) == sorted(fields)
    for key, field in fields.items():
        default = field.get_default(call_default_factory=True)
        if field.is_required():
            assert defaults[key] == "required", key
        elif defaults[key] == "none":
            assert default in (None, (), {}, ""), key
        else:
            written = YAML(typ="safe").load(defaults[key].strip("`"))
            assert TypeAdapter(field.rebuild_annotation()).validate_python(written) == default, key


@pytest.mark.parametrize(
    ("page", "names"),
    [("security.md", [*STEERING_FIELDS, *map(bytes.decode, PASSED_HEADERS)]), ("operations.md", FIXED_KEYS)],
)
def test_a_list_in_the_manual_is_whole(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_is_valid(path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", path.read_text()):
        monkeypatch.setenv(name, f"value-of-{name}")
    assert load_config(Document.read(path)).pools[0].endpoints
