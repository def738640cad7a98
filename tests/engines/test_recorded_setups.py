"""A router that hears what the real engines published predicts what they reported."""

import gzip
import json
from base64 import b64decode

import pytest

from tests.support.mirrors import recorded
from tests.support.paths import DATA
from tests.support.publishers import Publisher
from tests.support.routers import running
from tests.support.stubs import Stub
from tests.support.waiting import until

SETUPS = ["vllm-experts", "vllm-linear", "vllm-window", "vllm-tier", "sglang", "sglang-dp-attention"]


@pytest.mark.parametrize("setup", SETUPS)
async def test_every_recorded_hit_is_predicted(setup):
    with gzip.open(DATA / "engines" / f"{setup}-steps.jsonl.gz") as lines:
        steps = list(map(json.loads, lines))
    predicted = []
    async with Publisher() as rank, Stub(routes=recorded(f"{setup}-routes.json")) as stub:
        endpoint = {"url": stub.url, "engine": setup.partition("-")[0], "ranks": 1, "cache": rank.cache}
        async with running(endpoint) as router:
            await rank.subscribed()
            (feed,) = router.router.scheduler.pools[0].feeds.of_rank.values()
            for step in steps:
                explained = await router.admin("/v1/explain", {"prompt": step["ids"], "cache_salt": step["salt"]})
                (found,) = explained.json["ranks"]
                predicted.append(found["matched_tokens"] + found.get("cpu_tokens", 0))
                for batch in step["batches"]:
                    await rank.publish(payload=b64decode(batch))
                await until(lambda: feed.position and feed.position.seq == rank.seq - 1 and not feed.is_amid_batch)
    assert predicted == [step["cached_tokens"] for step in steps]
    assert sum(map(bool, predicted)) > len(steps) / 3
