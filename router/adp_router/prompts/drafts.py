"""From the body of any API to a draft: the prompt as text and token ids, with nothing tokenized yet."""

import logging
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from adp_router.cache.keys import Tokens
from adp_router.config.releases import Release
from adp_router.prompts import stable_form
from adp_router.prompts.apis import Api
from adp_router.prompts.bodies import Json, UnreadableError, listed, written
from adp_router.prompts.dialects import Dialect
from adp_router.prompts.media import Media
from adp_router.prompts.template import Templates

BYTES_PER_TOKEN = 4
_MAX_COUNTED_PROMPTS = 256  # of a batch; the others are weighed by their size

_log = logging.getLogger(__name__)


class Draft(Struct, gc=False):
    """`segments` make the prompt: text to tokenize, and stand-ins for media. Or they are the client's ids alone."""

    segments: list[str | Tokens]
    has_media: bool = False
    # Whether even the tokens before its media may be stored apart from other prompts'.
    is_apart: bool = False
    # False if the text is only a stable form of a chat, for lack of a template that tells what the engine makes of it.
    is_rendered: bool = True
    add_special_tokens: bool = False
    keep: slice | None = None
    # The other prompts of a batch, which only add weight.
    other_texts: Sequence[str] = ()
    other_tokens: int = 0


class Rendering(NamedTuple):
    """How the pool's engine makes text of a chat."""

    dialect: Dialect
    templates: Templates | None
    release: Release


def draft(api: Api, body: Json, rendering: Rendering) -> Draft | None:
    """None if the prompt is, in part, stored in the engine."""
    dialect = rendering.dialect
    keep = _truncation(api, body) if "truncate_prompt_tokens" in body and dialect.truncates else None
    match api:
        case Api.CHAT if dialect.ids_field and body.get(dialect.ids_field) is not None:
            return Draft([to_tokens(listed(body[dialect.ids_field]))])
        case Api.CHAT:
            return _chat(body, rendering, keep)
        case Api.COMPLETIONS:
            return _raw(body["prompt"], body.get("add_special_tokens", True), keep)
        case Api.RESPONSES if body.get("previous_response_id") or body.get("conversation"):
            return None
        case Api.RESPONSES | Api.MESSAGES:
            return _agent(api, body, rendering)
        case Api.EMBEDDINGS:
            return _embedding(body, rendering, keep)


def prompt_field(api: Api) -> str:
    return "prompt" if api is Api.COMPLETIONS else "input"


def to_tokens(ids: Sequence[Any]) -> Tokens:
    """Raises unless every one of `ids` is an integer that fits."""
    tokens = np.frombuffer(array("I", ids if isinstance(ids, list) else list(ids)), np.uint32)
    if any(ids[at] is True or ids[at] is False for at in (tokens < 2).nonzero()[0].data):
        raise UnreadableError("a boolean is no token id")
    return tokens


def _raw(prompt: object, add_special_tokens: bool, keep: slice | None) -> Draft:
    prompts: list[Any] = [prompt] if isinstance(prompt, str) or isinstance(listed(prompt)[0], int) else listed(prompt)
    first, others = prompts[0], prompts[1:]
    if not first or any(type(other) is not type(first) for other in others):
        raise UnreadableError("an empty prompt, or a mixed batch")
    if not isinstance(first, str):
        other_tokens = sum(len(range(len(other))[keep or slice(None)]) for other in others)
        return Draft([to_tokens(listed(first))], keep=keep, other_tokens=other_tokens)
    return Draft(
        [first],
        add_special_tokens=add_special_tokens,
        keep=keep,
        other_texts=others[:_MAX_COUNTED_PROMPTS],
        other_tokens=sum(map(len, others[_MAX_COUNTED_PROMPTS:])) // BYTES_PER_TOKEN,
    )


def _embedding(body: Json, rendering: Rendering, keep: slice | None) -> Draft:
    match given := body["messages"] if "messages" in body else body["input"]:
        case [dict(), *_]:
            chats = [given]
        case [[dict(), *_], *_]:
            chats = given
        case _:
            return _raw(given, body.get("add_special_tokens", True), keep)
    first = _chat({"add_generation_prompt": False, **body, "messages": chats[0]}, rendering, keep)
    first.other_tokens = sum(len(written(chat)) for chat in chats[1:]) // BYTES_PER_TOKEN
    return first


def _agent(api: Api, body: Json, rendering: Rendering) -> Draft:
    _refuse_own_template(body)
    dialect, templates, release = rendering
    if templates is not None:
        try:
            traits = dialect.local_traits(body, templates, release)
            if api is Api.MESSAGES:
                return _chat(dialect.from_messages(body, traits), rendering, None)
            chat = {**dialect.from_responses(body, traits), "add_special_tokens": dialect.wraps_responses}
            return _chat(chat, rendering, None)
        except TimeoutError:
            raise
        except Exception as error:  # noqa: BLE001 - these APIs keep growing, and the engine may take what we do not
            _log.debug("a prompt of %s is not converted: %s", api.value, type(error).__name__)
    media = Media()
    return Draft(media.split(stable_form.of_agent(api, body, media)), media.count > 0, is_rendered=False)


def _chat(body: Json, rendering: Rendering, keep: slice | None) -> Draft:
    _refuse_own_template(body)
    if not body["messages"]:
        raise UnreadableError("no messages")
    dialect, templates, release = rendering
    media = Media()
    texts = [stable_form.of_chat(body, media)] if templates is None else dialect.render(body, templates, media, release)
    segments = [segment for text in texts for segment in media.split(text)]
    has_media = media.count > 0
    is_apart = has_media and dialect.salts_media_since is not None and release >= dialect.salts_media_since
    return Draft(segments, has_media, is_apart, templates is not None, bool(body.get("add_special_tokens")), keep)


def _refuse_own_template(body: Json) -> None:
    if body.get("chat_template") or (body.get("chat_template_kwargs") or {}).get("chat_template"):
        raise UnreadableError("a client's template is a program, which the router does not run")


def _truncation(api: Api, body: Json) -> slice | None:
    """The tokens that `truncate_prompt_tokens` keeps. At -1 it cuts to the model's limit, which few prompts reach."""
    limit = body.get("truncate_prompt_tokens")
    if limit is None or limit == -1 or api in (Api.RESPONSES, Api.MESSAGES):
        return None
    if type(limit) is not int or limit < 1:
        raise UnreadableError("nothing would be left of the prompt")
    side = body.get("truncation_side") or ("right" if api is Api.EMBEDDINGS else "left")
    return slice(-limit, None) if side == "left" else slice(limit)
