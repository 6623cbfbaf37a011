"""Checks on the scalar arguments of bounds, and upward rounding."""

import math
from collections.abc import Sequence
from typing import Any

# Hundreds of float64 roundings: more than any formula here can lose.
_SLACK = 1e-13


def round_up(value: float) -> float:
    """Move a computed bound past its rounding error, and cap it at 1."""
    if math.isnan(value):
        raise FloatingPointError("A bound came out as NaN; this is a fault in pacjax.")
    return min(1.0, math.nextafter(value * (1 + _SLACK), math.inf))


def mean_bound(bounds: Sequence[float]) -> float:
    """A bound on the mean of several losses, from one on each."""
    return bounds[0] if len(bounds) == 1 else round_up(math.fsum(bounds) / len(bounds))


def number(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bool):
            raise TypeError
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, but is {value!r}.") from None


def open_unit(name: str, value: Any) -> float:
    if not 0 < number(name, value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, but is {value}.")
    return float(value)


def closed_unit(name: str, value: Any) -> float:
    if not 0 <= number(name, value) <= 1:
        raise ValueError(f"{name} must lie in [0, 1], but is {value}.")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if not number(name, value) >= 0:
        raise ValueError(f"{name} must be zero or more, but is {value}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not 0 < number(name, value) < math.inf:
        raise ValueError(f"{name} must be a finite number above zero, but is {value}.")
    return float(value)


def count(name: str, value: Any, least: int = 1) -> int:
    if not (number(name, value).is_integer() and value >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value}.")
    return int(value)
