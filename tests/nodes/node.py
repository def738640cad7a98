"""One node of a replica, as a process: its ranks' publishers and, on the first node, the API.

It takes one JSON command on each line of its input, and answers each with a line.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack

from tests.support.publishers import Publisher, stored
from tests.support.stubs import Stub


async def main():
    ranks = {}
    async with AsyncExitStack() as stack:
        answer = "started"
        while True:
            sys.stdout.write(json.dumps(answer) + "\n")
            sys.stdout.flush()
            match json.loads(await asyncio.to_thread(sys.stdin.readline) or "null"):
                case ["bind", rank, address, replay]:
                    publisher = ranks[rank] = Publisher()
                    publisher.address, publisher.replay_address = address, replay
                    await stack.enter_async_context(publisher)
                    answer = {"endpoint": publisher.address, "replay_endpoint": publisher.replay_address}
                case ["serve", routes]:
                    answer = (await stack.enter_async_context(Stub(routes=routes, address="0.0.0.0", port=8000))).port
                case ["store", rank, tokens]:
                    answer = await ranks[rank].publish(stored(tokens))
                case _:
                    return


asyncio.run(main())
