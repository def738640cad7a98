"""What the JSON bodies that publish and look up reusable work have in common."""

from typing import Annotated, TypeVar

import msgspec
import numpy as np

from adp_router.cache.keys import Scope, Tokens

MAX_TOKENS = 2**20

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
Text = Annotated[str, msgspec.Meta(max_length=1024)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
TokenBytes = Annotated[bytes, msgspec.Meta(max_length=4 * MAX_TOKENS)]

_Body = TypeVar("_Body")


class MalformedError(Exception):
    """The body deserves a 422, and has changed nothing. The text never quotes a salt or a token."""


class ScopedTokens(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A misspelt `cache_salt` would publish into the unsalted scope, so unknown fields are errors."""

    model: Name
    tokens_b64: TokenBytes
    adapter: Name | None = None
    cache_salt: Text | None = None

    @property
    def scope(self) -> Scope:
        return Scope(self.model, self.adapter, self.cache_salt)


def decode(body: bytes | msgspec.Raw, shape: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MalformedError(str(error)) from None
    except ValueError:
        raise MalformedError("The body is not UTF-8.") from None


def tokens_of(token_bytes: bytes) -> Tokens:
    if len(token_bytes) % 4:
        raise MalformedError("tokens_b64 does not hold a whole number of uint32 ids")
    return np.frombuffer(token_bytes, np.uint32)
