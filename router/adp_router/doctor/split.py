"""Examines a pool that splits prefill from decode, and says how each of its endpoints may be tried afterwards."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing
from itertools import cycle, islice
from typing import Any

from adp_router.config.transfer import PROTOCOLS
from adp_router.doctor.findings import Finding, Grade, failure, ok, skipped, warning
from adp_router.doctor.layout import Layout, Member, Seat
from adp_router.doctor.pairs import Pair
from adp_router.doctor.proof import prove
from adp_router.engines.client import CallError
from adp_router.fleet.lockstep import Basis
from adp_router.fleet.ranks import Server
from adp_router.fleet.roles import Split
from adp_router.health.lockstep import read_signs
from adp_router.health.parts import contradiction_of
from adp_router.prompts.apis import Api

_MAX_FAILURES = 8  # each may take a request's whole timeout
_FRONT = "if this is a sidecar's configuration, run doctor on its front's to try a transfer"


async def check_split(layout: Layout) -> AsyncIterator[Finding]:
    """Nothing for a pool of ordinary servers."""
    split, seats = layout.fleet.split, layout.seats
    for seat in seats:
        if _needs_partner(seat, split):
            seat.subject.detours[seat.rank.number] = _send_nothing
    working: dict[Server, Pair] = {}
    if split is not None:
        for endpoint, member in layout.members.items():
            member.subject.is_split = True
            member.subject.ranks = len(endpoint.ranks)
        yield _judge_roles(layout, split)
        unfit = set()
        for seat in _one_of_each_server(seats):
            if found := contradiction_of(seat.rank, split):
                grade = failure if found.is_fatal else warning
                yield grade("roles", f"{seat.rank.endpoint.name}: {found.problem}", found.fix)
                unfit |= {seat.rank.server} if found.is_fatal else set()
        async for finding in _check_lockstep(layout):
            yield finding
        async for finding in _try_pairs(split, [seat for seat in seats if seat.rank.server not in unfit], working):
            yield finding
    elif role := next((seat.rank.role for seat in seats if seat.rank.role != "both"), None):
        yield _judge_lone_role(layout, role)
    for member in layout.members.values():
        _prepare(member, [seat for seat in seats if seat.member is member], working)


def _needs_partner(seat: Seat, split: Split | None) -> bool:
    server = seat.rank.server
    if server.protocol is not None and server.role != "both":
        return not PROTOCOLS[server.protocol].serves_whole
    return split is not None and seat.rank.role != "both" and not split.protocol.serves_whole


async def _send_nothing(api: Api, body: dict[str, Any], headers: dict[str, str]) -> Any:
    raise CallError("it cannot serve a request alone")


def _one_of_each_server(seats: Sequence[Seat]) -> list[Seat]:
    """Its last rank."""
    return list({seat.rank.server: seat for seat in seats}.values())


def _judge_roles(layout: Layout, split: Split) -> Finding:
    ranks = [seat.rank for seat in layout.seats]
    sides = {"prefill": split.prefills, "decode": split.decodes}
    counts = {role: sum(side[rank.index] for rank in ranks) for role, side in sides.items()}
    missing = [role for role, count in counts.items() if not count]
    if not missing:
        return ok("roles", f"{counts['prefill']} rank(s) prefill and {counts['decode']} decode, by {split.name}")
    verdict = f"no {' and no '.join(missing)} endpoint is up"
    if _may_be_sidecars(layout):
        return warning("roles", verdict, f"add one; {_FRONT}")
    return failure("roles", verdict, "start one, or give it its role with the key `role` or with discover.role_label")


def _judge_lone_role(layout: Layout, role: str) -> Finding:
    """The engines have a role, but their pool is not split."""
    verdict = f"an engine was started to {role}, but no endpoint of the other role is up, so nothing is split"
    is_useless = any(member.subject.detours for member in layout.members.values()) and not _may_be_sidecars(layout)
    return (failure if is_useless else warning)("roles", verdict, f"add one; {_FRONT}")


def _may_be_sidecars(layout: Layout) -> bool:
    """Whether the configuration may be a sidecar's, which rightly has one role."""
    fleet = layout.fleet
    is_front = any(entry.discover or entry.engine == "adp-router" for entry in fleet.config.endpoints)
    roles = {rank.role for rank in fleet.ranks}
    return not is_front and len(layout.members) == len(fleet.endpoints) and roles in ({"prefill"}, {"decode"})


async def _check_lockstep(layout: Layout) -> AsyncIterator[Finding]:
    fleet = layout.fleet
    for endpoint, member in layout.members.items():
        subject, config = member.subject, endpoint.config
        if fleet.lockstep[endpoint.replica].basis is not Basis.NONE:
            continue
        if not endpoint.is_sidecar:
            endpoint.lockstep_signs = await read_signs(subject.engine, subject.pool)
        elif endpoint.is_probed:
            with closing(subject.peering.anew()) as peering:
                probe = member.connect(config.probe_url, config.probe_token)
                await peering.open(probe, subject.pool.model, config.probe_token)
                endpoint.lockstep_signs = {} if peering.lockstep is None else {Basis.SIDECAR: peering.lockstep}
    fleet.refresh()
    for replica in dict.fromkeys(endpoint.replica for endpoint in layout.members):
        if fleet.lockstep[replica].basis is Basis.NONE:
            verdict = f"nothing tells whether the ranks of {replica} step together, and split traffic cannot show it"
            yield warning("lockstep", verdict, "give it lockstep: true if the model has experts, and false if not")


async def _try_pairs(split: Split, seats: Sequence[Seat], working: dict[Server, Pair]) -> AsyncIterator[Finding]:
    """Notes in `working` a pair that was answered, for each prefill server that has one."""
    ordinary = next((seat for seat in seats if not seat.subject.detours), None)
    failed: set[tuple[Server, Server]] = set()
    for pair in _pairs(split, seats):
        servers = pair.prefill.rank.server, pair.decode.rank.server
        if servers in failed:
            continue
        if len(failed) == _MAX_FAILURES:
            yield skipped("transfer", f"no more are tried after {_MAX_FAILURES} failures")
            return
        yield (finding := await prove(pair, pair.prefill if split.protocol.serves_whole else ordinary))
        if finding.grade is Grade.FAILURE:
            failed.add(servers)
        else:
            working[servers[0]] = pair


def _pairs(split: Split, seats: Sequence[Seat]) -> Iterator[Pair]:
    """The first and the last rank of every server take part, since each rank has a port of its own."""
    lasts, firsts = _one_of_each_server(seats), _one_of_each_server(seats[::-1])[::-1]
    prefills = [seat for seat in dict.fromkeys(lasts + firsts) if split.prefills[seat.rank.index]]
    decodes = [seat for seat in dict.fromkeys(firsts + lasts) if split.decodes[seat.rank.index]]
    for prefill, decode in islice(zip(cycle(prefills), cycle(decodes)), max(len(prefills), len(decodes))):
        yield Pair(split, prefill, decode)


def _prepare(member: Member, seats: Sequence[Seat], working: dict[Server, Pair]) -> None:
    detours = member.subject.detours
    for seat in (seat for seat in seats if seat.rank.number in detours):
        if seat.rank.role == "decode":
            member.only_receives = len(detours) == len(seats) and all(one.rank.role == "decode" for one in seats)
            member.untried = skipped("cache", "a decode server needs none, and reports the counts of its prefill")
        elif (pair := working.get(seat.rank.server)) is not None:
            detours[seat.rank.number] = pair._replace(prefill=seat).as_prefill
        else:
            member.untried = skipped("cache", "this server takes requests only in pairs, and no transfer has worked")
