"""The loop of a driver: a line of JSON comes in, and a line goes out on the descriptor that `record.py` names."""

import asyncio
import json
import os
import sys


def serve(start):
    asyncio.run(_serve(start, sys.argv[1], int(sys.argv[2])))


async def _serve(start, model, descriptor):
    with os.fdopen(descriptor, "w") as replies:
        for line in sys.stdin:
            route, body = json.loads(line)
            if route == "setup":
                answer, reply = start(model, body), {}
            else:
                try:
                    reply = await answer(route, body)
                except Exception as error:  # noqa: BLE001 - the server would answer with an error
                    print(f"refused on {route}: {error!r:.300}", file=sys.stderr)
                    reply = None
            print(json.dumps(reply), file=replies, flush=True)
