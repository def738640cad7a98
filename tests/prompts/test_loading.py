"""Finding a pool's tokenizer and template, and what a template may do."""

import json
from functools import partial

import huggingface_hub
import pytest
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, models, pre_tokenizers

from adp_router.config.schema import PoolConfig
from adp_router.prompts.apis import Api
from adp_router.prompts.reader import PromptReader, TokenizerError
from adp_router.prompts.template import Template
from adp_router.prompts.token_cache import TokenCache
from tests.prompts.readers import SMOL, assert_exact, cases, chat, read

WORDS = ["?", "config", "json", "jinja", "own", "tools", "end"]


@pytest.fixture
def folder(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(tmp_path / "tokenizer.json")
    return tmp_path


def load(threads, tokenizer, remote=None, **settings):
    pool = PoolConfig(endpoints=["http://127.0.0.1:1"], tokenizer=tokenizer and str(tokenizer), **settings)
    return PromptReader.load(pool, TokenCache(2**20), threads, remote)


def configure(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def ids(text):
    return [WORDS.index(word) for word in text.split()]


@pytest.mark.parametrize("name", [SMOL, f"{SMOL}@main"])
async def test_a_tokenizer_comes_from_the_hub_by_name(threads, name):
    case = cases("vllm-0.32.0.jsonl")[0]
    assert_exact(await read(load(threads, name), case["request"]), case["tokens"])


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_hub_out_of_reach_is_not_taken_for_a_missing_file(threads, folder, tmp_path, monkeypatch, is_offline):
    repository, commit = tmp_path / "cache" / "models--org--model", "a" * 40
    for name in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    snapshot = repository / "snapshots" / commit
    (folder / "tokenizer.json").rename(snapshot / "tokenizer.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, local_files_only=True)
    )
    with pytest.raises(TokenizerError, match=r"cannot get tokenizer_config\.json"):
        load(threads, "org/model")
    configure(snapshot, chat_template="config", added_tokens_decoder={})
    if not is_offline:
        with pytest.raises(TokenizerError, match=r"cannot get chat_template\.jinja"):
            load(threads, "org/model")
        for name in ("chat_template.jinja", "chat_template.json"):
            (repository / ".no_exist" / commit / name).touch()
    assert load(threads, "org/model").has_template


@pytest.mark.parametrize(
    ("config", "template", "dialect", "asked"),
    [
        ({"architectures": ["DeepseekV32ForCausalLM"]}, "own end", "sglang", "chat messages responses"),
        ({"model_type": "gpt_oss"}, "own end", "sglang", "responses"),
        (None, "own end {# <|channel|> <|call|> #}", "vllm", "chat messages responses"),
        ({"model_type": "deepseek_v3"}, "own end", "vllm", ""),
    ],
)
async def test_a_template_that_the_engine_bypasses_is_not_used(threads, folder, config, template, dialect, asked):
    async def remote(api, body):
        return [1, 2]

    configure(folder, chat_template=template)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    reader = load(threads, folder, remote, dialect=dialect)
    for api, body in ((Api.CHAT, chat("a")), (Api.MESSAGES, chat("a")), (Api.RESPONSES, {"input": "a"})):
        assert_exact(await read(reader, body, api), [1, 2] if api.name.lower() in asked else ids("own end"))


async def test_each_source_of_a_template_overrides_the_one_before(threads, folder):
    assert not load(threads, folder).has_template
    configure(folder, chat_template="config end")
    assert_exact(await read(load(threads, folder), chat("a")), ids("config end"))
    (folder / "chat_template.json").write_text('{"chat_template": "json end"}')
    assert_exact(await read(load(threads, folder), chat("a")), ids("json end"))
    (folder / "chat_template.jinja").write_text("jinja end")
    assert_exact(await read(load(threads, folder), chat("a")), ids("jinja end"))
    (folder / "own.jinja").write_text("own end")
    assert_exact(await read(load(threads, folder, chat_template=str(folder / "own.jinja")), chat("a")), ids("own end"))


async def test_of_named_templates_tools_choose_their_own(threads, folder):
    named = [{"name": "default", "template": "config end"}, {"name": "tool_use", "template": "tools end"}]
    configure(folder, chat_template=named)
    reader = load(threads, folder)
    assert_exact(await read(reader, chat("a")), ids("config end"))
    assert_exact(await read(reader, chat("a", tools=[{"function": {"name": "f"}}])), ids("tools end"))


async def test_a_template_sees_special_tokens_and_the_pools_variables(threads, folder):
    added = {"7": {"content": "<s>", "special": True, "normalized": False}}
    template = "{{ bos_token }}{{ word }} {{ eos_token }}"
    configure(folder, chat_template=template, bos_token={"content": "<s>"}, eos_token="end", added_tokens_decoder=added)
    reader = load(threads, folder, chat_template_kwargs={"word": "own"})
    assert_exact(await read(reader, chat("a")), [7, *ids("own end")])
    assert_exact(await read(reader, chat("a", chat_template_kwargs={"word": "json"})), [7, *ids("json end")])


async def test_the_engine_is_asked_only_if_the_pool_says_so(threads):
    async def remote(api, body):
        return [1, 2]

    assert_exact(await read(load(threads, "engine", remote), chat("a")), [1, 2])
    assert (await read(load(threads, None, remote), chat("a"))).prompt.known == 0


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("tokenizer.json", None, "cannot get tokenizer.json"),
        ("tokenizer.json", b"{", "cannot be loaded"),
        ("tokenizer_config.json", b"[]", "not a JSON object"),
        ("tokenizer_config.json", b'{"chat_template": [1]}', "not a template"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"x": 1}}', "cannot be loaded"),
        ("chat_template.jinja", b"\n{% for %}", "not valid at line 2"),
        ("chat_template.jinja", b"{{ 1 | no_such_filter }}", "not valid at line 1"),
        ("chat_template.jinja", b"\xff", "cannot read"),
    ],
)
def test_a_broken_file_is_reported_with_a_fix(threads, folder, name, content, problem):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes(content)
    with pytest.raises(TokenizerError, match=f"{problem}.*; "):
        load(threads, folder)


def test_a_missing_folder_is_not_looked_for_on_the_hub(threads, tmp_path):
    with pytest.raises(TokenizerError, match="is not a folder; "):
        load(threads, tmp_path / "absent")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'a': '<ü>'} | tojson }}", '{"a": "<ü>"}'),
        ("{% for n in range(5) %}{% if loop.index > 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("  {% generation %}\nx{% endgeneration %}", "x"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ messages[0].items() | list }} {{ messages[0].absent is defined }}", "[('items', 1)] False"),
    ],
)
def test_templates_have_what_the_engines_give_them(source, expected):
    assert Template(source, {}).render([{"items": 1}], {}) == expected


@pytest.mark.parametrize(
    "lookup",
    [
        *(f"loop.{fact}" for fact in ("first", "last", "index", "index0", "length", "revindex", "revindex0", "depth")),
        *("loop.first is true", "-loop.index * 2", "loop.previtem", "loop.absent", "nothing.role is defined"),
        *(
            "m.role",
            "m['role']",
            "m.absent",
            "m['absent']",
            "m.items is callable",
            "m['items']",
            "m['keys'] is callable",
        ),
        *("m[0]", "m[:1]", "m.first", 'm["it\'s"]', "m.__class__", "m['__class__']", "m.role.first"),
    ],
)
def test_a_lookup_gives_what_it_does_in_jinjas_own_sandbox(lookup):
    def outcome(render, *arguments, **variables):
        try:
            return render(*arguments, **variables)
        except Exception as error:  # noqa: BLE001 - it has to be the same one
            return type(error)

    source = f"{{% for m in messages %}}{{{{ {lookup} }}}}|{{% endfor %}}"
    for messages in ([{"role": "a", "items": 1, "first": 2, "it's": 3}, {"role": {"first": 4}}, {}], ["text", [5]]):
        expected = outcome(ImmutableSandboxedEnvironment().from_string(source).render, messages=messages)
        assert outcome(Template(source, {}).render, messages, {}) == expected


@pytest.mark.parametrize("source", ["{{ messages[0].clear() }}", "{{ messages[0].__class__.__name__ }}"])
def test_a_template_cannot_change_its_input_or_leave_the_sandbox(source):
    with pytest.raises(SecurityError):
        Template(source, {}).render([{"role": "user"}], {})


@pytest.mark.parametrize(
    ("body", "loops"),
    [
        ("{{ m.content }}", False),
        ("{% for call in m.tool_calls %}{% endfor %}", False),
        ("{% for part in m['content'] | selectattr('text') %}{% endfor %}", True),
        ("{% set content = m.content %}{% for part in content %}{% endfor %}", True),
        ("{{ show(m.content) }}", True),
        ("{{ show(content=m.content) }}", True),
        ("{{ show(m.tool_calls) }}", False),
    ],
)
def test_a_loop_over_content_is_found(body, loops):
    macro = "{% macro show(content) %}{% for part in content %}{% endfor %}{% endmacro %}"
    source = macro + "{% set rest = messages[1:] %}{% for m in rest %}" + body + "{% endfor %}"
    assert Template(source, {}).loops_over_content is loops
