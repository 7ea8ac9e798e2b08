"""A tracker that appends each run's scalars to `csv-runs/<id>/scalars.csv`, with the rest in `run.json`.

Files have no transactions, so `run.json` is written last and says how much of the CSV file counts.
"""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from trackhub import hookimpl
from trackhub.plugin import Batch, Destination, NameMap, ReadBack, RunInfo, locked, write_atomically


class CsvTracker:
    def __init__(self, *, folder: str = "csv-runs") -> None:
        self._folder = Path(folder).absolute()

    @hookimpl
    def on_configure(self) -> Destination:
        return Destination(location=str(self._folder), options={"folder": str(self._folder)})

    @hookimpl
    def on_open(self, run: RunInfo) -> None:
        (self._folder / run.id).mkdir(parents=True, exist_ok=True)
        self._safe_name = NameMap(run, _plain)

    @hookimpl
    def on_read_bookmark(self, run: RunInfo) -> str | None:
        bookmark: str | None = self._facts(run)["bookmark"]
        return bookmark

    @hookimpl
    def on_batch(self, run: RunInfo, batch: Batch) -> None:
        folder = self._folder / run.id
        with locked(folder / "lock"):  # Two machines can deliver two attempts at once.
            facts = self._facts(run)
            with (folder / "scalars.csv").open("a", encoding="utf-8", newline="") as file:
                file.truncate(facts["size"])  # A crash can leave lines behind that are about to come again.
                writer = csv.writer(file)
                if not facts["size"]:
                    writer.writerow(["step", "time", "name", "value"])
                for row in batch.rows:
                    for name, value in row.values.items():
                        writer.writerow([row.step, row.time, self._safe_name(name), value])
            facts["params"] |= batch.params
            facts["summary"] |= batch.summary
            facts["status"] = batch.status or facts["status"]
            facts |= {"size": (folder / "scalars.csv").stat().st_size, "bookmark": batch.bookmark}
            write_atomically(folder / "run.json", json.dumps(facts).encode())

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        if not (facts := self._facts(run))["size"]:
            return None
        text = (self._folder / run.id / "scalars.csv").read_bytes()[: facts["size"]].decode()
        lines = list(csv.DictReader(io.StringIO(text, newline="")))
        series: dict[str, list[tuple[int, float]]] = {}
        original = NameMap(run, _plain).original
        for line in lines:
            series.setdefault(original(line["name"]), []).append((int(line["step"]), float(line["value"])))
        return ReadBack(
            series=series,
            latest_time=max((float(line["time"]) for line in lines), default=None),
            params=facts["params"],
            summary=facts["summary"],
            status=facts["status"],
            kinds=frozenset({"scalars", "params", "summary", "status"}),
            limits=frozenset({"no-rewind"}),
        )

    def _facts(self, run: RunInfo) -> dict[str, Any]:
        path = self._folder / run.id / "run.json"
        empty: dict[str, Any] = {"params": {}, "summary": {}, "status": None, "size": 0, "bookmark": None}
        return json.loads(path.read_bytes()) if path.exists() else empty


def _plain(name: str) -> str:
    """Make a name one line long, and such that no spreadsheet takes it for a formula."""
    return re.sub(r"^[\s=+@-]|[\r\n]", "_", name)
