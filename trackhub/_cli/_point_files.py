"""Points as Parquet or CSV, a row for each. Memory does not grow with their number."""

from __future__ import annotations

import csv
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trackhub._cli._run_export import iso_time
from trackhub._journal.records import Record
from trackhub._reading.listing import ListedRun
from trackhub._values.tabular import csv_cell

_COLUMNS = ("run", "name", "step", "time", "value")
_ROW_GROUP = 100_000
_END_OF_9999 = 253_402_300_800


def write_csv(path: Path, runs: Sequence[ListedRun]) -> None:
    as_text = functools.cache(csv_cell)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for id, row in _rows(runs):
            time = iso_time(row.time, "microseconds")
            writer.writerows(
                (id, as_text(name), row.step, time, float(value)) for name, value in row.body.items()
            )


def write_parquet(path: Path, runs: Sequence[ListedRun]) -> None:
    import pyarrow
    import pyarrow.parquet

    types = [
        pyarrow.string(),
        pyarrow.string(),
        pyarrow.int64(),
        pyarrow.timestamp("us", "UTC"),
        pyarrow.float64(),
    ]
    schema = pyarrow.schema(zip(_COLUMNS, types, strict=True))
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for columns in _row_groups(runs):
            writer.write_batch(pyarrow.record_batch(columns, schema=schema))


def _rows(runs: Sequence[ListedRun]) -> Iterator[tuple[str, Record]]:
    return ((run.outline.identity.id, row) for run in runs for row in run.outline.rows(run.folder))


def _row_groups(runs: Sequence[ListedRun]) -> Iterator[list[list[Any]]]:
    columns: list[list[Any]] = [[] for _ in _COLUMNS]
    ids, names, steps, times, values = columns
    for id, row in _rows(runs):
        count = len(row.body)
        ids += [id] * count
        names += row.body
        steps += [row.step] * count
        # An imported run can have any number for a time.
        times += [round(row.time * 1e6) if 0 <= row.time < _END_OF_9999 else None] * count
        values += map(float, row.body.values())
        if len(values) >= _ROW_GROUP:
            yield columns
            ids, names, steps, times, values = columns = [[] for _ in _COLUMNS]
    if values:
        yield columns
