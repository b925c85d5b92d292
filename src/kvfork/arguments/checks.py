"""Argument checks whose errors name the argument."""

import math
from importlib.util import find_spec
from numbers import Integral, Real


def integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    """Return `value` as an int within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    result = int(value)
    if low is not None and result < low:
        raise ValueError(f"{name} must be at least {low}, not {result}")
    if high is not None and result > high:
        raise ValueError(f"{name} must be at most {high}, not {result}")
    return result


def optional(
    name: str, value: object, low: int | None = None, high: int | None = None
) -> int | None:
    return None if value is None else integer(name, value, low, high)


def number(
    name: str,
    value: object,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: float = -math.inf,
) -> float:
    """Return `value` as a finite float within the inclusive bounds, and greater than `above`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    result = float(value)
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite, not {result}")
    if result <= above:
        raise ValueError(f"{name} must be greater than {above:g}, not {result:g}")
    if result < low:
        raise ValueError(f"{name} must be at least {low:g}, not {result:g}")
    if result > high:
        raise ValueError(f"{name} must be at most {high:g}, not {result:g}")
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def need_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ValueError(f"{module} is not installed: it comes with the extra kvfork[{extra}]")
