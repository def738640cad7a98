"""The configuration as a JSON Schema. Pydantic describes the values that it reads; this describes what is written."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from adp_policies.registry import find_term, term_names
from adp_policies.settings import Settings
from adp_policies.spec import PolicySpec, preset_names
from adp_policies.terms import Cost, Filter, Picker
from adp_router.config.schema import Config, EndpointConfig
from adp_router.config.values import HostPort

_NULL = {"type": "null"}
_VARIABLE = {"type": "string", "pattern": r"\$\{[\w.-]+\}"}
_KINDS: dict[str, type[Settings]] = {"filters": Filter, "costs": Cost, "picker": Picker}
_QUANTITIES: dict[str, tuple[str, str, str, dict[str, float]]] = {
    "parse_duration": ("duration", r"(us|ms|s|m|h)", "25ms", {"s": 1, "ms": 1e-3}),
    "_parse_size": ("size", r"(B|[kKMG]B|[KMG]iB)", "256MiB", {"GiB": 2**30, "MiB": 2**20, "B": 1}),
    "_parse_rate": ("rate", r"/\s*(s|m|h)", "10/s", {"/s": 1}),
}
"""By the name of the function that reads it: what it is, its units, an example, and the units to write a default in."""
_PATTERNS = {
    "parse_host_port": r"^(\[[0-9A-Fa-f:.]+\]|[\w.*-]*):\d{1,5}$",
    "_clean_url": r"^\s*[Hh][Tt][Tt][Pp][Ss]?://",
    "_check_zmq_address": r"^tcp://.*:\d{1,5}$",
    "_check_name": r"^[\w.:-]{1,128}$",
    "_check_route": r"^(/[\w-][\w.-]*)+$",
}


def json_schema() -> JsonSchemaValue:
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "adp-router configuration"}


class _AsWritten(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        written = super().generate_inner(schema)
        if schema["type"] in ("int", "float", "bool", "literal"):
            return _either(written, _VARIABLE)
        reader = _reader_of(schema)
        if reader in _QUANTITIES:
            kind, units, example, _ = _QUANTITIES[reader]
            text = {"type": "string", "pattern": rf"^(0|\s*(\d+(\.\d*)?|\.\d+)\s*{units}\s*)$", "examples": [example]}
            return _either(text, {"const": 0}, _VARIABLE) | {"description": f"A {kind} with its unit, like {example}."}
        if reader in _PATTERNS:
            return _either({"type": "string", "pattern": _PATTERNS[reader]}, _VARIABLE)
        return _either(written["items"], written) if reader == "_as_list" else written

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        written, default = self.generate_inner(schema["schema"]), schema.get("default")
        for reader in _readers_of(schema["schema"]):
            if reader in _QUANTITIES and default is not None:
                default = _with_unit(default, _QUANTITIES[reader][3])
        if isinstance(default, HostPort):
            default = str(default)
        if default in (None, ()) or isinstance(default, BaseModel | dict):
            return written
        return {**written, "default": list(default) if isinstance(default, tuple) else default}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        written, model = super().model_schema(schema), schema["cls"]
        del written["title"]
        if model is PolicySpec:
            presets = {"enum": preset_names()}
            written["properties"] |= {key: self._terms(kind) for key, kind in _KINDS.items()}
            written["properties"]["preset"] = _either(presets, _VARIABLE, _NULL)
            return _either(presets, {"type": "string", "description": "A policy's file."}, written)
        if model is EndpointConfig:
            return _either(written["properties"]["url"], written)
        if issubclass(model, Filter | Cost | Picker):
            written.pop("required", None)  # the preset may give them
        return written if "required" in written else written | {"type": ["object", "null"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def _terms(self, kind: type[Settings]) -> JsonSchemaValue:
        terms = {}
        for name in term_names(kind):
            with suppress(ValueError):  # an installed term of another kind
                if (term := find_term(name, kind)) is not None:
                    terms[name] = _either(self.generate_inner(term.__pydantic_core_schema__), {"const": False})
        mapping = {"type": ["object", "null"], "properties": terms, "additionalProperties": False}
        return _either({"enum": list(terms)}, _VARIABLE, mapping)


def _either(*forms: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [inner for form in forms for inner in (form["anyOf"] if form.keys() == {"anyOf"} else [form])]}


def _reader_of(schema: Any) -> str | None:
    return getattr(schema.get("function", {}).get("function"), "__name__", None)


def _readers_of(schema: Any) -> Iterator[str | None]:
    while schema is not None:
        yield _reader_of(schema)
        schema = schema.get("schema")


def _with_unit(value: float, units: dict[str, float]) -> str:
    unit = next((unit for unit, size in units.items() if value % size == 0), list(units)[-1])
    return f"{value / units[unit]:.12g}{unit}"
