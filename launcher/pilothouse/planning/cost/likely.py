"""An estimate with its range."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Likely:
    """`low` to `high` is meant to hold nine outcomes in ten."""

    value: float
    low: float
    high: float

    @classmethod
    def exactly(cls, value: float) -> "Likely":
        return cls(value, value, value)

    def __add__(self, other: "Likely") -> "Likely":
        """The ends add up too: what makes one phase of a programme slow makes the others slow."""
        return Likely(self.value + other.value, self.low + other.low, self.high + other.high)

    def plus(self, amount: float) -> "Likely":
        return self + Likely.exactly(amount)

    def times(self, factor: float) -> "Likely":
        return Likely(self.value * factor, self.low * factor, self.high * factor)


NOTHING = Likely.exactly(0.0)


def until_the_last(times: Mapping[str, Likely], parents: Mapping[str, str | None]) -> Likely:
    """Of phases in their order. Each begins when its parent ends, so those with one parent run side by side."""
    ends: dict[str, Likely] = {}
    for name, parent in parents.items():
        ends[name] = ends.get(parent or "", NOTHING) + times.get(name, NOTHING)
    return Likely(*(max(getattr(each, end) for each in ends.values()) for end in ("value", "low", "high")))
