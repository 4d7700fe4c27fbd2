"""Whole-number arithmetic for layouts, and how to list its results in a message."""

import functools
import math
from collections.abc import Iterable


@functools.cache
def divisors(number: int) -> tuple[int, ...]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*small, *(number // d for d in small)}))


def nearest_multiples(value: int, step: int) -> list[int]:
    """The positive multiples of `step` on either side of `value`, which is not one itself."""
    below = value // step * step
    return [below, below + step] if below else [step]


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
