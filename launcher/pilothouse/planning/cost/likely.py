"""An estimate with its range."""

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


def latest(times: list[Likely]) -> Likely:
    return Likely(max(each.value for each in times), max(each.low for each in times), max(each.high for each in times))
