"""The leases of requests whose replies a gateway does not show to the router."""

from adp_policies.kernels import OUTPUT_TOKENS
from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.dispatch.jobs import Job

_MAX_LEASES = 2**16


class UnseenLeases:
    """A rank is taken to have stored the prompt. Nothing is learned of its speed, as a client may have left early."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._until_s: dict[Job, float] = {}

    def end(self, job: Job, within_s: float, now_s: float) -> None:
        """It ends when its reply is expected to, but `within_s` from now at the latest."""
        lease, latency = job.lease, self._dispatcher.latency
        assert lease is not None
        usual = latency.constants.item(OUTPUT_TOKENS)
        tokens = min(job.max_output_tokens or usual, usual) if job.generates else 0
        until_s = min(lease.placed_s + lease.ahead_s + lease.work_s + tokens * latency.token_s, now_s + within_s)
        if until_s > now_s and len(self._until_s) < _MAX_LEASES:
            self._until_s[job] = until_s
        else:
            self._release(job, now_s)

    def end_due(self, now_s: float) -> bool:
        """True if any has ended."""
        due = [job for job, until_s in self._until_s.items() if until_s <= now_s]
        for job in due:
            del self._until_s[job]
            self._release(job, now_s)
        return bool(due)

    def _release(self, job: Job, now_s: float) -> None:
        self._dispatcher.first_token(job, now_s)
        self._dispatcher.release(job, None, now_s)
