"""Each engine's way from a chat request to the text that it tokenizes."""

from collections.abc import Callable
from typing import NamedTuple

from adp_router.config.releases import Release
from adp_router.prompts.bodies import Json
from adp_router.prompts.conversions import sglang_messages, sglang_responses, vllm_messages, vllm_responses
from adp_router.prompts.conversions.traits import Traits
from adp_router.prompts.dialects import llamacpp, sglang, trtllm, vllm
from adp_router.prompts.media import Media
from adp_router.prompts.releases import SGLANG_1
from adp_router.prompts.template import Templates


class Dialect(NamedTuple):
    # Gives texts that the engine tokenizes one by one and joins.
    render: Callable[[Json, Templates, Media, Release], list[str]]
    # The field of a chat request whose token ids replace the messages.
    ids_field: str | None = None
    # Whether `truncate_prompt_tokens` is obeyed.
    truncates: bool = False
    # Whether the text of a Responses request gets the tokenizer's special tokens, on top of the template's.
    wraps_responses: bool = False
    # Whether the engine uses the tokenizer that transformers builds anew, not the one that the file describes.
    rebuilds_tokenizer: bool = True
    from_messages: Callable[[Json, Traits], Json] = vllm_messages.as_chat
    from_responses: Callable[[Json, Traits], Json] = vllm_responses.as_chat
    local_traits: Callable[[Json, Templates, Release], Traits] = vllm.local_traits
    # The first release that may store a prompt with media under a salt of its own making.
    salts_media_since: Release | None = None


DIALECTS = {
    "vllm": Dialect(vllm.render, truncates=True, wraps_responses=True),
    "sglang": Dialect(
        sglang.render,
        ids_field="input_ids",
        rebuilds_tokenizer=False,
        from_messages=sglang_messages.as_chat,
        from_responses=sglang_responses.as_chat,
        local_traits=sglang.local_traits,
        salts_media_since=SGLANG_1,
    ),
    "trtllm": Dialect(trtllm.render, ids_field="prompt_token_ids"),
    "llamacpp": Dialect(llamacpp.render, rebuilds_tokenizer=False),
    "openai": Dialect(vllm.render),
}
