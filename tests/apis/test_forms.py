"""A multipart form goes to the pool of the model that it names."""

import asyncio

import openai
import pytest

from adp_router.request import forms
from tests.support.routers import running
from tests.support.servers import ACME, TENANTS, ZETA, fronting, pools_of

AUDIO = "/v1/audio/transcriptions"
FORM = {"content-type": "multipart/form-data; boundary=edge"}
SOUND = b'\r\n--edg\r\nContent-Disposition: form-data; name="model"\r\n\r\none' + bytes(range(256)) * 400


def form(*parts):
    head = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(head % (name.encode(), value) for name, value in parts) + b"--edge--\r\n"


@pytest.mark.parametrize("way", ["direct", "sidecar", "stranger"])
async def test_a_form_is_routed_and_only_its_alias_changes(servers, way):
    a, _, c = servers
    async with fronting(pools_of(c, a, aliases=["prod"]), way) as router:
        for name in (b"two", b"prod"):
            assert (
                await router.post(form(("file", SOUND), ("model", name), ("x", b"prod")), AUDIO, FORM)
            ).status == 200
        async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="key") as client:
            await client.audio.transcriptions.create(model="one", file=("a.wav", SOUND))
    assert [seen.body for seen in c.seen] == [form(("file", SOUND), ("model", b"two"), ("x", b"prod"))] * 2
    assert [SOUND in seen.body for seen in a.seen] == [True]


@pytest.mark.parametrize(
    ("body", "headers", "code"),
    [
        (form(("file", b"x")), FORM, "model_required"),
        (form(("model", b"\xff")), FORM, "model_not_found"),
        (form(("model", b"one"))[:-6], FORM, "invalid_body"),
        (form(("model", b"one")), {"content-type": "multipart/form-data"}, "invalid_body"),
        (b"--edge\r\nno header\r\n\r\n", FORM, "invalid_body"),
        (form(("model", b"o" * 5000)), FORM, "invalid_body"),
        (form(*[("x", b"")] * 1025), FORM, "invalid_body"),
    ],
    ids=["no model", "no text", "cut", "no boundary", "bad header", "long model", "many parts"],
)
async def test_a_bad_form_gets_a_clear_error_where_it_has_to_be_read(servers, body, headers, code, caplog):
    async with running(pools=pools_of(*servers)) as router, running(servers[0].url) as of_one_pool:
        assert (await router.post(body, AUDIO, headers)).error_code == code
        assert (await of_one_pool.post(body, AUDIO, headers)).status == 200
    assert [seen.body for server in servers for seen in server.seen] == [body]
    assert not [record for record in caplog.records if "multipart" in record.name]


async def test_a_tenant_sends_a_form_only_where_the_configuration_accepts_that(servers):
    keys = [TENANTS["keys"][0] | {"adapters": ["tuned"]}, TENANTS["keys"][1]]
    settings = {"tenants": TENANTS | {"keys": keys, "allow_unsalted": [AUDIO]}, "forward_routes": [AUDIO]}
    own = form(("model", b"tuned"), ("file", SOUND))
    async with running(pools=pools_of(servers[0], adapters=["tuned"]), **settings) as router:
        assert (await router.post(own, AUDIO, FORM | ACME)).status == 200
        assert (await router.post(own, AUDIO, FORM | ZETA)).error_code == "model_not_found"
        assert (await router.post(own, "/rerank", FORM | ACME)).error_code == "cannot_isolate"
        for name in ("model", "vllm_xargs", "lora_path"):
            body = form((name, b"tuned"), ("model", b"one"))
            assert (await router.post(body, AUDIO, FORM | ZETA)).error_code == "cannot_isolate"
    (seen,) = servers[0].seen
    assert (seen.body, seen.headers.getall("content-type")) == (own, [FORM["content-type"]])


async def test_the_model_is_replaced_wherever_the_form_is_sliced(monkeypatch):
    body = form(("model", b"first"), ("file", b"prod"), ("model", b"prod"))
    for size in range(1, len(body) + 1):
        monkeypatch.setattr(forms, "_SLICE_BYTES", size)
        found = await forms.read_form(FORM["content-type"].encode(), body)
        assert found.renamed(body, "é") == form(("model", b"first"), ("file", b"prod"), ("model", "é".encode()))


async def test_other_work_goes_on_while_a_large_form_is_read():
    reading, turns = asyncio.create_task(forms.read_form(FORM["content-type"].encode(), form(("file", SOUND * 10)))), 0
    while not reading.done():
        await asyncio.sleep(0)
        turns += 1
    assert (turns > 50, reading.result().names) == (True, ["file"])


async def test_nothing_that_steers_a_transfer_reaches_a_split_pool_by_the_other_routes(servers):
    prefill, decode, _ = servers
    async with running({"url": prefill.url, "role": "prefill"}, {"url": decode.url, "role": "decode"}) as router:
        assert (await router.post(form(("vllm_xargs", b"{}")), AUDIO, FORM)).error_code == "cannot_split"
        assert (await router.post({"parameters": {"bootstrap_room": 1, "a": 2}}, "/vertex_generate")).status == 200
    assert [seen.json for seen in prefill.seen + decode.seen] == [{"parameters": {"a": 2}}]
