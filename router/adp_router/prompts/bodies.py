"""What the readers of request bodies share.

They read a body as if it were valid. One that is not makes them raise, with whatever error, and is counted as
unreadable: it is the engine that tells the client what is wrong.
"""

import json
from typing import Any

import orjson

Json = dict[str, Any]

# The types of content part that hold their text in `text`. The last two come with Responses requests.
TEXT_TYPES = ("text", "input_text", "output_text")
# Claude Code puts this line, which differs in every request, at the start of the system prompt.
BILLING_HEADER = "x-anthropic-billing-header"


class BuiltCall(dict[str, Any]):
    """A tool call that the engine builds itself. Validation, which reorders the keys of a client's, never sees it."""


class UnreadableError(Exception):
    """The router cannot tell which tokens the engine would make of this body."""


def listed(value: object) -> list[Any]:
    """`value`, which must be a list. A string or an object would be iterated without complaint."""
    if not isinstance(value, list):
        raise UnreadableError("a list was expected")
    return value


def written(value: object, option: int | None = None) -> bytes:
    """Bytes that tell one value from another. They are JSON unless it holds the like of half a surrogate pair."""
    try:
        return orjson.dumps(value, option=option)
    except orjson.JSONEncodeError:
        return ascii(value).encode()


def parsed_arguments(call: Json) -> Json:
    """The arguments of a tool call as an object. Raises `ValueError` if they are anything else."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        arguments = json.loads(arguments)  # as the engines do: orjson would round large integers
    elif arguments is None:
        arguments = {}
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return arguments
