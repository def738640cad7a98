"""Background work outlives its own failures."""

from adp_router.telemetry import tasks


async def test_a_loop_that_fails_is_started_again(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "_RESTART_S", 0)
    divisors = [1, 0, 0]

    async def loop():
        divmod(1, divisors.pop())

    await tasks.Tasks().keep(loop)
    assert (divisors, caplog.text.count("is started again")) == ([], 2)
    caplog.clear()
