"""The same calls of the `openai` and `anthropic` SDKs, made directly on vLLM and through routers."""

from contextlib import ExitStack
from typing import NamedTuple

import anthropic
import openai
import pytest

from tests.engines_real.processes import Router, wait_for
from tests.engines_real.setups import MODEL, SETUPS

pytestmark = pytest.mark.engines(name="vllm-dense")

KEY, ALIAS, PAGE = "acme-key", "prod", "https://app.example"
HELLO = [{"role": "user", "content": "Say hello."}]
GREEDY = {"max_tokens": 4, "temperature": 0}
# These differ between any two calls.
VOLATILE = {"id", "item_id", "created", "created_at", "completed_at", "permission", "previous_response_id"}
VOLATILE |= {"sequence_number"}
CACHE_COUNTS = {"prompt_tokens_details", "input_tokens_details", "cache_read_input_tokens"}
CACHE_COUNTS |= {"cache_creation_input_tokens", "input_tokens"}  # Messages leaves what was cached out of its input


class Sdks(NamedTuple):
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic
    model: str

    def respond(self, **fields):
        asked = {"model": self.model, "input": "Say hello.", "max_output_tokens": 4, "temperature": 0}
        return self.openai.responses.create(**asked | fields)

    def chat(self, **fields):
        return self.openai.chat.completions.create(**{"model": self.model, "messages": HELLO, **GREEDY, **fields})

    def message(self, **fields):
        greedy = {"temperature": 0}
        return self.anthropic.messages.create(
            model=self.model, messages=HELLO, max_tokens=4, extra_body=greedy, **fields
        )

    def post(self, path, **body):
        return self.openai.post(self.url(path), body={"model": self.model, **body}, cast_to=object)

    def url(self, path):
        return str(self.openai.base_url.join(path))


def joined(stream, text_of):
    """Its text and its last event. vLLM puts several tokens in one event when it falls behind."""
    events = list(stream)
    return "".join(map(text_of, events)), events[-1]


def text_of_chat(chunk):
    return "".join(choice.delta.content or "" for choice in chunk.choices)


def text_of_response(event):
    return event.delta if event.type == "response.output_text.delta" else ""


def text_of_message(event):
    return event.delta.text if event.type == "content_block_delta" else ""


def fetch_in_background(sdks):
    started = sdks.respond(background=True)
    wait_for(lambda: sdks.openai.responses.retrieve(started.id).status not in ("queued", "in_progress"))
    fetched = sdks.openai.responses.retrieve(started.id)
    return started.status, fetched.id == started.id, fetched


def fetch_the_one_before(sdks):
    first = sdks.respond()
    second = sdks.openai.responses.retrieve(sdks.respond(previous_response_id=first.id).id)
    return second, sdks.openai.responses.retrieve(second.previous_response_id).id == first.id


def resume(sdks):
    whole = list(sdks.respond(background=True, stream=True))
    rest = list(sdks.openai.responses.retrieve(whole[0].response.id, stream=True, starting_after=1))
    return rest == whole[2:], joined(rest, text_of_response)


def cancel(sdks):
    started = sdks.respond(background=True, max_output_tokens=1500, extra_body={"ignore_eos": True})
    cancelled = sdks.openai.responses.cancel(started.id)
    return cancelled.id == started.id, cancelled.status, sdks.openai.responses.retrieve(started.id).status


def as_page(sdks, method, path, headers=(), **body):
    """With the SDK's own HTTP client, as a browser would send it."""
    key = {} if method == "OPTIONS" else {"authorization": f"Bearer {KEY}"}
    with openai.DefaultHttpxClient(headers={"origin": PAGE, **key, **dict(headers)}) as client:
        reply = client.request(method, sdks.url(path), json=body or None)
    return reply.status_code, {name: value for name, value in reply.headers.items() if "access-control" in name}


def preflight(sdks, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    return as_page(sdks, "OPTIONS", "/v1/chat/completions", asked | {"origin": origin})


CALLS = {
    "chat": Sdks.chat,
    "chat, streamed": lambda s: joined(s.chat(stream=True, stream_options={"include_usage": True}), text_of_chat),
    "chat, too long": lambda s: s.chat(max_tokens=10**6),
    "chat, no such model": lambda s: s.chat(model="lost"),
    "completion": lambda s: s.openai.completions.create(model=s.model, prompt="One, two,", **GREEDY),
    "embedding, of a model that has none": lambda s: s.openai.embeddings.create(model=s.model, input="x"),
    "models": lambda s: [model for model in s.openai.models.list() if model.id == MODEL],
    "response": Sdks.respond,
    "response, streamed": lambda s: joined(s.respond(stream=True), text_of_response),
    "response, in the background": fetch_in_background,
    "response, and the one before": fetch_the_one_before,
    "response, resumed": resume,
    "response, cancelled": cancel,
    "response, cancelled too late": lambda s: s.openai.responses.cancel(s.respond().id),
    "response, unknown": lambda s: s.openai.responses.retrieve("resp_lost"),
    "response, deleted": lambda s: s.openai.responses.delete(s.respond().id),
    "response, its input": lambda s: s.openai.responses.input_items.list(s.respond().id),
    "response, counted": lambda s: s.openai.responses.input_tokens.count(model=s.model, input="x"),
    "response, compacted": lambda s: s.openai.responses.compact(model=s.model, input="x"),
    "message": Sdks.message,
    "message, streamed": lambda s: joined(s.message(stream=True), text_of_message),
    "message, counted": lambda s: s.anthropic.messages.count_tokens(model=s.model, messages=HELLO).input_tokens,
    "message, counted in beta": lambda s: (
        s.anthropic.beta.messages.count_tokens(model=s.model, messages=HELLO).input_tokens
    ),
    "tokenize": lambda s: s.post("/tokenize", messages=HELLO),
    "detokenize": lambda s: s.post("/detokenize", tokens=[100, 200]),
    "generative scoring": lambda s: s.post("/generative_scoring", query="Is", items=[" it"], label_token_ids=[9, 10]),
    "version": lambda s: s.openai.get(s.url("/version"), cast_to=object),
    "preflight": lambda s: preflight(s, PAGE),
    "preflight, of another page": lambda s: preflight(s, "https://other.example"),
    "page, chat": lambda s: as_page(s, "POST", "/v1/chat/completions", model=s.model, messages=HELLO, **GREEDY),
    "page, no such model": lambda s: as_page(s, "POST", "/v1/chat/completions", model="lost", messages=HELLO),
    "page, models": lambda s: as_page(s, "GET", "/v1/models"),
    "another page, models": lambda s: as_page(s, "GET", "/v1/models", {"origin": "https://other.example"}),
}
WITHOUT_TENANTS = {
    "chats in a batch": lambda s: s.post("/v1/chat/completions/batch", messages=[HELLO], **GREEDY),
    "rendering": lambda s: s.post("/v1/chat/completions/render", messages=HELLO)["token_ids"],
    "transcription, by a model that has none": lambda s: s.openai.audio.transcriptions.create(
        model=s.model, file=("a.wav", b"RIFF")
    ),
}


def stable(value):
    if isinstance(value, openai.BaseModel | anthropic.BaseModel):
        value = value.to_dict(warnings=False)
    if isinstance(value, dict):
        return {key: stable(item) for key, item in value.items() if key not in VOLATILE | CACHE_COUNTS}
    if isinstance(value, list | tuple):
        return [stable(item) for item in value]
    return round(value, 2) if isinstance(value, float) else value


def outcomes(url, model):
    """What each call gives, or the status of the error that it raises."""
    options, found = {"api_key": KEY, "max_retries": 0}, {}
    with openai.OpenAI(base_url=f"{url}/v1", **options) as one, anthropic.Anthropic(base_url=url, **options) as other:
        for name, call in (CALLS | WITHOUT_TENANTS).items():
            try:
                found[name] = "gives", stable(call(Sdks(one, other, model)))
            except (openai.APIStatusError, anthropic.APIStatusError) as error:
                found[name] = "raises", error.status_code
    return found


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK says so of routes that vLLM serves
def test_the_sdks_get_through_a_router_what_they_get_directly(tmp_path, report):
    setup = SETUPS["vllm-dense"]
    setup = setup._replace(dtype="float32", flags=[*setup.flags, "--allowed-origins", f'["{PAGE}"]'])
    with ExitStack() as stack:
        vllm = stack.enter_context(setup.process(tmp_path, VLLM_ENABLE_RESPONSES_API_STORE="1"))
        plain = stack.enter_context(Router(tmp_path, 18300, {"model": MODEL, "endpoints": [vllm.url]}))
        pool = {"model": MODEL, "aliases": [ALIAS], "endpoints": [{"url": plain.url, "engine": "adp-router"}]}
        tenants = {"secret": "a-long-secret", "keys": [{"name": "acme", "api_key": KEY}]}
        front = stack.enter_context(Router(tmp_path, 18310, pool, tenants=tenants, workers=2))
        front.wait_for_ranks()
        direct, routed = outcomes(vllm.url, MODEL), outcomes(plain.url, MODEL)
        of_tenant = outcomes(front.url, ALIAS)
    errors = {name: status for name, (kind, status) in direct.items() if kind == "raises"}
    report(f"{len(direct)} calls, of which vLLM itself refuses {len(errors)}: {errors}")
    assert routed == direct
    assert of_tenant == direct | dict.fromkeys(WITHOUT_TENANTS, ("raises", 403))
    assert len(errors) <= 10  # so that an engine which refuses everything does not pass
