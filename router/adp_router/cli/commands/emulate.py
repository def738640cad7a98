"""`adp-router emulate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast, get_args

import typer

from adp_router.cli.settings import fail

if TYPE_CHECKING:
    from adp_router.sim.emulator import Emulator


def emulate(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 is any free one.")] = "127.0.0.1:8000",
    fleet: Annotated[
        str | None, typer.Option(help="Serve one replica of a fleet of `simulate`: a name, or a file.")
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(help="Data-parallel ranks behind the port. Default: 4, or the fleet's.")
    ] = None,
    model: Annotated[str, typer.Option(help="The name that clients ask for.")] = "emulated",
    adapter: Annotated[list[str] | None, typer.Option(help="A LoRA adapter's name. May be repeated.")] = None,
    cache_blocks: Annotated[
        int | None, typer.Option(help="Each rank's cache. Default: 4096 blocks of 16 tokens, or the fleet's.")
    ] = None,
    lockstep: Annotated[bool, typer.Option("--lockstep", help="Each step waits for the slowest rank.")] = False,
    reuse: Annotated[
        str | None, typer.Option(metavar="KIND", help="Ranks with other reuse: hybrid, tiers, layers or chunks.")
    ] = None,
    speed: Annotated[float, typer.Option(help="Divides every modelled time; inf never waits.")] = 1.0,
    events_port: Annotated[
        int | None, typer.Option(help="Publish KV events from this port on, then their replay. 0 finds free ports.")
    ] = None,
    tokenizer_dir: Annotated[Path | None, typer.Option(help="Write the tokenizer here, for the router.")] = None,
    role: Annotated[
        str | None, typer.Option(help="prefill, decode or both. Default: no transfers, or each side of the fleet.")
    ] = None,
    protocol: Annotated[str | None, typer.Option(help="How ranks hand a prompt over: nixl.")] = None,
) -> None:
    """Serve emulated ranks that behave like vLLM's, with no model and no GPU, and print a router configuration.

    A fleet with a prefill section starts both sides. The prefill side takes the ports after those that were given.

    Example: adp-router emulate --ranks 8 --tokenizer-dir tokenizer > router.yaml
    """
    import uvloop

    from adp_router.config.document import ConfigError
    from adp_router.config.schema import MAX_RANKS
    from adp_router.config.transfer import Role
    from adp_router.config.values import parse_host_port
    from adp_router.sim.emulator import DEFAULT_FLEET, Emulator
    from adp_router.sim.model import ReuseSpec
    from adp_router.sim.simulator.inputs import load_fleet
    from adp_router.sim.tokenizer import write_tokenizer

    try:
        host, port = parse_host_port(listen)
    except ValueError as error:
        fail(f"--listen: {error}", 2)
    try:
        spec = DEFAULT_FLEET if fleet is None else load_fleet(fleet)
    except ConfigError as error:
        fail(error, 2)
    has_both_sides = role is None and spec.prefill is not None
    roles = ("decode", "prefill") if has_both_sides else (role or (protocol and "both"),)
    sides = {one: spec.members()[0 if one == "prefill" else -1][1].ranks if ranks is None else ranks for one in roles}
    cache_blocks = spec.cache_blocks if cache_blocks is None else cache_blocks
    names = [model, *(adapter or ())]
    usable_names = all(name and name.isprintable() for name in names) and len(set(names)) == len(names)
    last_port = 65536 - 2 * sum(sides.values())
    kinds = {
        "hybrid": {"states": max(cache_blocks // 64, 1)},
        "tiers": {"cpu_blocks": 4 * cache_blocks, "disk_blocks": 16 * cache_blocks},
        "layers": {"layer_blocks": 4 * cache_blocks},
        "chunks": {"blend_blocks": 4 * cache_blocks},
    }
    for valid, advice in (
        (reuse is None or reuse in kinds, f"--reuse: use one of {', '.join(kinds)}"),
        (role is None or role in get_args(Role), f"--role: use one of {', '.join(get_args(Role))}"),
        (roles == (None,) or (protocol or spec.transfer.protocol) == "nixl", "--protocol: only nixl is emulated"),
        (port + len(sides) <= 65536, "--listen: the prefill side takes the next port; use a lower one"),
        (ranks is None or 1 <= ranks <= MAX_RANKS, f"--ranks: use 1 to {MAX_RANKS}"),
        (cache_blocks >= 1, "--cache-blocks: use at least 1"),
        (speed > 0, "--speed: use a number above 0, or inf"),
        (0 <= (events_port or 0) <= last_port, f"--events-port: each rank takes two ports; use 0 to {last_port}"),
        (usable_names, "--model, --adapter: give each a printable name of its own"),
    ):
        if not valid:
            fail(advice, 2)
    if tokenizer_dir:
        try:
            write_tokenizer(tokenizer_dir)
        except OSError as error:
            fail(f"--tokenizer-dir: cannot write {error.filename or tokenizer_dir}: {error.strerror}", 2)
    emulators = []
    for side, count in sides.items():
        emulator = Emulator(
            fleet=spec.model_copy(update={"transfer": spec.transfer.model_copy(update={"protocol": "nixl"})}),
            ranks=count,
            role=cast(Role | None, side),
            model=model,
            adapters=names[1:],
            cache_blocks=cache_blocks,
            lockstep=lockstep or spec.lockstep,
            reuse=None if reuse is None else ReuseSpec.model_validate(kinds[reuse]),
            speed=speed,
            host=host,
            port=port,
            events_port=events_port,
            replay_port=events_port and events_port + count,
        )
        emulators.append(emulator)
        port, events_port = port and port + 1, events_port and events_port + 2 * count
    try:
        uvloop.run(_serve(emulators, names[1:], tokenizer_dir and tokenizer_dir.resolve()))
    except OSError as error:
        fail(f"cannot listen on {error.filename}: {error.strerror}; choose another address", 1)


async def _serve(emulators: list["Emulator"], adapters: list[str], tokenizer_dir: Path | None) -> None:
    import asyncio
    import signal
    from contextlib import AsyncExitStack

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        for emulator in emulators:
            await stack.enter_async_context(emulator)
        typer.echo(_router_config(emulators, adapters, tokenizer_dir))
        for emulator in emulators:
            kind = "" if emulator.role in (None, "both") else f"{emulator.role} "
            typer.echo(f"{emulator.spec.ranks} emulated {kind}ranks listening on {emulator.url}", err=True)
        await stop.wait()


def _router_config(emulators: list["Emulator"], adapters: list[str], tokenizer_dir: Path | None) -> str:
    first = emulators[0]
    lines = [
        "# A router for these emulated ranks: adp-router serve -c THIS_FILE",
        "pools:",
        f"  - model: {_quoted(first.model)}",
        f"    adapters: {_quoted(adapters)}",
        f"    tokenizer: {_quoted(str(tokenizer_dir))}"
        if tokenizer_dir
        else "    # Only prompts of token ids are probed. For text, run emulate with --tokenizer-dir.",
    ]
    if first.role is not None:
        lines.append(f"    transfer: {{protocol: nixl, conditional: {_quoted(first.spec.transfer.conditional)}}}")
    return "\n".join([*lines, "    endpoints:", *(line for emulator in emulators for line in _endpoint(emulator))])


def _endpoint(emulator: "Emulator") -> list[str]:
    cache, reuse, events = "source: probe", emulator.spec.reuse, emulator.events_address
    if events and not (reuse and (reuse.layer_blocks or reuse.blend_blocks)):  # no event shows these
        cache = f"source: events, address: {_quoted(events)}, replay: {_quoted(emulator.replay_address)}"
    return [
        f"      - name: {emulator.role or 'emulated'}",
        f"        url: {_quoted(emulator.url)}",
        *([f"        role: {emulator.role}"] if emulator.role else []),
        f"        ranks: {emulator.spec.ranks}",
        f"        lockstep: {_quoted(emulator.spec.lockstep)}",
        f"        cache: {{{cache}}}",
    ]


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("${", "$${")
