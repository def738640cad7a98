"""What the recorders share: the prompts, and the form of a row."""

import json
import random
import sys
from base64 import b64encode


def prompts(block, count):
    """They repeat, extend and fork from each other, mostly at the edge of a block or one token from it."""
    rng, earlier = random.Random(block), []
    for _ in range(count):
        base = rng.choice(earlier[-8:]) if earlier and rng.random() > 0.1 else []
        edge = max(block, 4) * rng.randrange(1, 6) + rng.choice([-1, 0, 0, 1, 1, 2])
        tokens = base if rng.random() < 0.2 else base[:edge]
        if not tokens or rng.random() < 0.7:
            tokens = tokens + [rng.randrange(10, 100) for _ in range(rng.randrange(1, 2 * max(block, 4) + 2))]
        earlier.append(tokens)
        yield tokens, rng.choice([None, None, None, "red"])


def write(layout, tokens, salt, hit, payloads):
    row = {"layout": layout, "tokens": tokens, "salt": salt, "hit": hit}
    row["batches"] = [b64encode(payload).decode() for payload in payloads]
    sys.stdout.write(json.dumps(row, separators=(",", ":")) + "\n")
