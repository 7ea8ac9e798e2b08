"""Checking a callback's options, and saying that its metric is missing."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from trackhub import SetupError

_MOST_LISTED = 20


def count(value: Any, option: str) -> int:
    if isinstance(value, bool) or not (amount(value, option) >= 1 and value == int(value)):
        raise SetupError(f"{option} must be a whole number from 1 up; got {value!r}.")
    return int(value)


def amount(value: Any, option: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise SetupError(f"{option} must be a finite number that is not negative; got {value!r}.")
    return float(value)


def names(value: Any, option: str) -> tuple[str, ...]:
    listed = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(name and isinstance(name, str) for name in listed):
        raise SetupError(f"{option} must be a metric's name or a list of names; got {value!r}.")
    return listed


def list_logged(wanted: str, logged: Collection[str]) -> str:
    """Return a sentence that lists the logged names, beginning with those most like `wanted`."""
    if not logged:
        return "No metric was logged."
    closest = difflib.get_close_matches(wanted, logged, n=_MOST_LISTED, cutoff=0)
    return f"Logged so far: {', '.join(closest)}{', and more' if len(logged) > len(closest) else ''}."
