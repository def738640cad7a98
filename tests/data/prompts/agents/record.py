"""Records what one release of an engine makes of the agents' requests, and how it answers the router. See README.md.

python -m tests.data.prompts.agents.record ENGINE VERSION MODEL_FOLDER COMMAND...
"""

import asyncio
import json
import lzma
import os
import subprocess
import sys
from contextlib import suppress

from adp_router.engines.client import CallError
from tests.prompts.agent_requests import REQUESTS
from tests.prompts.recordings import FOLDER, SETUPS, RecordedEngine, key_of, tokenizing


async def record(engine, version, call):
    recording = {}
    for name, setup in SETUPS.items():
        if not setup.runs_on(engine, version):
            continue
        call("setup", setup.options())
        calls = {}

        def answer(route, body, calls=calls):
            calls[key_of(route, body)] = reply = call(route, body)
            return reply

        ids, asker = {}, tokenizing(engine, version, RecordedEngine(answer))
        for case, (api, body) in REQUESTS.items():
            print(name, case, file=sys.stderr)
            if (reply := call(api.value, body)) is not None:
                ids[case] = reply["tokens"]
                with suppress(CallError):
                    await asker.ids(api, body)
        recording[name] = {"ids": ids, "calls": calls}
    return recording


def main(engine, version, model, *python):
    ours, theirs = os.pipe()
    command = [*python, str(FOLDER / f"drive_{engine}.py"), model, str(theirs)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, text=True, pass_fds=[theirs]) as driver,
        os.fdopen(ours) as replies,
    ):
        os.close(theirs)

        def call(route, body):
            print(json.dumps([route, body]), file=driver.stdin, flush=True)
            return json.loads(replies.readline())

        recording = asyncio.run(record(engine, version, call))
    (FOLDER / f"{engine}-{version}.json.xz").write_bytes(lzma.compress(json.dumps(recording).encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
