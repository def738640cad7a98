"""Serves the router's probe from inside an engine. It needs the standard library only.

The names below are the interface. Every submodule is private.
"""

from adp_router.embed.handler import ProbeHandler
from adp_router.embed.server import ProbeServer

__all__ = ["ProbeHandler", "ProbeServer"]
