"""`check` refuses the local files that `serve` would."""

import json

import pytest
from typer.testing import CliRunner

from adp_router.cli.main import app
from adp_router.proxy.worker import SetupError
from tests.support.routers import configuration, running

ENGINE = "http://127.0.0.1:1"
BAD_TEMPLATES = {
    "syntax": b"{% if %}",
    "unknown filter": b"{{ messages | nonsense }}",
    "break outside a loop": b"{% break %}",
    "deep expression": b"{{ %b 1 %b }}" % (b"(" * 2000, b")" * 2000),
    "deep blocks": b"{% for m in messages %}" * 40 + b"{% endfor %}" * 40,
    "not UTF-8": b"\xff",
}


def check(folder, top=None, **pool):
    (path := folder / "router.yaml").write_text(json.dumps(configuration(ENGINE, pool=pool, **(top or {}))))
    return CliRunner().invoke(app, ["check", str(path)])


def test_an_empty_tls_section_of_the_admin_listener_is_noted(tmp_path):
    plain, empty = (check(tmp_path, top) for top in ({}, {"admin": {"tls": None}}))
    assert ("plain HTTP" in plain.output, "plain HTTP" in empty.output, empty.exit_code) == (False, True, 0)


@pytest.mark.parametrize("source", BAD_TEMPLATES.values(), ids=BAD_TEMPLATES)
async def test_a_bad_template_is_named_by_check_and_by_a_router(tmp_path, emulated_tokenizer, source):
    (template := tmp_path / "chat.jinja").write_bytes(source)
    for tokenizer in (emulated_tokenizer, "on-the/hub"):
        result = check(tmp_path, tokenizer=tokenizer, chat_template=str(template))
        assert (result.exit_code, "pools[0].chat_template" in result.stderr) == (2, True)
    with pytest.raises(SetupError) as raised:
        async with running(ENGINE, pool={"tokenizer": emulated_tokenizer, "chat_template": str(template)}):
            pass
    assert raised.value.location == ("pools", 0, "chat_template")


def test_a_local_tokenizer_is_loaded(tmp_path, emulated_tokenizer):
    assert check(tmp_path, tokenizer=emulated_tokenizer).exit_code == 0
    (tmp_path / "tokenizer.json").write_text("broken")
    result = check(tmp_path, tokenizer=str(tmp_path))
    assert (result.exit_code, "pools[0].tokenizer" in result.stderr) == (2, True)


@pytest.mark.parametrize(("engine", "release"), [("vllm", "0.27.0"), ("sglang", "1.0.1")])
@pytest.mark.parametrize(("is_allowed", "words"), [(False, "gets no such requests"), (True, "tenants share")])
def test_releases_that_drop_the_salt_are_noted_for_tenants(tmp_path, engine, release, is_allowed, words):
    tenants = {"secret": "s", "keys": [{"name": "a", "api_key": "k"}], "allow_unsalted": [engine] * is_allowed}
    endpoints = [{"url": ENGINE, "engine": engine}]
    result = check(tmp_path, {"tenants": tenants}, endpoints=endpoints)
    (note,) = (line for line in result.stdout.splitlines() if "/v1/messages" in line)
    assert (result.exit_code, f"{engine} before {release}" in note, words in note) == (0, True, True)
    assert "/v1/messages" not in check(tmp_path, endpoints=endpoints).stdout


@pytest.mark.parametrize(
    ("roles", "missing"),
    [(["prefill"], ["decode"]), (["decode"], ["prefill"]), (["prefill", "decode"], []), (["prefill", None], [])],
)
def test_a_role_that_no_endpoint_can_have_is_noted(tmp_path, roles, missing):
    result = check(tmp_path, endpoints=[{"name": str(role), "url": ENGINE, "role": role} for role in roles])
    assert [role for role in ("prefill", "decode") if f"has no {role} endpoint" in result.stdout] == missing
