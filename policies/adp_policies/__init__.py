"""What to choose: routing policies as filters, weighted costs and a picker over arrays of ranks.

The names below are the interface for writing terms. Every submodule is private.
"""

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.terms import Cost, Filter, Picker
from adp_policies.views import Choice, Ranks, Request

__all__ = ["BoolArray", "Choice", "Cost", "Filter", "FloatArray", "IntArray", "Picker", "Ranks", "Request"]
