"""The three kinds of term. A term is a frozen pydantic model whose fields are its YAML settings."""

from abc import ABC, abstractmethod
from typing import ClassVar

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.settings import Settings
from adp_policies.views import Choice

POINTS = "points"


class Filter(Settings, ABC):
    """Narrows the ranks. A filter that would leave none is skipped for that request."""

    @abstractmethod
    def allow(self, choice: Choice) -> BoolArray:
        """Say for each rank whether it may take the request."""


class Cost(Settings, ABC):
    """Prices the ranks. The policy adds up `weight * cost`; lower is better."""

    weight: float = 1.0
    parts: ClassVar[tuple[str, ...]] = ()
    """A cost that names its parts gives a row for each, and explanations show them apart."""
    unit: ClassVar[str] = POINTS
    """What it counts before the weight, for explanations."""

    @abstractmethod
    def cost(self, choice: Choice) -> FloatArray | IntArray:
        """Give each rank's cost, before the weight."""


class Picker(Settings, ABC):
    """Turns the summed costs into one rank."""

    @abstractmethod
    def pick(self, choice: Choice, costs: FloatArray) -> int:
        """Choose an eligible rank. The others cost infinity, and at least one is eligible."""
