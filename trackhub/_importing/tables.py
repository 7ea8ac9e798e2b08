"""Reading a table that the user has named as a run. Its format is detected from its content, not its suffix."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trackhub._base.messages import suggest
from trackhub._importing import dates
from trackhub._importing.cells import Ambiguous
from trackhub._importing.chart_export import runs_in_export
from trackhub._importing.json_tables import DOWNLOAD_COLUMNS, json_keys, json_lines, list_lines
from trackhub._importing.sheets import STEP_COLUMNS, Line, Sheet, Unreadable, column_called
from trackhub._values.scalars import whole_number
from trackhub.sources import Damage, FoundRun, Item, LeftOut, Values

Lines = Iterable[Line | Damage | LeftOut]

_TIMES = ("timestamp", "_timestamp", "wall_time", "wall time", "time", "datetime", "date")
# JSON is looked for on any line, since JSON Lines may begin with a remark. A CSV cell would double the quote.
_JSON = re.compile(r'^[ \t]*(?:(?P<list>\[\s*(?:\{|(?P<point>\[)))|\{\s*"(?!"))', re.MULTILINE)
_DOWNLOAD_NAME = re.compile(r"run[-_].*?-tag-(.+)")


class _Table(NamedTuple):
    path: Path
    format: str
    names: list[str]
    lines: Callable[[], Lines]

    def rows(self) -> Iterator[dict[str, Any]]:
        return (line.values for line in self.lines() if isinstance(line, Line))


def find(path: Path, step: str | None) -> Iterator[FoundRun]:
    table = _opened(path)
    if step and not column_called(table.names, step):
        raise Unreadable(f"it has no column {step!r}. {suggest(step, table.names)}")
    # Also compute the key of the first release, which knew only these step columns and never split an export.
    former_axis = column_called(table.names, *([step] if step else ["step", "epoch"]))
    former_keys = [key_of("table", former_axis, first_values(table.lines()))]
    if not (runs := runs_in_export(path, table.names, table.lines)):
        yield msgspec.structs.replace(_run(table, step), former_keys=former_keys)
    for name, (columns, lines) in runs.items():
        part = _Table(path, "W&B chart", columns, partial(iter, lines))
        run = _run(part, step or (columns[0] if _counter_columns(part, columns[:1]) else None))
        yield msgspec.structs.replace(run, key=f"{run.key}:{name}", former_keys=former_keys, name=name)


def _opened(path: Path) -> _Table:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        beginning = _JSON.search(file.read(4096))
    if beginning and beginning["list"]:
        lines = list_lines(path)
        format = "TensorBoard chart" if beginning["point"] else "JSON"
        return _Table(path, format, json_keys(path, lines), partial(iter, lines))
    if beginning:
        return _Table(path, "JSON Lines", json_keys(path, json_lines(path)), partial(json_lines, path))
    sheet = Sheet(path)
    return _Table(path, "table", [name for name in sheet.names if name], sheet.lines)


def _run(table: _Table, step: str | None) -> FoundRun:
    path, first = table.path, first_values(table.lines())
    axis = column_called(table.names, step or "step") or _usual_axis(table)
    clock, day_first, remarks = _clock(table, first)
    if not axis:
        remarks.append(_row_numbers_remark(table))
    is_download = {name.lower() for name in table.names}.issuperset(DOWNLOAD_COLUMNS)
    tag = _DOWNLOAD_NAME.fullmatch(path.stem) if is_download else None

    def read() -> Iterator[Item]:
        for item in rows(path, table.lines(), axis, clock, day_first=day_first):
            if tag and isinstance(item, Values) and "value" in item.values:
                named = {tag[1] if name == "value" else name: each for name, each in item.values.items()}
                item = Values(item.step, item.time, named)
            yield item

    return FoundRun(
        key=key_of("table", axis, first),
        read=read,
        format=table.format,
        origin=path,
        name=path.stem,
        has_times=bool(clock),
        remarks=remarks,
    )


def _clock(table: _Table, first: dict[str, Any]) -> tuple[str | None, bool, list[str]]:
    """Return the time column, whether its dates begin with the day, and any remarks for the report."""
    clock = column_called([name for name in first if dates.seconds(first[name])], *_TIMES)
    if clock and not isinstance(first[clock], str):
        return clock, False, []
    # Remark only on a column that was meant as a date. A number under `time` is a duration.
    meant = [name for name in first if isinstance(first[name], str) or name.lower() in ("timestamp", "date")]
    if not (text := clock or column_called(meant, *_TIMES)):
        return clock, False, []
    problem = f"{first[text]!r:.40} under {text!r} is no date"
    if clock:
        try:
            return clock, dates.is_day_first(row.get(clock) for row in table.rows()), []
        except Ambiguous as doubt:
            problem = f"In {str(doubt)!r:.40} under {clock!r}, either of the first two numbers may be the day"
    return (
        None,
        False,
        [f"{problem}, so the file's own time stands in. Dates such as 2026-12-31 23:59 are read."],
    )


def _usual_axis(table: _Table) -> str | None:
    """Pick a step column. One that falls, as `iteration` may at each epoch, is used only if there is no `epoch`."""
    usual = [name for each in STEP_COLUMNS if (name := column_called(table.names, each))]
    epoch = column_called(usual, "epoch")
    counters = _counter_columns(table, usual[: usual.index(epoch)] if epoch else usual)
    rising = (name for name, counter in counters.items() if not counter.falls)
    return next(rising, epoch or next(iter(counters), None))


def _row_numbers_remark(table: _Table) -> str:
    counters = _counter_columns(table, table.names)
    likely = [name for name, each in counters.items() if not each.falls and not dates.seconds(each.last)]
    advice = (
        f"If {likely[0]!r} has the steps, give --step {likely[0]!r}." if likely else "Name one with --step."
    )
    return f"It has no known step column, so the rows' numbers stand in. {advice}"


class _Counter(NamedTuple):
    first: int
    last: int
    falls: bool = False
    rows: int = 1


def _counter_columns(table: _Table, names: list[str]) -> dict[str, _Counter]:
    """Find those of the columns that count something: they have whole numbers, which change from row to row."""
    found: dict[str, _Counter | None] = dict.fromkeys(names)
    for row in table.rows() if names else ():
        for name in found.keys() & row.keys():
            if (value := whole_number(row[name])) is None:
                del found[name]
            elif before := found[name]:
                found[name] = _Counter(
                    before.first, value, before.falls or value < before.last, before.rows + 1
                )
            else:
                found[name] = _Counter(value, value)
    return {
        name: each
        for name, each in found.items()
        if each and (each.rows == 1 or each.falls or each.last > each.first)
    }


def first_values(lines: Lines) -> dict[str, Any]:
    return next((line.values for line in lines if isinstance(line, Line)), {})


def key_of(kind: str, *beginning: Any) -> str:
    """Make a key from a run's first values. They are rounded, since a spreadsheet may round them or write 1.0 as 1."""
    text = json.dumps(beginning, sort_keys=True, default=str)
    loose = json.loads(text, parse_int=_rounded, parse_float=_rounded)
    return f"{kind}:{hashlib.sha256(ascii(loose).encode()).hexdigest()}"


def _rounded(number: str) -> str:
    return f"{float(number):.12g}"


def rows(
    path: Path, lines: Lines, axis: str | None, clock: str | None = None, *, day_first: bool = False
) -> Iterator[Item]:
    time, count = path.stat().st_mtime, 0
    for line in lines:
        if not isinstance(line, Line):
            yield line
            continue
        values, count = dict(line.values), count + 1
        given = values.pop(axis, None) if axis else count
        if clock and clock in values:
            if not (own := dates.seconds(date := values.pop(clock), day_first=day_first)):
                yield Damage(f"{path}, line {line.number}: {date!r:.40} under {clock!r} is no time.")
            time = own or time
        if given is None:
            yield Damage(f"{path}, line {line.number}: it has no {axis}, and is left out.")
        elif (step := whole_number(given)) is None:
            yield Damage(
                f"{path}, line {line.number}: the {axis} {given!r:.40} is not a whole number from 0 up. "
                "Name another column with --step."
            )
        else:
            yield Values(step, time, values)
