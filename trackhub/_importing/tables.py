"""A CSV, TSV or JSON Lines file that the user has named, as a run."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from trackhub._base.messages import suggest
from trackhub._importing.sheets import Line, Sheet, Unreadable, column_called, lines_of
from trackhub._values.scalars import whole_number
from trackhub.sources import Damage, FoundRun, Item, LeftOut, Values

Lines = Iterable[Line | Damage | LeftOut]

_TIMES = ("timestamp", "_timestamp", "wall_time", "wall time", "time")
_MOST_KEYS = 10_000


def find(path: Path, step: str | None) -> Iterator[FoundRun]:
    lines: Callable[[], Lines]
    if path.suffix.lower() in (".csv", ".tsv", ".tab", ".txt"):
        sheet = Sheet(path)
        format, lines, names = "table", sheet.lines, [name for name in sheet.names if name]
    elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        format, lines, names = "JSON Lines", lambda: _json_lines(path), _keys(path)
    else:
        return
    axis = column_called(names, step) if step else column_called(names, "step", "epoch")
    if step and not axis:
        raise Unreadable(f"it has no column {step!r}. {suggest(step, names)}")
    first = first_values(lines())
    clock = column_called([name for name in first if _time(first[name])], *_TIMES)
    yield FoundRun(
        key=key_of("table", axis, first),
        read=lambda: rows(path, lines(), axis, clock),
        format=format,
        origin=path,
        name=path.stem,
        has_times=bool(clock),
    )


def first_values(lines: Lines) -> dict[str, Any]:
    return next((line.values for line in lines if isinstance(line, Line)), {})


def key_of(kind: str, *beginning: Any) -> str:
    """A key from how a run begins. A spreadsheet may write 1.0 as 1, and round to 15 digits."""
    text = json.dumps(beginning, sort_keys=True, default=str)
    loose = json.loads(text, parse_int=_rounded, parse_float=_rounded)
    return f"{kind}:{hashlib.sha256(ascii(loose).encode()).hexdigest()}"


def _rounded(number: str) -> str:
    return f"{float(number):.12g}"


def rows(path: Path, lines: Lines, axis: str | None, clock: str | None = None) -> Iterator[Item]:
    time, count = path.stat().st_mtime, 0
    for line in lines:
        if not isinstance(line, Line):
            yield line
            continue
        values, count = dict(line.values), count + 1
        given = values.pop(axis, None) if axis else count
        if clock and (own := _time(values.pop(clock, None))):
            time = own
        if given is None:
            yield Damage(f"{path}, line {line.number}: it has no {axis}, and is left out.")
        elif (step := whole_number(given)) is None:
            yield Damage(
                f"{path}, line {line.number}: the {axis} {given!r:.40} is not a whole number from 0 up. "
                "Name another column with --step."
            )
        else:
            yield Values(step, time, values)


def _time(value: Any) -> float | None:
    """Unix seconds or milliseconds since 2001, or an ISO date with a time of day. Anything else is a measure."""
    if isinstance(value, str) and ":" in value:
        try:
            return datetime.fromisoformat(value.replace("Z", "+00:00")).timestamp()
        except (ValueError, OverflowError, OSError):
            return None
    if isinstance(value, (int, float)):
        return float(value) if 1e9 < value < 1e10 else value / 1000 if 1e12 < value < 1e13 else None
    return None


def _json_lines(path: Path) -> Iterator[Line | Damage]:
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            continue
        try:
            line.encode()
            values = json.loads(line)
            problem = None if isinstance(values, dict) else "it is not a JSON object"
        except UnicodeError:
            problem = "it is not UTF-8"
        except RecursionError:
            problem = "it is nested too deeply"
        except ValueError as error:
            problem = f"it is not JSON ({getattr(error, 'msg', error)})"
        if problem:
            yield Damage(f"{path}, line {number}: {problem}.")
        elif given := {name: value for name, value in values.items() if value is not None}:
            yield Line(number, given)


def _keys(path: Path) -> list[str]:
    keys: dict[str, Any] = {}
    problem = "it is empty."
    for line in _json_lines(path):
        if isinstance(line, Line):
            keys |= dict.fromkeys(line.values)
        elif problem == "it is empty.":
            problem = f"it needs a JSON object on each line. See{line.message.removeprefix(f'{path},')}"
        if len(keys) > _MOST_KEYS:
            raise Unreadable(f"it has more than {_MOST_KEYS:,} keys.")
    if not keys:
        raise Unreadable(problem)
    return list(keys)
