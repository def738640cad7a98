"""Makes LMCache's own modules importable without torch and without its compiled operations.

The clients and matchers use neither, but import modules that name them. LMCache's files are not changed.
"""

import importlib
import os
import sys
from types import ModuleType

# The event sender imports the trace recorder, which it uses only when asked to, and that needs the compiled code.
_ABSENT = ("torch", "lmcache.v1.mp_observability.trace.lifecycle", "lmcache.v1.mp_observability.trace.recorder")


class _Placeholder(ModuleType):
    """Every name in it is an empty class, which is enough for an annotation or a table of types."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return type(name, (), {})


def load(module: str) -> ModuleType:
    """A module under `lmcache.v1`."""
    if "lmcache" not in sys.modules:
        os.environ.update(LMCACHE_LOG_LEVEL="ERROR", LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1")
        package = importlib.import_module("lmcache")  # finds no torch, and loads no backend
        vars(package).setdefault("device_ops", _Placeholder("device_ops"))
        sys.modules.update({name: _Placeholder(name) for name in _ABSENT})
    return importlib.import_module(f"lmcache.v1.{module}")
