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
# A custom tool takes any text, and both engines show it to the model as a function of that text.
CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


class BuiltCall(dict[str, Any]):
    """A tool call that the engine builds itself. Validation, which reorders the keys of a client's, never sees it."""


class UnreadableError(Exception):
    """The router cannot tell which tokens the engine would make of this body."""


class UnknownIdsError(UnreadableError):
    """The engine may well take the request, but its ids cannot be found out in this way."""


def listed(value: object) -> list[Any]:
    """`value`, which must be a list. A string or an object would be iterated without complaint."""
    if not isinstance(value, list):
        raise UnreadableError("a list was expected")
    return value


def input_items(body: Json) -> list[Json]:
    """Of a Responses request."""
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else listed(body["input"])


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def plain_content(parts: list[Json]) -> str | list[Json]:
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts


def object_schema(tool: Json) -> Json:
    """The parameters of a tool of a Messages request."""
    schema: Json = tool["input_schema"]
    return schema if "type" in schema else {**schema, "type": "object"}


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
