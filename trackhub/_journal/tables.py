"""A growing table, put together from the records of `Table(rows, append=True)`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from trackhub._contract.data import RecordId
from trackhub._contract.names import safe_name
from trackhub._journal.folder import RunFolder, source_name
from trackhub._journal.records import Kind
from trackhub._journal.replay import appended_rows, media_in
from trackhub._values.table import Cell
from trackhub._values.tabular import as_table, write_csv


class GrowingTable:
    """The table as the journal has it now. Only one call's rows are in memory at a time."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder = folder
        self._parts: list[tuple[int, int, RecordId, list[str]]] = []
        """The step, attempt, record and columns of each call that no rewind has taken back."""
        first = None
        for attempt, sizes in folder.segments().items():
            if not (identity := folder.identity_as_written(attempt)):
                continue
            first = first or identity
            for record, segment, start, _ in folder.read(sizes, {}, lambda _: None):
                if record.kind is Kind.REWIND:
                    self._parts = [part for part in self._parts if part[0] <= record.step]
                elif record.kind is Kind.MEDIA and record.body.get("name") == name and appended_rows(record):
                    id = RecordId(source_name(identity, segment), start)
                    self._parts.append((record.step, attempt, id, record.body["value"].get("columns", [])))
        stem = safe_name(name, lambda text: re.sub(r"[^A-Za-z0-9_-]", "_", text), max_bytes=150)
        # If the run's first attempts are on another machine, use a new file name, so as not to overwrite their rows.
        since = f".since-{first.started:.0f}" if first and first.started > first.created else ""
        self.filename = f"{stem}{since}.csv"

    @property
    def records(self) -> list[RecordId]:
        return [id for _, _, id, _ in self._parts]

    def write(self, folder: Path) -> Path:
        """Write it as a CSV file. A column that only some calls have is empty for the others."""
        columns = list(dict.fromkeys(["step", *(name for *_, names in self._parts for name in names)]))
        write_csv(folder / self.filename, columns, self._rows(columns))
        return folder / self.filename

    def _rows(self, columns: list[str]) -> Iterator[list[Cell]]:
        for _, attempt, id, _ in self._parts:
            record = self._folder.record(attempt, id)
            if media := record and media_in(id, record, lambda _: None):
                table = as_table(media.value)
                for row in table.rows:
                    cells = dict(zip(table.columns, row, strict=True))
                    yield [cells.get(name) for name in columns]
