"""Record the hits of SGLang's own radix cache, and what its publisher sends. README.md has the command."""

import time
from array import array
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import zmq
from sampling import prompts, write
from sglang.srt.disaggregation.kv_events import KVEventBatch, ZmqEventPublisher
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey

LAYOUTS = {"page 1": (1, False), "pairs, page 1": (1, True), "pairs, page 16": (16, True)}

for layout, (page, is_eagle) in LAYOUTS.items():
    allocator = Mock(device="cpu")
    cache = RadixCache(CacheInitParams(False, None, allocator, page, is_eagle=is_eagle, enable_kv_cache_events=True))
    with TemporaryDirectory() as folder, zmq.Context() as context, context.socket(zmq.SUB) as socket:
        publisher = ZmqEventPublisher(0, f"ipc://{folder}/events")
        socket.connect(f"ipc://{folder}/events")
        socket.subscribe(b"")
        time.sleep(0.5)  # for the subscription to reach the publisher
        for tokens, salt in prompts(page, 48):
            # As the scheduler does, look up all but the last token.
            key = RadixKey(array("q", tokens), limit=len(tokens) - 1, cache_salt=salt)
            hit = cache.match_prefix(MatchPrefixParams(key)).device_prefix_len
            cache.insert(InsertParams(RadixKey(array("q", tokens), cache_salt=salt)))
            if (excess := cache.total_size() - 16 * max(page, 4)) > 0:
                cache.evict(EvictParams(excess))
            publisher.publish(KVEventBatch(0.0, cache.take_events()))
            write(layout, tokens, salt, hit, socket.recv_multipart()[-1:])
        publisher.shutdown()
