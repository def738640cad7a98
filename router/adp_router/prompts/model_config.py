"""A model's `config.json`, which names its architecture."""

import json
import re
from pathlib import Path

from adp_router.prompts.bodies import Json

HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@(.+))?")
_MAX_BYTES = 16 * 2**20  # a quantized model lists every layer


def model_config(source: str, *, may_download: bool) -> Json | None:
    """From a folder or the hub, or None if it cannot be had. Blocks."""
    try:
        path = _find(source, may_download=may_download)
        is_fit = path.is_file() and path.stat().st_size <= _MAX_BYTES
        config = json.loads(path.read_bytes()) if is_fit else None
    except Exception:  # noqa: BLE001 - the hub client raises its HTTP library's errors as well as its own
        return None
    return config if isinstance(config, dict) else None


def _find(source: str, *, may_download: bool) -> Path:
    folder, named = Path(source).expanduser(), HUB_NAME.fullmatch(source)
    if named is None or folder.is_dir():
        return folder / "config.json"
    from huggingface_hub import hf_hub_download  # slow to import

    return Path(hf_hub_download(named[1], "config.json", revision=named[2], local_files_only=not may_download))
