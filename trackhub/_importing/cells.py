"""Numbers as spreadsheets write them."""

from __future__ import annotations

import re
from decimal import Decimal

MISSING = frozenset({"", "-", "na", "n/a", "#n/a", "null", "none", "<na>"})
_WORDS = {"true": 1, "false": 0} | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")
}
_PLAIN = re.compile(r"[+-]?(?:\d{1,400}(\.\d*)?|(\.\d+))([eE][+-]?\d{1,4})?", re.ASCII)
_GROUPS = r"[1-9]\d{0,2}(?:[%s' \u00a0\u202f\u2019]\d{3})+"
_WITH_MARK = {
    mark: re.compile(
        rf"([+-]?(?:{_GROUPS % other}|\d{{0,400}}))(?:[{mark}](\d*))?([eE][+-]?\d{{1,4}})?\s?(%)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")


class Ambiguous(ValueError):
    pass


def number(cell: str, mark: str | None) -> float | None:
    """Return a cell's number, or None for text. Without the file's decimal `mark`, `1,234` raises `Ambiguous`."""
    if mark == "." and (plain := _PLAIN.fullmatch(cell)):
        return float(cell) if plain.lastindex or len(cell) > 18 else int(cell)
    readings = _readings(cell)
    if len(set(readings.values())) > 1:
        if mark is None:
            raise Ambiguous(cell)
        return readings[mark]
    return next(iter(readings.values()), _WORDS.get(cell.lower()))


def mark_shown_by(cell: str) -> str | None:
    """Return the decimal mark if this cell can be read with only one of the two, otherwise None."""
    if "," not in cell:
        if "." not in cell or _COULD_BE_THOUSANDS.fullmatch(cell):
            return None
        if _PLAIN.fullmatch(cell):
            return "."
    readings = _readings(cell)
    return next(iter(readings)) if len(readings) == 1 else None


def _readings(cell: str) -> dict[str, float]:
    readings: dict[str, float] = {}
    for mark, pattern in _WITH_MARK.items():
        if match := pattern.fullmatch(cell.replace("\u2212", "-")):
            whole, fraction, exponent, percent = match.groups()
            whole = re.sub(r"[^0-9+-]", "", whole)
            if not (whole.strip("+-") or fraction):
                continue
            exact = Decimal(f"{whole}.{fraction or ''}{exponent or ''}").scaleb(-2 if percent else 0)
            is_whole = fraction is None and not exponent and not percent and len(whole) <= 18
            readings[mark] = int(exact) if is_whole else float(exact)
    return readings
