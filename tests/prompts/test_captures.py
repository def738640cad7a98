"""Our token ids against those of running engines."""

import pytest

from adp_router.prompts.apis import Api
from tests.prompts.readers import assert_exact, cases, decode, make_reader, read
from tests.support.paths import DATA


@pytest.mark.parametrize("case", cases("vllm-0.32.0.jsonl"), ids=lambda case: case["case"])
async def test_ids_are_those_of_vllm(threads, case):
    body = dict(case["request"])
    reader = make_reader(threads, template=body.pop("chat_template", None))
    assert_exact(await read(reader, body, Api(case["path"])), case["tokens"])
    assert_exact(await read(reader, body, Api(case["path"])), case["tokens"])  # now from the cache


@pytest.mark.parametrize("template", ["string.jinja", "parts.jinja"])
@pytest.mark.parametrize("case", cases("vllm-0.32.0-renderer.jsonl"), ids=lambda case: case["case"])
async def test_ids_are_those_of_vllms_renderer(threads, case, template):
    source = (DATA / "prompts" / template).read_text(encoding="utf-8")
    reader = make_reader(threads, template=source, defaults={"style": "default"}, version="0.32.0")
    reading = await read(reader, case["request"], Api(case["path"]))
    assert decode(reading.prompt.tokens) == decode(case["tokens"][template][:-1])  # for a failure that can be read
    assert_exact(reading, case["tokens"][template])


@pytest.mark.parametrize("case", cases("llama.cpp-b9222.jsonl"), ids=lambda case: case["case"])
async def test_ids_are_those_of_llamacpp(threads, case):
    assert_exact(await read(make_reader(threads, dialect="llamacpp"), case["request"]), case["tokens"])
