"""Half a surrogate pair, which a client leaves when it cuts a text inside an emoji. No tokenizer takes one."""

import re

from msgspec.structs import replace

from adp_router.cache.keys import Tokens
from adp_router.prompts.drafts import Draft

_SURROGATE = re.compile("[\ud800-\udfff]")


def without_surrogates(draft: Draft) -> Draft:
    """Only the engine knows what it makes of one. So, as with media, the ids from the first on are stand-ins."""
    segments: list[str | Tokens] = []
    has_stand_ins = draft.has_media
    for segment in draft.segments:
        if isinstance(segment, str) and (found := _SURROGATE.search(segment)):
            segments += segment[: found.start()], _mended(segment[found.start() :])
            has_stand_ins = True
        else:
            segments.append(segment)
    return replace(draft, segments=segments, has_media=has_stand_ins, other_texts=[*map(_mended, draft.other_texts)])


def _mended(text: str) -> str:
    return text.encode(errors="replace").decode()
