"""A policy as it is written in YAML, and the presets that it can start from."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any, Literal

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from ruamel.yaml import YAML

from adp_policies.pickers import Lowest
from adp_policies.registry import find_term, term_names
from adp_policies.settings import Settings, explain, invalid, suggest
from adp_policies.terms import Cost, Filter, Picker
from adp_policies.units import Duration

_PRESETS = files("adp_policies") / "presets"
_KINDS: dict[str, type[Settings]] = {"filters": Filter, "costs": Cost, "picker": Picker}


class Conversations(Settings):
    """Turns of one conversation return to the rank of its first turn."""

    max_sessions: int = Field(65_536, ge=1)
    hold_above_tokens: int | None = Field(None, ge=0)


class Objectives(Settings):
    """What requests should get. Holds for waves are kept within them."""

    ttft: Duration | None = Field(None, gt=0)
    token: Duration | None = Field(None, gt=0)


class WorkingSetSpec(Settings):
    """New sessions wait while those that run fill the caches."""

    max_wait: Duration = 300.0


class PolicySpec(Settings):
    """The settings of a policy. With `preset`, the other keys are laid over that preset's."""

    preset: str | None = None
    order: Literal["arrival", "longest", "work", "prefix"] = "arrival"
    max_active: int | None = Field(None, ge=1)
    max_hold: Duration = 2.0
    waves: bool = False
    objectives: Objectives | None = None
    working_set: WorkingSetSpec | None = None
    max_backlog: Duration | None = None
    match_gate: float = Field(0.0, ge=0, le=1)
    warm_up: bool = False
    count_pinned_tokens: bool = True
    conversations: Conversations | None = None
    filters: dict[str, Filter] = Field(default_factory=dict)
    costs: dict[str, Cost] = Field(default_factory=dict)
    picker: dict[str, Picker] = Field({"lowest": Lowest()}, min_length=1, max_length=1)
    decode: "PolicySpec | None" = None

    @property
    def decode_max_active(self) -> int | None:
        return (self.decode and self.decode.max_active) or self.max_active

    def for_decode(self) -> "PolicySpec":
        """A `decode` that names no preset takes the keys that it lacks from this policy."""
        if self.decode is None or self.decode.preset is not None:
            return self.decode or self
        return self.model_copy(update={key: getattr(self.decode, key) for key in self.decode.model_fields_set})

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, data: Any) -> Any:
        if isinstance(data, str):
            data = {"preset": data}
        if not isinstance(data, dict) or data.get("preset") is None:
            return data
        name = data["preset"]
        if name not in preset_names():
            raise invalid((("preset",), f"there is no such preset; {suggest(name, preset_names())}"))
        return _laid_over(_read_preset(name), data)

    @field_validator("decode", mode="before")
    @classmethod
    def _take_presets_own(cls, data: Any) -> Any:
        """`decode: dynamo` names that preset's rule for decode legs."""
        data = {"preset": data} if isinstance(data, str) else data
        if not isinstance(data, dict) or data.get("preset") not in preset_names():
            return data
        if (rule := _read_preset(data["preset"]).get("decode")) is None:
            return data
        return _laid_over({"filters": {}, **rule}, {key: value for key, value in data.items() if key != "preset"})

    @field_validator("filters", "costs", "picker", mode="before")
    @classmethod
    def _build_terms(cls, data: Any, info: ValidationInfo) -> Any:
        kind = _KINDS[str(info.field_name)]
        data = _as_terms(data)
        if not isinstance(data, dict):
            raise ValueError(f"expected term names with their settings; write it like {{{term_names(kind)[0]}: {{}}}}")
        terms, problems = {}, []
        for name, settings in data.items():
            try:
                term = find_term(str(name), kind)
                if term is None:
                    raise ValueError(f"there is no such term; {suggest(name, term_names(kind))}")
                if settings is not False:
                    terms[name] = term.model_validate(settings)
            except ValidationError as error:
                assert term is not None
                problems += [((name, *location), text) for location, text in explain(error, term)]
            except ValueError as error:
                problems.append(((name,), str(error)))
        if problems:
            raise invalid(*problems)
        return terms


def preset_names() -> list[str]:
    return sorted(path.name.removesuffix(".yaml") for path in _PRESETS.iterdir() if path.name.endswith(".yaml"))


def _read_preset(name: str) -> dict[str, Any]:
    return dict(YAML(typ="safe", pure=True).load((_PRESETS / f"{name}.yaml").read_text(encoding="utf-8")))


def _laid_over(preset: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    base = dict(preset)
    changes = {key: _as_terms(value) if key in _KINDS else value for key, value in data.items()}
    picker, decode = changes.get("picker"), changes.get("decode")
    if isinstance(picker, dict) and picker and picker.keys() != base.get("picker", {}).keys():
        base.pop("picker", None)
    if isinstance(decode, dict) and (rule := base.pop("decode", None)) and "preset" not in decode:
        changes["decode"] = _laid_over(rule, decode)
    return _overlay(base, changes)


def _as_terms(section: Any) -> Any:
    """Spell out a section's short forms, so that naming a preset's term does not reset its settings."""
    if section is None:
        return {}
    if isinstance(section, str):
        return {section: {}}
    if isinstance(section, dict):
        return {name: {} if settings is None else settings for name, settings in section.items()}
    return section


def _overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        old = base.get(key)
        merged[key] = _overlay(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged
