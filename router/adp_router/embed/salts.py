"""A `cache_salt` in the form under which a cache manager stores it."""

from collections.abc import Callable
from hashlib import sha256
from typing import Literal

SaltForm = Literal["sha256", "blake3", "string"]


def salt_converter(form: SaltForm) -> Callable[[str], int | str]:
    if form == "string":
        return str
    if form == "sha256":
        return lambda salt: _salt_id(sha256(salt.encode()).digest())
    if form == "blake3":
        try:
            from blake3 import blake3
        except ImportError as error:
            raise ImportError('salt="blake3" needs the blake3 package; install it beside the engine') from error
        return lambda salt: _salt_id(blake3(salt.encode()).digest())
    raise ValueError(f'unknown salt form {form!r}; use "sha256", "blake3" or "string"')


def _salt_id(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little")
