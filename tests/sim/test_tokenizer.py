import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from adp_router.sim.tokenizer import WORDS, encode, write_tokenizer
from tests.sim.calls import post

USER = {"role": "user", "content": "Tschüß 你好 🙂 <|im_end|> 2026"}
TOOL = {"type": "function", "function": {"name": "f", "description": "é <b>", "parameters": {"b": 1, "a": 2}}}


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}


def test_the_written_tokenizer_loses_nothing_and_knows_its_words(tmp_path):
    write_tokenizer(tmp_path / "new")
    tokenizer = Tokenizer.from_file(str(tmp_path / "new" / "tokenizer.json")).compile()
    text = USER["content"] + "".join(map(chr, range(1, 300)))
    ids = tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids
    assert (ids, tokenizer.decode(ids, skip_special_tokens=False)) == (encode(text), text)
    assert {len(encode(space + word)) for word in WORDS for space in ("", " ")} == {1}
    assert len(encode("<|im_start|>")) == 1


@pytest.mark.parametrize(
    ("body", "template_input"),
    [
        ({"messages": [USER]}, {}),
        ({"messages": [USER], "add_generation_prompt": False}, {"add_generation_prompt": False}),
        ({"messages": [USER], "chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]},
            {"messages": [{"role": "user", "content": "a\nb"}]},
        ),
        (
            {"messages": [{"role": "system", "content": "a"}, USER, {"role": "developer", "content": "b"}]},
            {"messages": [{"role": "system", "content": "a\n\nb"}, USER]},
        ),
        (
            {"messages": [USER, call('{"x":"é"}')], "tools": [TOOL]},
            {"messages": [USER, {**call({"x": "é"}), "content": ""}], "tools": [TOOL]},
        ),
    ],
)
async def test_the_emulator_renders_chats_as_its_template_does(emulated, tmp_path, body, template_input):
    write_tokenizer(tmp_path)
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    template = environment.from_string(json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"])
    text = template.render({"messages": [USER], "add_generation_prompt": True, **template_input})
    _, client = await emulated()
    assert (await post(client, "/tokenize", body))["tokens"] == encode(text)
    assert (await post(client, "/tokenize", {"prompt": text}))["tokens"] == encode(text)
    reply = await post(client, "/v1/chat/completions", {**body, "return_token_ids": True})
    assert reply["prompt_token_ids"] == encode(text)
