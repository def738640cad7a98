"""Images, audio, video and files, whose tokens only the engine knows.

Each goes through the template as a *mark*, a short text with its hash, which then becomes stand-in tokens.
"""

import re

import numpy as np
import orjson
from xxhash import xxh3_128_hexdigest

from adp_router.cache.keys import Tokens
from adp_router.prompts.bodies import Json, UnreadableError, written

STAND_IN_TOKENS = 256
_MAX_MEDIA = 4096
_HIGH_BIT = np.uint32(1 << 31)  # no vocabulary reaches it
_MARK = re.compile(r"\[adp-media-([0-9a-f]{32})\]")


class Media:
    """The media of one request."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0

    def mark(self, part: Json) -> str:
        """The text that stands for a content part. A client's `uuid` names the media, which may then be left out."""
        self.count += 1
        if self.count > _MAX_MEDIA:
            raise UnreadableError("too many media")
        identity = part.get("uuid") or {key: value for key, value in part.items() if key != "cache_control"}
        return f"[adp-media-{xxh3_128_hexdigest(written(identity, orjson.OPT_SORT_KEYS))}]"

    def split(self, text: str) -> list[str | Tokens]:
        """The stretches of `text`, with stand-ins in place of its marks."""
        if not self.count:
            return [text]
        return [_stand_ins(found) if at % 2 else found for at, found in enumerate(_MARK.split(text, self.count))]


def _stand_ins(digest: str) -> Tokens:
    return np.resize(np.frombuffer(bytes.fromhex(digest), "<u4") | _HIGH_BIT, STAND_IN_TOKENS)
