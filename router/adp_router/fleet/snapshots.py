"""Mirrors on disk, so that a restarted router still knows the blocks that no event will name again.

A file holds one rank: a line of JSON, then for each block its key, alias, copies and parent as little-endian uint64.
It has no tokens and no salts. Version 1 had no parents, and no keys that look ahead.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import quote

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest

from adp_router.cache.kernels import ALIAS, COPIES, KEY
from adp_router.cache.keys import HASH_NAME

_log = logging.getLogger(__name__)

_FORMAT = "adp-mirror"
_VERSION = 2
_MAX_COPIES = 2**10


class State(msgspec.Struct):
    """Where in its engine's events a mirror stood."""

    model: str
    block_size: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None
    partial: bool
    seq: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    digest: int
    group: int | None
    lookahead_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**16)] = 0
    reads_last: bool = False


class Snapshot(NamedTuple):
    state: State
    blocks: NDArray[np.uint64]


class _Header(msgspec.Struct):
    format: str
    version: int
    hash: str
    checksum: str
    state: State


def path_of(folder: Path, pool: str, rank_id: str) -> Path:
    return folder / f"{quote(rank_id, safe='')}-{xxh3_64_hexdigest(pool.encode())}.mirror"


def write(path: Path, state: State, parts: Iterable[NDArray[np.uint64]]) -> None:
    """Blocks, and raises `OSError`. A reader finds the old file or the new one, whole."""
    checksum, pieces = xxh3_64(), [part.astype("<u8").tobytes() for part in parts]  # one large copy would hold the GIL
    for piece in pieces:
        checksum.update(piece)
    header = _Header(_FORMAT, _VERSION, HASH_NAME, checksum.hexdigest(), state)
    draft = path.with_suffix(".draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.touch(mode=0o600)
    with draft.open("wb") as file:
        file.writelines([msgspec.json.encode(header), b"\n", *pieces])
    draft.replace(path)


def read(path: Path) -> Snapshot | None:
    """Blocks. A snapshot only saves relearning, so one that cannot be used is reported and passed over."""
    try:
        with path.open("rb") as file:
            line, body = file.readline(), file.read()
        header = msgspec.json.decode(line, type=_Header)
        if (header.format, header.hash) != (_FORMAT, HASH_NAME) or header.version not in (1, _VERSION):
            raise ValueError("it is in a format that this release does not know")
        if xxh3_64_hexdigest(body) != header.checksum:
            raise ValueError("it is damaged")
        blocks = np.frombuffer(body, "<u8").astype(np.uint64)
        blocks = blocks.reshape(-1, 3)[:, [KEY, ALIAS, COPIES, ALIAS]] if header.version == 1 else blocks.reshape(-1, 4)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        _log.warning("The snapshot %s is not used: %s.", path, error)
        return None
    blocks[:, COPIES].clip(max=_MAX_COPIES, out=blocks[:, COPIES])
    return Snapshot(header.state, blocks)
