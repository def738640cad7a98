"""Compiles a numba kernel at import, so that no request ever waits for the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types

Function = TypeVar("Function", bound=Callable[..., Any])

TABLE = types.float64[:, ::1]
ROW = types.float64[::1]
"""For a kernel to write to. Giving back a new array costs more than most kernels do."""
FLOATS = types.Array(types.float64, 1, "A", readonly=True)
INTS = types.Array(types.int64, 1, "A", readonly=True)
BOOLS = types.Array(types.boolean, 1, "A", readonly=True)


def kernel(*signature: types.Type) -> Callable[[Function], Function]:
    """Without a signature, the function is only for other kernels of its module to call."""

    def compile_now(function: Function) -> Function:
        try:
            compiler = numba.njit(cache=True)(function)
        except RuntimeError:  # no folder for the cache is writable
            compiler = numba.njit(function)
        if signature:
            compiler.compile(signature)
            compiler.disable_compile()
        return cast(Function, compiler)

    return compile_now
