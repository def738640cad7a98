"""A broken metrics page is a failed call, which the router outlives."""

import pytest

from adp_router.engines.client import CallError
from adp_router.engines.prometheus import by_rank


@pytest.mark.parametrize("line", [b"load{, =0{}0", b'load{engine="0"} many', b'load{engine="\xff"} 1'])
def test_a_broken_line_is_a_failed_call(line):
    with pytest.raises(CallError, match="cannot be read"):
        by_rank(line, "load", "engine")
