"""What an engine's reply means to the scheduler, to the log and to the bill."""

from typing import Protocol

from msgspec.structs import replace

from adp_router.messages.bills import Delivered
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import RankLease
from adp_router.messages.results import Outcome, Result, Usage, result_of_failure
from adp_router.peer import headers as peer
from adp_router.prompts.apis import Api
from adp_router.request.context import RequestContext
from adp_router.request.observer import ReplyObserver
from adp_router.request.routes import Way
from adp_router.request.usage import response_id

_OF_ENDING = {"timeout": Result.TIMEOUT, "recall": Result.RECALLED}


class Head(Protocol):
    status: int
    """0 until it has come."""
    headers: dict[bytes, bytes]


class Followed(Protocol):
    """A reply that was followed as far as it came."""

    ended_by: str | None
    is_stream: bool
    is_passing: bool
    """It was on its way to the client."""
    was_paused: bool
    observer: ReplyObserver
    """From its head on."""

    @property
    def reply(self) -> Head: ...


def is_event_stream(head: Head) -> bool:
    return head.status == 200 and head.headers.get(b"content-type", b"").lower().startswith(b"text/event-stream")


def note_first_token(context: RequestContext, scheduler: SchedulerLink, now_s: float) -> None:
    if not context.wanted.is_errand:
        context.record.ttft_s = now_s - context.record.arrived_s
        scheduler.first_token(context.key)


def outcome_of(context: RequestContext, followed: Followed, lease: RankLease) -> Outcome:
    reply, ended_by = followed.reply, followed.ended_by
    if ended_by in ("client", "client_timeout"):  # SDKs hang up at an error event
        saw_error = followed.is_stream and followed.is_passing and followed.observer.finds_error()
        return Outcome(Result.ERROR if saw_error else Result.CLIENT_LEFT)
    if reply.status >= 300:
        told = lease.address.is_sidecar and peer.read_result(reply.status, reply.headers, followed.observer.opening)
        follows = context.wanted.previous_response is not None
        return Outcome(told or result_of_failure(reply.status, follows_response=follows))
    if ended_by != "complete":
        has_body = reply.status and followed.observer.opening
        return Outcome(_OF_ENDING.get(ended_by or "") or (Result.CUT if has_body else Result.RESET))
    observer, usage = followed.observer, followed.observer.result()
    if observer.has_error:
        return Outcome(Result.ERROR)
    if reply.status != 200 or context.wanted.is_errand:  # a stored response's usage was counted when it was made
        return Outcome(Result.SERVED)
    stored_as = response_id(observer.opening) if context.api is Api.RESPONSES else None
    held_s = peer.read_hold(reply.headers) if lease.address.is_sidecar else 0.0
    return Outcome(Result.SERVED, usage, stored_as, held_s, was_paused=followed.was_paused)


def log_ending(
    context: RequestContext, followed: Followed, result: Result, usage: Usage | None, *, is_committed: bool
) -> None:
    """Of the reply that the client was sent. It `is_committed` if that was more than its head."""
    record, ended_by = context.record, followed.ended_by or "client"
    record.ended_by = "timeout" if ended_by == "recall" else ended_by
    if result is Result.ERROR and followed.is_stream:
        record.ended_by, record.error = "upstream", "stream_error"
    has_begun = is_committed and followed.observer.has_begun
    if record.delivered is None and has_begun and (usage is not None or followed.is_stream):
        bill(context, followed.observer.delivered(usage), usage)


def bill(context: RequestContext, delivered: Delivered, usage: Usage | None) -> None:
    """A front bills what it sends through a sidecar."""
    record, api = context.record, context.api
    if context.peer is not None:
        return
    if api is not None:
        record.delivered = replace(delivered, output_tokens=0) if api is Api.EMBEDDINGS else delivered
    elif context.route.way is Way.PLACED and usage is not None and usage.prompt_tokens:
        # The router has not read its prompt, so only the engine's count will do.
        record.delivered = Delivered(usage.prompt_tokens, usage.cached_tokens or 0, usage.output_tokens or 0)
