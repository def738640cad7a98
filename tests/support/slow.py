"""Parameters that are left to `scripts/check --slow`."""

import pytest


def slow_but(kept, values):
    """The values of one parameter, of which the default run takes only those in `kept`."""
    return [pytest.param(value, marks=() if value in kept else pytest.mark.slow) for value in values]
