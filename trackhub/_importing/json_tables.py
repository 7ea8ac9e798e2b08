"""Reading JSON Lines, a list of objects, and the list that TensorBoard's page downloads, as the lines of a table."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trackhub._importing.sheets import Line, Unreadable, lines_of
from trackhub.sources import Damage

_MOST_KEYS = 10_000
_MOST_LIST_BYTES = 100_000_000
DOWNLOAD_COLUMNS = ["wall time", "step", "value"]
"""As in TensorBoard's CSV download."""


def list_lines(path: Path) -> list[Line | Damage]:
    if path.stat().st_size > _MOST_LIST_BYTES:
        raise Unreadable(f"it is larger than {_MOST_LIST_BYTES // 10**6} MB.")
    try:
        points = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not JSON ({error}).") from None
    lines: list[Line | Damage] = []
    for number, point in enumerate(points, 1):
        if isinstance(point, dict):
            lines.append(_line(number, point))
        elif isinstance(point, list) and len(point) == len(DOWNLOAD_COLUMNS):
            # JavaScript has no JSON for these numbers, so they come as text.
            cells = (float(each) if each in ("NaN", "Infinity", "-Infinity") else each for each in point)
            lines.append(_line(number, dict(zip(DOWNLOAD_COLUMNS, cells, strict=True))))
        else:
            lines.append(Damage(f"{path}: item {number} is neither an object nor [time, step, value]."))
    return lines


def _line(number: int, values: dict[str, Any]) -> Line:
    return Line(number, {name: value for name, value in values.items() if value is not None})


def json_lines(path: Path) -> Iterator[Line | Damage]:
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
        elif (given := _line(number, values)).values:
            yield given


def json_keys(path: Path, lines: Iterable[Line | Damage]) -> list[str]:
    keys: dict[str, Any] = {}
    problem = "it is empty."
    for line in lines:
        if isinstance(line, Line):
            keys |= dict.fromkeys(line.values)
        elif problem == "it is empty.":
            problem = f"it needs a JSON object on each line. See{line.message.removeprefix(f'{path},')}"
        if len(keys) > _MOST_KEYS:
            raise Unreadable(f"it has more than {_MOST_KEYS:,} keys.")
    if not keys:
        raise Unreadable(problem)
    return list(keys)
