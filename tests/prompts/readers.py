"""Readers for tests, on tokenizers that are loaded once."""

import copy
import json
from functools import cache

from adp_router.cache.keys import Scope
from adp_router.prompts.apis import Api
from adp_router.prompts.dialects import DIALECTS
from adp_router.prompts.encoder import Encoder
from adp_router.prompts.files import ModelFiles
from adp_router.prompts.reader import PromptReader
from adp_router.prompts.releases import release_to_follow
from adp_router.prompts.template import Templates
from adp_router.prompts.token_cache import TokenCache
from tests.support.paths import DATA

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCOPE = Scope("smol")


@cache
def model(name=SMOL):
    """A model's tokenizer, templates and special tokens."""
    files = ModelFiles(name)
    return files.tokenizer(), files.templates(), files.special_tokens()


def encode(text, name=SMOL, special=False):
    return model(name)[0].encode(text, add_special_tokens=special, padding=None, truncation=None).ids


class Spy:
    """A tokenizer that notes what it is given, and calls `before` first."""

    def __init__(self, before=lambda: None):
        self.texts = []
        self._before = before

    def __getattr__(self, name):
        return getattr(model()[0], name)

    def encode_batch(self, texts, **options):
        self._before()
        self.texts += texts
        return model()[0].encode_batch(texts, **options)


def make_reader(
    threads, *, template=None, dialect="vllm", name=SMOL, tokenizer=None, remote=None, defaults=None, version=None
):
    own_tokenizer, sources, special_tokens = model(name)
    sources = {"default": template} if template else sources
    templates = Templates(sources, {**special_tokens, **(defaults or {})}) if sources else None
    encoder = Encoder(tokenizer or own_tokenizer, TokenCache(2**24), templates.sample if templates else "")
    return PromptReader(
        DIALECTS[dialect],
        threads,
        encoder=encoder,
        templates=templates,
        remote=remote,
        release=lambda: release_to_follow(version),
    )


async def read(reader, body, api=Api.CHAT, scope=SCOPE):
    before = copy.deepcopy(body)
    reading = await reader.read(api, body, len(json.dumps(body)), scope)
    assert json.dumps(body) == json.dumps(before)
    return reading


def assert_exact(reading, ids):
    assert reading.fallback is None
    assert reading.prompt.tokens.tolist() == ids[:-1]
    assert reading.prompt.length == len(ids)
    assert reading.prompt.exact


def chat(*texts, **fields):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": turns, **fields}


def shared_tokens(one, other):
    pairs = list(zip(one.tokens.tolist(), other.tokens.tolist(), strict=False))
    return next((at for at, (left, right) in enumerate(pairs) if left != right), len(pairs))


def cases(name):
    return [json.loads(line) for line in (DATA / "prompts" / name).read_text(encoding="utf-8").splitlines()]


def decode(ids):
    return model()[0].decode([int(id_) for id_ in ids], skip_special_tokens=False)
