"""Runs that share the values of some params, such as the seeds of one setting."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from trackhub._reading.interest import differing_params
from trackhub._reading.listing import ListedRun, as_number, as_text


class Spread(NamedTuple):
    size: int
    """How many runs have a number."""
    mean: float | None
    std: float | None
    """The sample's standard deviation, which a single number does not have."""


class Group(NamedTuple):
    params: dict[str, Any]
    """The values that the group's runs share. A param that they lack is left out."""
    runs: list[ListedRun]

    def spread(self, metric: str) -> Spread:
        """A run that diverged makes the mean NaN. Leaving that run out would flatter the setting."""
        found = (as_number(run.value(metric)) for run in self.runs)
        numbers = [float(each) for each in found if each is not None]
        if len(numbers) < 2:
            return Spread(len(numbers), numbers[0] if numbers else None, None)
        if not all(map(math.isfinite, numbers)):
            return Spread(len(numbers), sum(numbers), math.nan)
        # Not `statistics.stdev`, which overflows on the largest float, as which MLflow stores infinity.
        mean = statistics.mean(numbers)
        return Spread(
            len(numbers), mean, math.dist(numbers, [mean] * len(numbers)) / math.sqrt(len(numbers) - 1)
        )


def grouped(runs: Sequence[ListedRun], params: Sequence[str]) -> list[Group]:
    """Group runs by `params`, ordered by their values: numbers, then text, and last the runs that lack the param."""
    groups: dict[tuple[tuple[int, float, str], ...], Group] = {}
    for run in runs:
        own = {name: run.params[name] for name in params if name in run.params}
        key = tuple(_key(own[name]) if name in own else (2, 0, "") for name in params)
        groups.setdefault(key, Group(own, [])).runs.append(run)
    return [groups[key] for key in sorted(groups)]


def _key(value: object) -> tuple[int, float, str]:
    """1, 1.0 and an imported "1" are one value. The versions "3.1" and "3.10" are two."""
    number = as_number(value)
    if number is None or number != number:
        return 1, 0, as_text(value)
    return 0, number, value if isinstance(value, str) and value != str(number) else ""


def averaged_over(groups: Sequence[Group]) -> list[str]:
    """The params that differ within a group. Any but the seed may be one that the user forgot to group by."""
    names = (name for group in groups for name in differing_params(group.runs) if name not in group.params)
    return list(dict.fromkeys(names))
