"""The warnings of the log that the page repeats."""

import logging

from adp_router.observe.logged import LoggedProblems


def test_they_are_bounded_counted_and_heard_only_while_listening(monkeypatch):
    monkeypatch.setattr(logging.getLogger("adp_router"), "propagate", False)  # pytest cannot report half a character
    logged, log = LoggedProblems(), logging.getLogger("adp_router.anything")
    with logged.listening():
        for number in (*range(30), 15):
            log.warning("%d%s", number, "\ud800" * 1000)
        log.info("All is well.")
    log.warning("Too late.")
    kept = logged.newest_first()
    assert [(one.message[:3], one.repeats) for one in kept[:2]] == [("15?", 1), ("29?", 0)]
    assert (len(kept), len(kept[0].message)) == (20, 500)
