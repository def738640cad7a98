"""The leases of requests whose replies a gateway does not show to the router."""

from collections.abc import Callable
from math import inf

from adp_policies.kernels import OUTPUT_TOKENS
from adp_policies.latency import PRIOR
from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.dispatch.jobs import Job

OnEnd = Callable[[], None] | None

_MAX_LEASES = 2**16


class UnseenLeases:
    """A rank is taken to have stored the prompt. Nothing is learned of its speed, as a client may have left early."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._running: dict[Job, tuple[float, OnEnd]] = {}
        self._most = _MAX_LEASES

    def end(self, job: Job, within_s: float, on_end: OnEnd, now_s: float) -> None:
        """With `within_s` it is still running: it ends when it is expected to, but that much later at the most."""
        lease, token_s = job.lease, self._dispatcher.latency.token_s
        assert lease is not None
        prefilled_s = lease.placed_s + lease.ahead_s + lease.work_s
        tokens = PRIOR[OUTPUT_TOKENS] if within_s else (now_s - prefilled_s) / token_s
        tokens = min(job.max_output_tokens or inf, tokens) if job.generates else 0
        if job.generates:  # or the policy would weigh each cache hit against replies of the prior length
            self._dispatcher.note_output(tokens)
        until_s = min(prefilled_s + tokens * token_s, now_s + within_s)
        if until_s > now_s and len(self._running) < self._most:
            self._running[job] = until_s, on_end
        else:
            self._release(job, on_end, now_s)

    def end_due(self, now_s: float) -> bool:
        """True if any has ended."""
        due = [job for job, (until_s, _) in self._running.items() if until_s <= now_s]
        for job in due:
            self._release(job, self._running.pop(job)[1], now_s)
        return bool(due)

    def close(self, now_s: float) -> None:
        """Nothing will call `end_due` any more."""
        self._most = 0
        while self._running:
            job, (_, on_end) = self._running.popitem()
            self._release(job, on_end, now_s)

    def _release(self, job: Job, on_end: OnEnd, now_s: float) -> None:
        self._dispatcher.first_token(job, now_s)
        self._dispatcher.release(job, None, now_s)
        if on_end is not None:
            on_end()
