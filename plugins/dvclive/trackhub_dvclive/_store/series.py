"""Scalars, in the TSV files of `Live.log_metric(timestamp=True)`.

Rows are appended here in bulk, because the SDK opens the file for each value and cannot take its time.
"""

from __future__ import annotations

import bisect
import math
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trackhub.plugin import Attempts, Positions, Row, RunInfo, safe_name
from trackhub_dvclive._format import series as tsv_format
from trackhub_dvclive._store.ledger import Contents, Ledger, Series
from trackhub_dvclive._store.paths import Paths

Point = tuple[int, int, float]  # milliseconds, step, value
_MOST_WAITING = 50_000
"""Points take 100 bytes each in memory, and a backlog brings several hundred thousand between two flushes."""


class SeriesWriter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._series = ledger.contents["series"]
        self._paths = Paths(each["stored"] for each in self._series.values())
        self._waiting: dict[str, list[Point]] = defaultdict(list)
        # A copy, since the ledger may be committed while points are still waiting.
        self._positions = dict(ledger.contents["positions"])

    @property
    def is_full(self) -> bool:
        # A flush opens and syncs the file of each name, so with many names more points must wait.
        return sum(map(len, self._waiting.values())) >= max(_MOST_WAITING, 100 * len(self._waiting))

    def add(self, rows: Sequence[Row], attempts: Attempts) -> None:
        positions, waiting, is_late = Positions(self._positions), self._waiting, attempts.is_late
        for row in rows:
            if positions.add(row) and not (is_late and attempts.is_rewound(row.step)):
                milliseconds, step = int(row.time * 1000), row.step
                for name, value in row.values.items():
                    waiting[name].append((milliseconds, step, value))

    def write(self, run: RunInfo) -> dict[str, list[Point]]:
        """Append the waiting points and return them by file. They count once the ledger is committed."""
        if new := [name for name in self._waiting if name not in self._series]:
            for name in new:
                stored = self._paths.for_series(run, name)
                self._series[name] = Series(stored=stored, size=0, ordered=True, latest=None)
            # The ledger names new files before they exist, so that a crash leaves none that it does not know.
            self._ledger.commit()
        written = {}
        for name, points in self._waiting.items():
            # The path is a string, since making a `Path` takes longer than appending a row.
            path = f"{self._ledger.folder}/{_file(self._series[name])}"
            _append(path, self._series[name], points)
            self._ledger.unsynced.add(path)
            written[path] = points
        self._waiting.clear()
        self._ledger.contents["positions"] = dict(self._positions)
        return written

    def trim(self, step: int, logged_before: float) -> None:
        for series in self._series.values():
            if series["latest"] and series["latest"][0] > step:
                path = tsv(self._ledger.folder, series)
                if series["ordered"] and logged_before == math.inf:
                    if not _cut(path, series, step):
                        _rewrite(path, series, [])
                    continue
                points = read(path, series["size"])
                _rewrite(path, series, (p for p in points if p[1] <= step or p[0] > logged_before * 1000))

    def adopt(self, files: Iterable[str]) -> None:
        """Go on with the series that DVCLive wrote by itself."""
        for file in files:
            if file.startswith("plots/metrics/"):
                name = file.removeprefix("plots/metrics/").removesuffix(".tsv")
                series = self._series[name] = Series(stored=name, size=0, ordered=True, latest=None)
                path = tsv(self._ledger.folder, series)
                _rewrite(path, series, read(path))


def tsv(folder: Path, series: Series) -> Path:
    return folder / _file(series)


def _file(series: Series) -> str:
    return f"plots/metrics/{series['stored']}.tsv"


def column(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula. The length stays, since the ledger counts bytes."""
    return re.sub(r"^[=+@-]", "_", name)


def summary_key(contents: Contents, name: str) -> str:
    """Return a summary value's name in metrics.json."""
    if name in contents["series"]:
        return contents["series"][name]["stored"]
    return safe_name(name, lambda name: f"{name}_") if name == "step" else name


def read(path: Path, size: float = math.inf) -> Iterator[Point]:
    """Yield the points in a file's first `size` bytes."""
    found = tsv_format.points(path, path.stem, size)
    return (_point(each) for each in found if isinstance(each, tsv_format.Point))


def _point(point: tsv_format.Point) -> Point:
    # DVCLive by itself also writes strings, and rows without a time.
    value = math.nan if isinstance(point.value, str) else point.value
    return round((point.time or 0) * 1000), point.step, value


def _append(path: str, series: Series, points: list[Point]) -> None:
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab") as writer:
        if writer.tell() > series["size"]:
            writer.truncate(series["size"])
            writer.seek(series["size"])
        head = "" if writer.tell() else header(series)
        writer.write((head + "".join(_lines(series, points))).encode())
        series["size"] = writer.tell()


def _cut(path: Path, series: Series, step: int) -> bool:
    """Drop the rows after `step` from an ordered file without reading it, unless none would be left."""
    if not path.exists() or not path.stat().st_size:
        return False
    with path.open("rb") as reader, mmap.mmap(reader.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def point_at(offset: int) -> Point:
            line = data[data.rfind(b"\n", 0, offset) + 1 : data.find(b"\n", offset)]
            return _point(tsv_format.decode(line.decode().rstrip(), "", [], 0))

        first, end = data.find(b"\n") + 1, data.rfind(b"\n", 0, series["size"]) + 1
        size = bisect.bisect_right(range(end), step, first, key=lambda offset: point_at(offset)[1])
        if size <= first:
            return False
        latest = point_at(size - 1)
    os.truncate(path, size)
    series["size"], series["latest"] = size, list(latest[1:])
    return True


def _rewrite(path: Path, series: Series, points: Iterable[Point]) -> None:
    series["ordered"], series["latest"] = True, None
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft.tmp")
    with draft.open("w", encoding="utf-8", newline="") as writer:
        writer.write(header(series))
        writer.writelines(_lines(series, points))
        writer.flush()
        os.fsync(writer.fileno())
    if series["latest"] is None:
        # `dvc plots` cannot draw a file that has no rows.
        draft.unlink()
        path.unlink(missing_ok=True)
        series["size"] = 0
    else:
        os.replace(draft, path)
        series["size"] = path.stat().st_size


def header(series: Series) -> str:
    return f"timestamp\tstep\t{column(series['stored'].rpartition('/')[2])}{os.linesep}"


def _lines(series: Series, points: Iterable[Point]) -> Iterator[str]:
    """Yield the rows for `points`, and note the latest value on the way."""
    (highest, latest), end = series["latest"] or (-math.inf, None), os.linesep
    for milliseconds, step, value in points:
        if step >= highest:
            highest, latest = step, value
        else:
            series["ordered"] = False
        yield f"{milliseconds}\t{step}\t{value!r}{end}"
    if latest is not None:
        series["latest"] = [highest, latest]
