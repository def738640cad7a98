"""The correction of cached tokens, at every split of a reply's bytes."""

import json

import pytest

from adp_router.transfer.usage import CachedTokens
from tests.support.split_pools import body_for, split
from tests.support.split_replies import MESSAGES, PROMPT_TOKENS, ROUTES, streamed, whole

TEXT = 'The log says "usage": {"cached_tokens": 3}\n\n'


def written(route, cached, stream, text=TEXT):
    if stream:
        return b"".join(streamed(route, text, cached, with_usage=True))
    return json.dumps(whole(route, [text], cached, is_cut=False)).encode()


def corrected(*pieces, **options):
    rewriter = CachedTokens(16, **options)
    return b"".join(map(rewriter.feed, pieces)) + rewriter.rest()


def values(body):
    return [json.loads(line[line.index(b"{") :]) if b"{" in line else line for line in body.splitlines()]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("stream", "only_last"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize("text", [TEXT, TEXT * 100], ids=["short", "longer than what is held"])
def test_only_the_count_changes_wherever_the_reply_is_cut(route, stream, only_last, text):
    given, wanted = (written(route, cached, stream, text) for cached in (PROMPT_TOKENS - 1, 16))
    results = {corrected(given[:cut], given[cut:], only_last=only_last) for cut in range(len(given) + 1)}
    results.add(corrected(*(given[at : at + 1] for at in range(len(given))), only_last=only_last))
    assert [values(result) for result in results] == [values(wanted)]


def test_a_whole_event_is_never_held_back():
    first, _ = streamed(MESSAGES, TEXT, 16, with_usage=True)
    assert values(CachedTokens(16).feed(first)) == values(first)


def test_a_usage_is_found_far_before_the_end_of_a_reply():
    reply = {"usage": {"prompt_tokens_details": {"cached_tokens": 39}}, "prompt_token_ids": [*range(5000)]}
    assert json.loads(corrected(json.dumps(reply).encode()))["usage"]["prompt_tokens_details"]["cached_tokens"] == 16


async def test_a_tools_input_that_looks_like_a_usage_is_left_alone():
    call = {"type": "tool_use", "id": "t", "name": "bill", "input": {"usage": {"cached_tokens": 3}}}
    async with split("mooncake") as (router, sides):
        sides.decode.reply = whole(MESSAGES, [""], 39, is_cut=False) | {"content": [call]}
        reply = (await router.post(body_for(MESSAGES), MESSAGES)).json
    assert (reply["content"], reply["usage"]["cache_read_input_tokens"]) == ([call], 16)
