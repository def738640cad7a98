"""How much of one prompt is read. What lies beyond only adds weight, by its size."""

from msgspec.structs import replace

from adp_router.cache.keys import Tokens
from adp_router.prompts.bodies import UnreadableError
from adp_router.prompts.drafts import BYTES_PER_TOKEN, Draft

MAX_TEXT_BYTES = 8 * 2**20  # a million tokens of twice the usual size
MAX_TOKENS = 2**21


def within_bounds(draft: Draft) -> Draft:
    """The draft with `MAX_TEXT_BYTES` of text at most. The cut is at a fixed place, so later turns share the rest."""
    room, unread_bytes = MAX_TEXT_BYTES, 0
    segments: list[str | Tokens] = []
    for segment in draft.segments:
        if unread_bytes:
            unread_bytes += len(segment) if isinstance(segment, str) else segment.nbytes
        elif isinstance(segment, str):
            head, head_bytes = _head(segment, room)
            segments.append(head)
            room -= head_bytes
            bytes_per_char = head_bytes / len(head) if head else 1
            unread_bytes = int((len(segment) - len(head)) * bytes_per_char)
        else:
            segments.append(segment)
    unread_tokens = -(-unread_bytes // BYTES_PER_TOKEN)
    if unread_tokens and draft.keep is not None:
        if draft.keep.stop is None:
            raise UnreadableError("what is kept of the prompt lies beyond what is read")
        unread_tokens = min(unread_tokens, max(draft.keep.stop - MAX_TEXT_BYTES // BYTES_PER_TOKEN, 0))
    others = []
    for text in draft.other_texts:
        head, head_bytes = _head(text, room)
        room -= head_bytes
        if len(head) == len(text):
            others.append(text)
        else:
            unread_tokens += len(text) // BYTES_PER_TOKEN + 1
    return replace(draft, segments=segments, other_texts=others, other_tokens=draft.other_tokens + unread_tokens)


def _head(text: str, max_bytes: int) -> tuple[str, int]:
    """The longest start of `text` that has at most `max_bytes` in UTF-8, and its size."""
    head = text[:max_bytes]
    if head.isascii():
        return head, len(head)
    data = head.encode(errors="surrogatepass")
    if len(data) <= max_bytes:
        return head, len(data)
    while data[max_bytes] & 0xC0 == 0x80:  # inside a character
        max_bytes -= 1
    return data[:max_bytes].decode(errors="surrogatepass"), max_bytes
