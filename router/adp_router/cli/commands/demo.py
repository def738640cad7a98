"""`adp-router demo`."""

from typing import Annotated

import typer

from adp_router.cli.settings import fail

_MAX_CHATS = 1000


def demo(
    chats: Annotated[int, typer.Option(help="How many chats to hold under each policy.")] = 48,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the router running, to look at its status page.")] = False,
) -> None:
    """Compare the default policy with round robin on emulated ranks. Needs no model, no GPU and no network.

    Example: adp-router demo
    """
    import asyncio

    from adp_router.sim.demo.traffic import DemoError

    if not 1 <= chats <= _MAX_CHATS:
        fail(f"--chats: use 1 to {_MAX_CHATS}", 2)
    try:
        status = asyncio.run(_run_until_signalled(chats, keep=keep))
    except (DemoError, OSError) as error:
        fail(f"The demo failed: {error}", 1)
    raise typer.Exit(status)


async def _run_until_signalled(chats: int, *, keep: bool) -> int:
    import asyncio
    import signal

    from adp_router.sim.demo.compare import compare_policies

    work = asyncio.create_task(compare_policies(chats, keep=keep))
    status = 0

    def stop(number: int) -> None:
        nonlocal status
        if not status:  # a second Ctrl-C must not cut the clean-up short
            status = 128 + number
            work.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([work])
    if not work.cancelled():
        work.result()
    return status
