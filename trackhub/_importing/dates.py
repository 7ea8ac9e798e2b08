"""The times in a table's column, as programs write them and as spreadsheets show them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from dateutil import parser

from trackhub._importing.cells import Ambiguous

_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d{2}", re.ASCII)
_NO_DATE = datetime(1, 1, 1)
_LONGEST = 60


def seconds(value: Any, *, day_first: bool = False) -> float | None:
    """Read a date, or Unix seconds or milliseconds after 2001. Return None for anything else, such as a duration."""
    if isinstance(value, (int, float)):
        return float(value) if 1e9 < value < 1e10 else value / 1000 if 1e12 < value < 1e13 else None
    if not isinstance(value, str) or len(value) > _LONGEST:
        return None
    try:
        date = parser.parse(value, default=_NO_DATE, dayfirst=day_first and bool(_DAY_AND_MONTH.match(value)))
        return date.timestamp() if date.year >= 1970 else None
    except (ValueError, ArithmeticError, OSError):
        return None


def is_day_first(column: Iterable[Any]) -> bool:
    """Whether a column's dates put the day first. Raises `Ambiguous` if all are as unclear as 3/4/2026."""
    orders, doubt = set(), None
    for value in column:
        if match := isinstance(value, str) and _DAY_AND_MONTH.match(value):
            first, second = int(match[1]), int(match[3])
            # No country writes the month first between full stops.
            if first > 12 or second > 12 or match[2] == ".":
                orders.add(second <= 12)
            elif first != second:
                doubt = doubt or value
    if doubt and len(orders) != 1:
        raise Ambiguous(doubt)
    return orders == {True}
