"""What the protocols have in common."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any

from adp_router.messages.placement import Pairing
from adp_router.prompts.apis import Api

Members = dict[str, Any]
"""Of a body. A value may be a `msgspec.Raw`, which keeps the client's bytes."""

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_SERVERS_TOOLS = ("mcp", "code_interpreter", "web_search_preview", "container")


class BadReplyError(Exception):
    """A prefill server has answered 200 with something that is no reply of the API."""


class Next(Enum):
    """What follows a prefill's reply."""

    TRANSFER = auto()
    RECOMPUTE = auto()
    """The prefill rank has nothing to hand over, so the decode rank serves the client's own body."""
    ANSWER = auto()
    """The reply is the whole answer."""


class Transfer(ABC):
    """For one pair of legs. A retry has a new one, so nothing that names a transfer is ever used twice."""

    decode_headers = b""
    holds_blocks = True
    """The prefill rank keeps its blocks for a whole lease if the decode server refuses the request."""
    reports_prefill = True
    """The decode rank gives the prefill's count of cached tokens, and not all that it has fetched."""

    def __init__(self, api: Api, body: Members, pairing: Pairing) -> None:
        self.api = api
        self.body = body
        self.pairing = pairing

    @classmethod
    def obstacle(cls, api: Api, fields: dict[str, Any]) -> str | None:
        """What keeps a request from being split, in words for its client. One transfer serves one sequence."""
        prompts = fields.get("prompt") if api is Api.COMPLETIONS else None
        if isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int):
            return "a list of prompts"
        if any(fields.get(key) not in (None, 1) for key in ("n", "best_of")) or fields.get("use_beam_search"):
            return "more than one choice"
        if fields.get("prompt_logprobs") is not None or (fields.get("echo") and _wants_logprobs(fields)):
            return "the logprobs of the prompt"
        if fields.get("prompt_embeds") is not None:
            return "prompt_embeds"
        if 0 in (fields.get("max_tokens"), fields.get("max_completion_tokens")):
            return "a limit of 0 tokens"
        if cls.holds_blocks and not _has_sound_options(fields):
            return "a limit or an option of streaming that is not valid"
        return _obstacle_of_responses(fields) if api is Api.RESPONSES else None

    @property
    def directory_url(self) -> str | None:
        """If there is one, its page goes to `take_directory` before the prefill leg."""
        return None

    def take_directory(self, page: Any) -> None:
        raise NotImplementedError

    @abstractmethod
    def prefill_body(self) -> Members:
        """It never asks for a stream."""

    @abstractmethod
    def take_reply(self, reply: dict[str, Any]) -> Next:
        """Raises `BadReplyError`."""

    @abstractmethod
    def decode_body(self) -> Members: ...

    def _unstreamed(self) -> Members:
        """The response that counts is the decode leg's, so the prefill server need not store its own."""
        body = self.body | ({"stream": False, "store": False} if self.api is Api.RESPONSES else {"stream": False})
        body.pop("stream_options", None)
        return body


def _has_sound_options(fields: dict[str, Any]) -> bool:
    """Of those that the prefill leg replaces, and that only the decode server would see."""
    least, streams, options = fields.get("min_tokens") or 0, fields.get("stream"), fields.get("stream_options")
    limits = [fields[key] for key in _LIMITS if fields.get(key) is not None]
    if type(least) is not int or least < 0 or any(type(most) is not int or most < max(least, 1) for most in limits):
        return False
    return isinstance(streams, bool | None) and isinstance(options, dict | None) and bool(streams or not options)


def _wants_logprobs(fields: dict[str, Any]) -> bool:
    """Completions give a count, of which 0 is one."""
    return fields.get("logprobs") is not None and fields["logprobs"] is not False


def _obstacle_of_responses(fields: dict[str, Any]) -> str | None:
    if key := next((key for key in ("previous_response_id", "background") if fields.get(key)), None):
        return key
    tools = fields.get("tools")
    kinds = [tool.get("type") for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    # The server prompts its model again after each call of such a tool, with the same transfer parameters.
    return "a tool that the server runs" if any(kind in _SERVERS_TOOLS for kind in kinds) else None
