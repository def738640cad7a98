"""The emulated model's tokenizer: a small byte-level BPE with ChatML markers, built here so that nothing is fetched."""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import CompiledTokenizer, Tokenizer

_COMMON_WORDS = """
the of and to in is that it for on was with as at by this from or have an be not are but they we you which one all
were her she there would their will when who him been has more if no out so said what up its about into than them
can only other new some could time these two may then do first any my now such like our over man me even most made
after also did many before must through back years where much your way well down should because each just those people
how too little state good very make world still own see work long get here between both life being under never day same
another know while last might us great old year off come since against go came right used take three house use during
without again place around however home small found thought went say part once general high upon school every does got
left number course until always away something fact though water less public put think almost hand enough far took head
yet better set told nothing night end why called find going look asked later knew point next city give group toward
young let room side given order often early name question answer help please write read show explain list change
report table file code test data model request reply message team plan price customer account river garden market window
letter morning paper road music light island winter forest bridge stone silver engine cloud harbor hello world weather
system user assistant tool tools function call
"""
WORDS = tuple(dict.fromkeys(_COMMON_WORDS.split()))
"""Each is one token, with or without a space before it."""

_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>tools\n' }}
    {%- for tool in tools %}
        {{- (tool | tojson) + '\n' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<call>' + call.function.name + ' ' + (call.function.arguments | tojson) + '</call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined and enable_thinking %}
        {{- '<think>\n' }}
    {%- endif %}
{%- endif %}
""".strip()


def write_tokenizer(folder: Path) -> None:
    """Write the files that a pool's `tokenizer` key expects. They are the same every time."""
    config = {"bos_token": None, "eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_definition(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def encode(text: str) -> list[int]:
    return _compiled().encode(text, add_special_tokens=False, padding=None, truncation=None).ids


@cache
def word_tokens() -> tuple[tuple[int, str], ...]:
    """The id and text of each word with its leading space. Any run of these encodes to the same ids again."""
    return tuple((encode(f" {word}")[0], f" {word}") for word in WORDS)


@cache
def _compiled() -> CompiledTokenizer:
    return Tokenizer.from_str(_definition()).compile()


@cache
def _definition() -> str:
    alphabet = _byte_alphabet()
    merges = _merges([space + word for word in WORDS for space in (alphabet[ord(" ")], "")])
    pieces = dict.fromkeys([*_SPECIAL_TOKENS, *alphabet, *(left + right for left, right in merges)])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    definition: dict[str, Any] = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": at, "content": text, **flags} for at, text in enumerate(_SPECIAL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: at for at, piece in enumerate(pieces)}, "merges": merges},
    }
    return json.dumps(definition)


def _byte_alphabet() -> list[str]:
    """The character for each byte in a byte-level vocabulary: itself if visible, else the next from U+0100 on."""
    spare = iter(range(0x100, 0x200))
    return [chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256)]


def _merges(words: list[str]) -> list[tuple[str, str]]:
    """Merges, by priority, that make each word one token. A later merge cannot split an earlier word."""
    priority: dict[tuple[str, str], int] = {}
    for word in words:
        pieces = list(word)
        while len(pieces) > 1:
            pairs = list(pairwise(pieces))
            pair = min(pairs, key=lambda pair: priority.get(pair, len(priority)))
            priority.setdefault(pair, len(priority))
            at = pairs.index(pair)
            pieces[at : at + 2] = [pair[0] + pair[1]]
    return list(priority)
