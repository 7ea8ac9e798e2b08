"""The CSV file that a chart on W&B's page exports: the x axis, and then `<run> - <series>` for each of its lines."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from trackhub._importing.sheets import STEP_COLUMNS, Line, column_called
from trackhub.sources import Damage, LeftOut

_COLUMN = re.compile(r"(?P<run>.+) - (?P<series>.+?)(?P<bound>__MIN|__MAX)?", re.IGNORECASE)

_Row = Line | Damage | LeftOut


def runs_in_export(
    path: Path, names: list[str], lines: Callable[[], Iterable[_Row]]
) -> dict[str, tuple[list[str], list[_Row]]]:
    """Return each run's columns and lines, or {} if this is no export. Exports are sampled, so they fit in memory."""
    columns = {name: match for name in names if (match := _COLUMN.fullmatch(name))}
    others = [name for name in names if name not in columns]
    is_export = path.name.startswith("wandb_export") or any(each["bound"] for each in columns.values())
    if not (is_export and others):
        return {}
    axis, runs = column_called(others, *STEP_COLUMNS) or others[0], dict[str, tuple[list[str], list[_Row]]]()
    for column in columns.values():
        if not column["bound"]:
            runs.setdefault(column["run"], ([axis], []))[0].append(column["series"])
    if not runs:
        return {}
    # Damage and cells that belong to no run are reported with the first run.
    _, first_run = next(iter(runs.values()))
    for line in lines():
        if not isinstance(line, Line):
            first_run.append(line)
            continue
        by_run: dict[str, dict[str, float | str]] = {}
        for name, value in line.values.items():
            if not (found := columns.get(name)):
                if name != axis:
                    first_run.append(LeftOut("cells of a chart's export that belong to no run"))
            elif not found["bound"]:
                by_run.setdefault(found["run"], {})[found["series"]] = value
            elif repr(value) != repr(line.values.get(name.removesuffix(found["bound"]))):
                first_run.append(LeftOut("minima and maxima around a chart's lines"))
        at = {axis: line.values[axis]} if axis in line.values else {}
        for run, values in by_run.items():
            runs[run][1].append(Line(line.number, values | at))
    return runs
