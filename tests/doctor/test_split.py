"""Doctor proves the transfers of a split pool, and names each fault that is put into one."""

import json
from contextlib import AsyncExitStack

import pytest
import yaml
from aiohttp import web

from adp_router.doctor import examination, pairs
from adp_router.doctor.examination import examine
from adp_router.doctor.findings import Grade
from tests.doctor.test_commands import run
from tests.support.routers import configuration, load, running, through
from tests.support.sides import PARAMS, sides
from tests.support.stubs import Stub, never
from tests.support.waiting import until

POOL = "Prefill and decode"
PROVABLE = ["nixl", "mooncake", "sglang"]


async def doctor(*endpoints, **pool):
    """Each finding, with the start of its title."""
    found = examine(load(configuration(*endpoints, pool={"model": "m", **pool})), 0.05)
    return [(title.partition(" of pool")[0].partition(" in pool")[0], finding) async for title, finding in found]


def of(findings, check, title=POOL):
    return [finding for about, finding in findings if (about, finding.check) == (title, check)]


def failures(findings):
    return [finding for _, finding in findings if finding.grade is Grade.FAILURE]


def legs(side):
    return [seen for seen in side.seen if seen.json.keys() & {PARAMS, "bootstrap_room", "disaggregated_params"}]


def assert_proven(findings, count=2):
    assert failures(findings) == []
    assert [(one.grade, ": proven" in one.verdict) for one in of(findings, "transfer")] == [(Grade.OK, True)] * count


async def refuse(request):
    return web.Response(status=500)


@pytest.mark.parametrize("protocol", PROVABLE)
async def test_a_transfer_is_proven_with_the_roles_that_the_engines_tell(protocol):
    async with sides(protocol) as (prefill, decode):
        findings = await doctor(prefill.endpoint(), decode.endpoint())
    assert_proven(findings)
    assert of(findings, "roles")[0].verdict == f"2 rank(s) prefill and 2 decode, by {protocol}"
    assert [one.verdict.partition(":")[0] for one in of(findings, "transfer")] == ["a/1 to b/0", "a/0 to b/1"]
    assert ("the text equals" in of(findings, "transfer")[0].verdict) == (protocol != "sglang")
    assert of(findings, "pin", "Endpoint a")[0].grade is Grade.OK
    names = [json.dumps(seen.json.get(PARAMS) or seen.json["bootstrap_room"]) for seen in legs(decode)]
    assert len(set(names)) == len(names) >= 2
    assert legs(prefill)[0].headers["x-request-id"] == legs(decode)[0].headers["x-request-id"]


@pytest.mark.parametrize("protocol", PROVABLE)
async def test_a_transfer_is_proven_through_sidecars(protocol):
    async with sides(protocol, "decode", "prefill") as servers, AsyncExitStack() as stack:
        keyed = [side.endpoint(role=side.role) for side in servers]
        sidecars = [await stack.enter_async_context(running(one, pool={"model": "m"})) for one in keyed]
        findings = await doctor(*map(through, sidecars), dialect=servers[0].engine)
    assert_proven(findings)
    assert of(findings, "lockstep") == []
    assert of(findings, "usage", "Endpoint b")[0].grade is Grade.OK


async def test_sidecars_need_not_know_the_roles_that_their_front_gives_them():
    async with sides("nixl", tells=False) as servers, AsyncExitStack() as stack:
        sidecars = [await stack.enter_async_context(running(side.endpoint(), pool={"model": "m"})) for side in servers]
        assert_proven(await doctor(*(through(sidecars[at]) | {"role": side.role} for at, side in enumerate(servers))))


async def test_every_endpoint_takes_part_in_few_pairs():
    async with sides("nixl", "prefill", "prefill", "prefill", "decode", "decode") as servers:
        assert_proven(await doctor(*(side.endpoint() for side in servers)), 6)
    assert [{seen.pin for seen in legs(side)} for side in servers] == [{"0", "1"}] * 5


async def test_sglang_gets_no_plain_request_and_needs_no_cache_to_decode():
    async with sides("sglang", "prefill", "decode", "both") as (prefill, decode, whole):
        findings = await doctor(prefill.endpoint(), decode.endpoint(), whole.endpoint(), tokenizer="engine")
    assert (legs(prefill), legs(decode), legs(whole)) == (prefill.seen, decode.seen, [])
    assert "the text equals" in of(findings, "transfer")[0].verdict
    graded = {finding.check: finding.grade for title, finding in findings if title == "Endpoint b"}
    assert (graded["cache"], graded.keys() & {"events", "usage", "salt"}) == (Grade.SKIPPED, set())


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("is_in_file", [False, True])
async def test_the_configuration_of_a_sidecar_has_one_role_and_passes(role, is_in_file):
    async with sides("sglang", role) as (side,):
        findings = await doctor(side.endpoint(role=role if is_in_file else None))
    assert (failures(findings), side.seen) == ([], [])
    assert [(one.grade, "sidecar" in one.fix) for one in of(findings, "roles")] == [(Grade.WARNING, True)]


@pytest.mark.parametrize("protocol", ["nixl", "mooncake"])
@pytest.mark.parametrize("counts_cached", [True, False])
async def test_a_right_answer_from_a_rank_that_prefilled_by_itself_fails(protocol, counts_cached):
    async with sides(protocol) as (prefill, decode):
        decode.ignores_legs, decode.counts_cached = True, counts_cached
        findings = await doctor(prefill.endpoint(), decode.endpoint())
    assert [(one.grade, "by itself" in one.verdict) for one in of(findings, "transfer")] == [(Grade.FAILURE, True)]


@pytest.mark.parametrize(
    ("has_counters", "grade", "words"), [(True, Grade.OK, "counters show"), (False, Grade.WARNING, "not proven")]
)
async def test_with_no_cached_tokens_only_the_counters_prove_it(has_counters, grade, words):
    async with sides("nixl") as (prefill, decode):
        decode.counts_cached, decode.has_counters = False, has_counters
        findings = await doctor(prefill.endpoint(), decode.endpoint())
    assert [(one.grade, words in one.verdict) for one in of(findings, "transfer")] == [(grade, True)] * 2


async def test_a_prefill_that_hands_nothing_over_fails_and_gets_no_decode_leg():
    async with sides("nixl") as (prefill, decode):
        prefill.ignores_legs = True
        (finding,) = failures(await doctor(prefill.endpoint(), decode.endpoint()))
    assert ("handed nothing over" in finding.verdict, legs(decode)) == (True, [])


async def test_another_text_is_a_warning():
    async with sides("nixl") as (prefill, decode):
        decode.text = " off"
        finding = of(await doctor(prefill.endpoint(), decode.endpoint()), "transfer")[0]
    assert (finding.grade, "the text differs" in finding.verdict) == (Grade.WARNING, True)


async def test_tensorrt_llm_is_tried_with_its_key_and_not_proven():
    async with sides("trtllm") as servers:
        findings = await doctor(*(side.endpoint(role=side.role) for side in servers), transfer={"auth_key": "key"})
    assert [(one.grade, "not proven" in one.verdict) for one in of(findings, "transfer")] == [(Grade.SKIPPED, True)]
    assert legs(servers[1])[0].headers["x-trtllm-disagg-auth"].startswith("sha256=")


async def test_ordinary_sglang_servers_that_are_given_roles_fail_though_both_answer():
    async with sides("sglang", "both", "both", tells=False) as (one, other):
        endpoints = one.endpoint(role="prefill", bootstrap_port=one.bootstrap.port), other.endpoint(role="decode")
        (finding,) = failures(await doctor(*endpoints))
    assert "each server answered by itself" in finding.verdict


@pytest.mark.parametrize("broken", [0, 1])
async def test_a_leg_that_fails_ends_the_other(broken):
    async with sides("sglang") as servers:
        waiting = servers[1 - broken]

        async def fail_later(request):
            await until(lambda: waiting.active)
            return await refuse(request)

        servers[broken].reply = fail_later
        findings = await doctor(*(side.endpoint() for side in servers))
        await until(lambda: waiting.cancelled == 1)
    assert [f"the {servers[broken].role} leg failed" in one.verdict for one in failures(findings)] == [True]
    assert "no transfer has worked" in of(findings, "cache", "Endpoint a")[0].verdict


@pytest.mark.parametrize(("ignores_legs", "words"), [(False, "did not answer in time"), (True, "went on waiting")])
async def test_no_leg_is_awaited_for_ever(monkeypatch, ignores_legs, words):
    monkeypatch.setattr(*(pairs, "_LINGER_S") if ignores_legs else (examination, "_REQUEST_TIMEOUT_S"), 0.2)
    async with sides("sglang") as (prefill, decode):
        prefill.reply, decode.ignores_legs = never, ignores_legs
        (finding,) = failures(await doctor(prefill.endpoint(), decode.endpoint()))
        await until(lambda: not prefill.active and not decode.active)
    assert words in finding.verdict


@pytest.mark.parametrize("protocol", ["mooncake", "sglang"])
async def test_a_bootstrap_server_that_does_not_answer_is_named(protocol):
    async with sides(protocol) as (prefill, decode), Stub(routes={"/health": refuse}) as wrong:
        (finding,) = failures(await doctor(prefill.endpoint(bootstrap_port=wrong.port), decode.endpoint()))
    assert (finding.check, wrong.url in finding.verdict) == ("bootstrap", True)


async def test_a_role_with_no_endpoint_up_fails():
    async with sides("nixl") as (prefill, decode):
        decode.routes["/health"] = refuse
        findings = await doctor(prefill.endpoint(role="prefill"), decode.endpoint(role="decode"))
    assert [(one.grade, one.verdict) for one in of(findings, "roles")] == [(Grade.FAILURE, "no decode endpoint is up")]


@pytest.mark.parametrize(("protocol", "grade"), [("nixl", Grade.WARNING), ("mooncake", Grade.FAILURE)])
async def test_swapped_roles_are_named_and_no_leg_goes_where_it_would_end_the_engine(protocol, grade):
    async with sides(protocol) as (prefill, decode):
        findings = await doctor(prefill.endpoint(role="decode"), decode.endpoint(role="prefill"))
    assert [one.grade for one in of(findings, "roles")[1:]] == [grade] * 2
    assert "a: it has the role decode, but the engine was started to prefill" in of(findings, "roles")[1].verdict
    assert bool(legs(prefill) + legs(decode)) == (protocol == "nixl")


async def test_a_wrong_protocol_is_named():
    async with sides("mooncake") as servers:
        findings = await doctor(*(side.endpoint() for side in servers), transfer={"protocol": "nixl"})
    assert [one.fix.partition(",")[0] for one in failures(findings)] == ["set transfer.protocol: mooncake"] * 2


@pytest.mark.parametrize("has_sidecar", [False, True])
async def test_a_replica_whose_lockstep_is_unknown_is_named(has_sidecar):
    async with sides("sglang") as (prefill, decode), running(decode.endpoint(lockstep=None)) as sidecar:
        unknown = through(sidecar) if has_sidecar else decode.endpoint(lockstep=None)
        (finding,) = of(await doctor(prefill.endpoint(), unknown), "lockstep")
    assert (finding.grade, "ranks of b" in finding.verdict) == (Grade.WARNING, True)


@pytest.mark.parametrize("status", [0, 1])
async def test_the_exit_status_says_whether_the_transfer_works(tmp_path, status):
    async with sides("nixl") as servers:
        servers[1].ignores_legs = bool(status)
        (path := tmp_path / "router.yaml").write_text(yaml.dump(configuration(*(side.endpoint() for side in servers))))
        result = await run("doctor", "-c", path)
    assert (result.exit_code, "Prefill and decode in pool *" in result.stdout) == (status, True)
