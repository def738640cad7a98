"""What `init` writes for prefill and decode servers, and the flags that name them."""

import pytest

from adp_router.config.document import Document
from adp_router.config.load import load_config
from tests.doctor.test_commands import init, run
from tests.support.processes import serving
from tests.support.sides import sides


def pool_of(path):
    (pool,) = load_config(Document.read(path)).pools
    return pool


@pytest.mark.parametrize("protocol", ["nixl", "mooncake", "sglang"])
async def test_roles_that_engines_tell_are_written_and_pass_doctor(tmp_path, protocol):
    async with sides(protocol) as (prefill, decode):
        pool = pool_of(path := await init(tmp_path, prefill.url, decode.url))
        assert {seen.path for seen in prefill.seen + decode.seen} <= {"/v1/chat/completions/render"}
        result = await run("doctor", "-c", path)
    port = None if protocol == "nixl" else prefill.bootstrap.port
    assert [(one.role, one.bootstrap_port) for one in pool.endpoints] == [("prefill", port), ("decode", None)]
    assert (pool.transfer.protocol, result.exit_code, result.stdout.count(": proven")) == (protocol, 0, 2)


async def test_engines_that_show_only_nixl_are_not_split_and_the_file_says_how_to(tmp_path):
    async with sides("nixl", tells=False) as (prefill, decode):
        path = await init(tmp_path, prefill.url, decode.url)
    assert not pool_of(path).declares_split
    assert "--prefill URL and --decode URL" in path.read_text()


@pytest.mark.parametrize(
    ("protocol", "flags", "written", "is_guess"),
    [
        ("nixl", [], "nixl", False),
        ("sglang", [], "sglang", False),
        ("sglang", ["--engine", "openai"], "sglang", False),
        ("mooncake", [], "nixl", True),
        ("mooncake", ["--protocol", "mooncake"], "mooncake", False),
        ("trtllm", ["--engine", "trtllm"], "trtllm", False),
    ],
)
async def test_flags_give_the_roles_that_engines_do_not_tell(tmp_path, protocol, flags, written, is_guess):
    async with sides(protocol, "prefill", "decode", "both", tells=False) as (prefill, decode, other):
        path = await init(tmp_path, other.url, "--prefill", prefill.url, "--decode", decode.url, *flags)
    roles = {one.url: one.role for one in pool_of(path).endpoints}
    assert roles == {prefill.url: "prefill", decode.url: "decode", other.url: None}
    assert (pool_of(path).transfer.protocol, "write mooncake" in path.read_text()) == (written, is_guess)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--prefill {decode} --decode {prefill}", 1, "but the engine was started to decode"),
        ("{prefill} {decode} --protocol nixl", 1, "is sglang, which cannot hand over by nixl"),
        ("{both} --protocol sglang", 1, "--prefill URL and --decode URL"),
        ("{prefill} --protocol rdma", 2, "one of nixl, mooncake"),
        ("", 2, "give its URL"),
    ],
)
async def test_flags_that_cannot_work_are_refused(flags, status, words):
    async with sides("sglang", "prefill", "decode", "both") as servers:
        result = await run("init", *flags.format(**{side.role: side.url for side in servers}).split())
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


async def test_doctor_takes_the_roles_as_flags():
    async with sides("nixl", tells=False) as (prefill, decode):
        result = await run("doctor", "--prefill", prefill.url, "--decode", decode.url, "--protocol", "nixl")
    assert (result.exit_code, result.stdout.count(": proven")) == (0, 2)


@pytest.mark.slow
async def test_serve_takes_the_roles_as_flags(tmp_path):
    async with sides("sglang") as (prefill, decode):
        del decode.routes["/server_info"]["disaggregation_mode"]
        flags = f"--prefill {prefill.url} --decode {decode.url} --engine sglang --protocol sglang"
        listeners = "--listen 127.0.0.1:0 --admin-listen 127.0.0.1:0"
        async with serving(tmp_path, None, *flags.split(), *listeners.split()) as router:
            assert (await router.complete("one two three")).status == 200
    assert prefill.seen[0].json["bootstrap_room"] == decode.seen[0].json["bootstrap_room"]
