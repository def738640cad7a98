"""Text tokenized in cached pieces has the ids of text tokenized whole."""

import tracemalloc
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, piece_normalizers, pre_tokenizers

from adp_router.prompts.encoder import Encoder, choose_marker
from adp_router.prompts.token_cache import TokenCache
from tests.prompts.readers import SMOL, Spy, encode, model
from tests.support.slow import slow_but


def special(content, **flags):
    return AddedToken(content, **{"special": True, "normalized": False, **flags})


def small_tokenizer(added, **components):
    letters = ["?", *"ab<>|ms_ ▁\né"]
    merges = [("▁", "a"), ("a", "b"), (" ", " "), ("a", "<"), (">", "a"), ("▁", "▁"), (" ", "a")]
    vocabulary = {token: id_ for id_, token in enumerate([*letters, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="?", fuse_unk=True))
    for name, component in components.items():
        setattr(tokenizer, name, component)
    tokenizer.add_tokens(added)
    return tokenizer.compile()


def neighbours():
    return [
        special("<s>", lstrip=True, rstrip=True),
        special("ab", single_word=True),
        AddedToken("b b", normalized=True),
    ]


KINDS = {
    "smol": lambda: (model(SMOL)[0], "<|im_start|>"),
    "t5": lambda: (model("google-t5/t5-small")[0], "</s>"),
    "xlm-roberta": lambda: (model("FacebookAI/xlm-roberta-base")[0], "<s>"),
    "prepend-first": lambda: (
        small_tokenizer([special("<m>"), *neighbours()], piece_normalizer=piece_normalizers.Metaspace(prepend="first")),
        "<m>",
    ),
    "prefix-space": lambda: (
        small_tokenizer(
            [special("<m>", rstrip=True), *neighbours()],
            piece_normalizer=piece_normalizers.PrefixSpace(),
            pre_tokenizer=pre_tokenizers.FixedLength(3),
        ),
        "<m>",
    ),
    "normalizers": lambda: (
        small_tokenizer(
            [special("<m>"), *neighbours()],
            normalizer=normalizers.Sequence(
                [normalizers.NFC(), normalizers.Strip(), normalizers.Prepend("▁"), normalizers.Lowercase()]
            ),
        ),
        "<m>",
    ),
}
FRAGMENTS = ["<m>", "<s>", "</s>", "<mask>", "<|im_start|>", "<|im_end|>", "<m", "m>", "<|", "ab", "b b", "e\u0301"]
TEXTS = st.lists(st.sampled_from([*FRAGMENTS, *"aAb_ \n\u0301\u03381"]) | st.text(max_size=3), max_size=12).map("".join)


@cache
def kind(name):
    tokenizer, marker = KINDS[name]()
    return tokenizer, marker, Encoder(tokenizer, TokenCache(2**16), marker)


@pytest.mark.parametrize("name", slow_but(["smol", "normalizers"], KINDS))
@settings(deadline=None, max_examples=200)
@given(turns=st.lists(TEXTS, min_size=1, max_size=5))
def test_each_turn_has_the_ids_of_a_full_encode(name, turns):
    tokenizer, marker, encoder = kind(name)
    assert encoder.marker == marker
    for count in range(1, len(turns) + 1):
        texts = [marker.join(turns[:count]), turns[count - 1]]
        whole = [tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids for text in texts]
        assert [tokens.tolist() for tokens in encoder.look_up(texts, None).finish()] == whole
        with patch("adp_router.prompts.encoder._STRETCH_BYTES", 6):
            assert encoder.look_up(texts[:1], None).finish()[0].tolist() == whole[0]


@pytest.mark.parametrize(
    "added",
    [
        [special("<m>", lstrip=True)],
        [special("<m>", single_word=True)],
        [special("<m>", normalized=True)],
        [special(" <m>")],
        [special("m>")],
        [special("<m><")],
        [special("<m>"), special("a<")],
        [special("<m>"), special("a<m>b")],
        [special("<m>"), special("<m>b", lstrip=True)],
    ],
    ids=lambda added: " ".join(token.content for token in added),
)
def test_a_token_whose_match_depends_on_its_neighbours_is_no_marker(added):
    assert choose_marker(added, added[0].content) is None


def test_an_unsafe_token_gives_way_to_a_safe_one():
    assert choose_marker([special("<a>", lstrip=True), special("<b>"), special("<c>")], "<a><a><b>") == "<b>"


def test_text_with_more_markers_than_pieces_is_still_exact():
    text = "a<|im_start|> " * 10_000
    encoder = Encoder(model()[0], TokenCache(2**20), "<|im_start|>")
    assert encoder.look_up([text], None).finish()[0].tolist() == encode(text)


def test_pieces_are_kept_apart_by_salt_and_by_tokenizer():
    shared = TokenCache(2**20)
    encoder, other = Encoder(Spy(), shared, ""), Encoder(Spy(), shared, "")
    encoder.look_up(["secret"], "red").finish()
    assert [encoder.look_up(["secret"], salt).new_chars for salt in ("red", "blue", "", None)] == [0, 6, 6, 6]
    assert other.look_up(["secret"], "red").new_chars == 6


def test_the_cache_drops_what_was_used_longest_ago():
    tokens = TokenCache(3000)
    tokens.put_all([(b"a", bytes(1000)), (b"b", bytes(1000))])
    tokens.get_all([b"a"])
    tokens.put_all([(b"c", bytes(1000)), (b"too big", bytes(3000))])
    assert [found is not None for found in tokens.get_all([b"a", b"b", b"c", b"too big"])] == [True, False, True, False]


def test_the_budget_covers_the_real_memory_of_tiny_pieces_under_long_salts():
    budget_bytes = 2**19
    tokens = TokenCache(budget_bytes)
    encoder = Encoder(model()[0], tokens, "")
    tracemalloc.start()
    try:
        for number in range(6000):
            encoder.look_up(["hi"], f"{number:0128}").finish()
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert budget_bytes / 3 < held_bytes <= tokens.used_bytes <= budget_bytes
