"""Each engine's way from a chat request to the text that it tokenizes."""

from collections.abc import Callable
from typing import NamedTuple

from adp_router.prompts.bodies import Json
from adp_router.prompts.dialects import llamacpp, sglang, trtllm, vllm
from adp_router.prompts.media import Media
from adp_router.prompts.template import Templates


class Dialect(NamedTuple):
    # Gives texts that the engine tokenizes one by one and joins.
    render: Callable[[Json, Templates, Media], list[str]]
    # The field of a chat request whose token ids replace the messages.
    ids_field: str | None = None
    # Whether `truncate_prompt_tokens` is obeyed.
    truncates: bool = False
    # Whether the text of a Responses request gets the tokenizer's special tokens, on top of the template's.
    wraps_responses: bool = False
    # Whether the engine loads its tokenizer with transformers.
    uses_transformers: bool = True


DIALECTS = {
    "vllm": Dialect(vllm.render, truncates=True, wraps_responses=True),
    "sglang": Dialect(sglang.render, ids_field="input_ids"),
    "trtllm": Dialect(trtllm.render, ids_field="prompt_token_ids"),
    "llamacpp": Dialect(llamacpp.render, uses_transformers=False),
    "openai": Dialect(vllm.render),
}
