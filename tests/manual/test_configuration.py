"""docs/reference/configuration.md and the examples stay true to the code."""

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
from adp_router.sim.tokenizer import write_tokenizer
from tests.manual.pages import DOCS, notes, page, section
from tests.support.paths import ROOT

PAGE = page("reference/configuration.md")


def fields_of(settings, prefix=""):
    for name, field in settings.model_fields.items():
        key, kinds = prefix + (field.alias or name), (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)
        if inner in (None, PolicySpec):
            yield key, field
        else:
            yield from fields_of(inner, key + ("[]." if get_origin(field.annotation) is tuple else "."))


def documented_defaults():
    defaults = {}
    for under, keys in re.findall(r"Keys (?:under `(.+?)`|at the top level):\n\n(.+?)\n\n", PAGE, re.DOTALL):
        defaults |= {f"{under}.{key}".lstrip("."): default for key, default in notes(keys).items()}
    return defaults


def test_every_key_has_an_entry_with_its_real_default():
    fields, defaults = dict(fields_of(Config)), documented_defaults()
    assert sorted(defaults) == sorted(fields)
    for key, field in fields.items():
        default = field.get_default(call_default_factory=True)
        if field.is_required():
            assert defaults[key] == "required", key
        elif not defaults[key]:
            assert default in (None, (), {}, ""), key
        else:
            written = YAML(typ="safe").load(defaults[key].strip("`"))
            assert TypeAdapter(field.rebuild_annotation()).validate_python(written) == default, key


@pytest.mark.parametrize(
    ("path", "heading", "names"),
    [
        ("guides/security.md", "What changes in a tenant's request", STEERING_FIELDS),
        ("guides/security.md", "What changes in a tenant's request", [*map(bytes.decode, PASSED_HEADERS)]),
        ("reference/configuration.md", "Reloading", FIXED_KEYS),
    ],
)
def test_a_list_in_the_manual_is_whole(path, heading, names):
    text = section(page(path), heading)
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_is_valid(path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", path.read_text()):
        monkeypatch.setenv(name, f"value-of-{name}")
    assert load_config(Document.read(path)).pools[0].endpoints


def configurations_in_the_manual():
    for path in sorted(DOCS.rglob("*.md")):
        for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)):
            if re.match("policy:", text):
                yield pytest.param(f"pools:\n  - {text}", id=f"{path.stem}-{number}")
            elif re.search("^(pools|tenants|record):", text, re.MULTILINE) and "tls.crt" not in text:
                whole = text if "pools:" in text else f"{text}pools: [{{}}]\n"
                yield pytest.param(whole, id=f"{path.stem}-{number}")


@pytest.mark.parametrize("text", list(configurations_in_the_manual()))
def test_a_configuration_in_the_manual_is_valid(text, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, f"a-value-that-is-long-enough-for-{name}")
    write_tokenizer(tmp_path / "tokenizer")
    (path := tmp_path / "router.yaml").write_text(text)
    assert load_config(Document.read(path)).pools
