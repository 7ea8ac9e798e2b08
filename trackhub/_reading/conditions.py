"""Choosing runs by conditions such as `opt/lr < 0.05`. They are parsed, and never evaluated."""

from __future__ import annotations

import contextlib
import json
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._reading.listing import ListedRun, as_number, as_text, metric_names

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SIDE = r"""("[^"]*"|'[^']*'|[^<>=!"'\s](?:[^<>=!]*[^<>=!\s])?)"""
_CONDITION = re.compile(rf"{_SIDE}\s*(<=|>=|==|!=|<|>|=)\s*{_SIDE}")
_JOINED = re.compile(r"\s(and|or)\s|&&|\|\|", re.IGNORECASE)
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_LONGEST = 1000


class Condition(NamedTuple):
    name: str
    operator: str
    value: str

    def holds_for(self, run: ListedRun) -> bool:
        """False if the run lacks the name. A param wins over a metric, unless only the metric is a number."""
        found, wanted = _values_in(run, self.name), as_number(self.value)
        numbers = [number for number in map(as_number, found) if number is not None]
        if self.operator in _ORDERS:
            return bool(numbers and wanted is not None and _ORDERS[self.operator](numbers[0], wanted))
        if not found:
            return False
        if numbers and wanted is not None:
            is_equal = numbers[0] == wanted or (numbers[0] != numbers[0] and wanted != wanted)
        else:
            is_equal = _meaning(as_text(found[0])) == _meaning(self.value)
        return is_equal != (self.operator == "!=")


def parse(text: object) -> Condition:
    """Parse one condition, or raise `SetupError` with the fix."""
    form = 'Write a name, one of < <= > >= = !=, and a value, as in "opt/lr < 0.05".'
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise SetupError(f"A condition is text of at most {_LONGEST:,} characters. {form}")
    match = _CONDITION.fullmatch(text.strip())
    if _JOINED.search(text) and not (match and not _is_joined(match[3])):
        raise SetupError(f"{text!r} joins conditions. Give each by itself. A run must meet all of them.")
    if not match:
        raise SetupError(f"{text!r} is not a condition. {form} Quote a name or value that has such signs.")
    condition = Condition(_unquoted(match[1]), match[2], _unquoted(match[3]))
    if condition.operator in _ORDERS and as_number(condition.value) is None:
        raise SetupError(f"In {text!r}, {match[2]} needs a number after it. Compare text with = or !=.")
    return condition


def meeting(conditions: Sequence[Condition], runs: Sequence[ListedRun]) -> list[ListedRun]:
    """Return the runs that meet all conditions. A name that no run has is probably a typo, and raises `SetupError`."""
    for condition in conditions:
        if runs and not any(_values_in(run, condition.name) for run in runs):
            known = metric_names(runs).union(*(run.params for run in runs))
            raise SetupError(
                f"None of these runs has a param or metric {condition.name!r}. {suggest(condition.name, known)}"
            )
    return [run for run in runs if all(condition.holds_for(run) for condition in conditions)]


def _values_in(run: ListedRun, name: str) -> list[Any]:
    found = [run.params[name]] if name in run.params else []
    if (metric := run.value(name)) is not None:
        found.append(metric)
    if name in ("status", "step"):
        found.append(getattr(run.outline, name))
    return found


def _is_joined(value: str) -> bool:
    return value[0] not in "\"'" and bool(_JOINED.search(value))


def _unquoted(side: str) -> str:
    return side[1:-1] if side[0] in "\"'" else side


def _meaning(text: str) -> Any:
    """Parse a value for comparison, so that `True` equals `true`, and `[1,2]` equals `[1, 2]`."""
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    return _CONSTANTS.get(text.lower(), text)
