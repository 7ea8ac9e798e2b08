"""Values that stand for a reduction over the ranks. `trackhub.integrations.torch` has the public classes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._values.params import text_of
from trackhub._values.scalars import number

_DEEPEST = 8

Shares = dict[str, tuple[str, float, float]]
"""One rank's input to the reductions. Maps each name to the kind of reduction, the rank's value and its weight."""


class Reduced(msgspec.Struct):
    kind: ClassVar[str]

    value: Any


def may_be_in_use() -> bool:
    """Whether the script has imported the public reductions. Only then do ranks tell each other of their progress."""
    return bool(Reduced.__subclasses__())


def parted(values: Any, prefix: str = "", depth: int = 0) -> tuple[Any, dict[str, Reduced]]:
    """Split a call's values in two: the ordinary ones, and the reductions under their flat names."""
    if not isinstance(values, Mapping) or depth > _DEEPEST:
        return values, {}
    others, found = {}, {}
    for key, value in values.items():
        if isinstance(value, Reduced):
            found[prefix + (key if type(key) is str else text_of(key))] = value
        elif type(value) is not float and isinstance(value, Mapping) and value is not values:
            others[key], below = parted(value, f"{prefix}{text_of(key)}/", depth + 1)
            found |= below
        else:
            others[key] = value
    return (others if found else values), found


def shares_of(reductions: Mapping[str, Reduced], numbers: Mapping[str, float], warn: WarnOnce) -> Shares:
    """Return this rank's input to each reduction. `numbers` has the reductions' values, already read as numbers."""
    shares = {}
    for name, value in numbers.items():
        reduction = reductions.get(name) or reductions.get(name.rpartition("/")[0])  # A vector's element.
        weight = getattr(reduction, "weight", 1)
        if not (type(weight) is int and weight < 2**63):
            weight = _read(weight)
        if reduction and weight >= 0:
            shares[name] = reduction.kind, value, weight
        else:
            warn(f"{name!r} is left out: it needs a number, and a weight from 0 up.", key=("value", name))
    return shares


def _read(weight: Any) -> float:
    with contextlib.suppress(Exception):
        return number(weight)
    return math.nan
