"""The base of every section of YAML. Each error that it raises reads "what is wrong; how to fix it"."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

Location = tuple[int | str, ...]

_ADVICE = {
    "missing": "this key is required; add it",
    "bool": "expected a yes or no; write true or false",
    "int": "expected a whole number; write digits only, like 4",
    "float": "expected a number; write it like 1.5",
    "finite_number": "expected a finite number; write it like 1.5",
    "string_too_short": "this is empty; give it a value",
    "string_type": "expected text; put the value in quotes",
    "list": "expected a list; write it like [a, b], or start each item with a dash",
    "tuple": "expected a list; write it like [a, b], or start each item with a dash",
    "dict": "expected a mapping; write it like {key: value}",
    "too_short": "too few entries; give at least {min_length}",
    "too_long": "too many entries; give at most {max_length}",
    "greater_than": "too small; use more than {gt}",
    "greater_than_equal": "too small; use at least {ge}",
    "less_than": "too large; use less than {lt}",
    "less_than_equal": "too large; use at most {le}",
    "value_error": "{error}",
}


class Settings(BaseModel):
    """A section of YAML: immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="wrap")
    @classmethod
    def _advise(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return handler({} if data is None else data)  # a section whose keys are all commented out
        except ValidationError as error:
            raise invalid(*explain(error, cls)) from None


def invalid(*problems: tuple[Location, str]) -> ValidationError:
    """An error for a validator to raise, about keys at or below the one that it checks."""
    return ValidationError.from_exception_data(
        "settings",
        [
            {"type": PydanticCustomError("advised", "{text}", {"text": text}), "loc": location, "input": None}
            for location, text in problems
        ],
    )


def explain(error: ValidationError, section: type[Settings]) -> Iterator[tuple[Location, str]]:
    """Each problem that validating `section` found, with its fix."""
    for detail in error.errors():
        yield detail["loc"], _advice(detail, section)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A fix for a name that is not among `choices`."""
    names = list(choices)
    close = get_close_matches(str(word), names, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return f"use one of: {', '.join(names)}" if names else "remove it"


def _advice(detail: ErrorDetails, section: type[Settings]) -> str:
    kind, context = detail["type"], detail.get("ctx", {})
    if kind in ("extra_forbidden", "invalid_key"):
        return f"unknown key; {suggest(detail['loc'][-1], section.model_fields)}"
    if kind == "model_type":
        return f"expected a mapping; write `key: value` with keys from: {', '.join(section.model_fields)}"
    if kind == "literal_error":
        return f"unknown value; {suggest(detail['input'], context['expected'].split(chr(39))[1::2])}"
    advice = _ADVICE.get(kind) or _ADVICE.get(kind.partition("_")[0])
    return advice.format(**context) if advice else detail["msg"]
