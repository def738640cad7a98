"""Models of TensorRT-LLM's two cache managers, written from their behaviour, and a way to write a probe."""

import base64
import json
import struct
from hashlib import sha256
from typing import NamedTuple

BLOCK = 4


def probe_body(tokens, **fields):
    encoded = base64.b64encode(struct.pack(f"<{len(tokens)}I", *tokens)).decode()
    return json.dumps({"model": "smol", "tokens_b64": encoded} | fields).encode()


def matches(reply):
    status, body = reply
    assert status == 200, body
    return [rank["matched_tokens"] for rank in json.loads(body)["ranks"]]


def salt_id(salt):
    return None if salt is None else struct.unpack("<Q", sha256(salt.encode()).digest()[:8])[0]


class V1Manager:
    """Reuses whole blocks. It keeps a salt as `stored_as` gives it."""

    def __init__(self, stored_as=salt_id):
        self.stored_as = stored_as
        self.blocks = set()

    def serve(self, tokens, lora_task_id=None, cache_salt=None):
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            self.blocks.add((lora_task_id, self.stored_as(cache_salt), *tokens[:end]))

    def probe_prefix_match_length(self, input_tokens, lora_task_id=None, cache_salt_id=None):
        ends = range(BLOCK, len(input_tokens) + 1, BLOCK)
        return BLOCK * sum((lora_task_id, cache_salt_id, *input_tokens[:end]) in self.blocks for end in ends)


class ReuseScope(NamedTuple):
    lora_id: int | None
    salt: int | None


class V2Manager:
    """Has a tree for each scope, and reuses part of a block too."""

    def __init__(self):
        self.prompts = {}

    def serve(self, tokens, lora_task_id=None, cache_salt=None):
        self.prompts.setdefault(ReuseScope(lora_task_id, salt_id(cache_salt)), []).append(tokens)

    def probe_reuse(self, scope, tokens):
        assert all(member is None or isinstance(member, int) for member in scope)
        ends = range(len(tokens) + 1)
        return max(
            (end for held in self.prompts.get(scope, []) for end in ends if held[:end] == tokens[:end]), default=0
        )
