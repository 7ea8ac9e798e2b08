"""What a run's folder holds, for `trackhub verify`."""

from __future__ import annotations

from pathlib import Path

from trackhub.plugin import ReadBack, flatten
from trackhub_tensorboard._artifacts import artifact_digests
from trackhub_tensorboard._event_file import EventFile
from trackhub_tensorboard._ledger import Ledger


def read_back(folder: Path) -> ReadBack | None:
    ledger = Ledger.load(folder)
    if ledger is None:
        return None
    names = {tag: name for tag, (name, kind, _) in ledger.tags.items() if kind == "scalar"}
    series: dict[str, list[tuple[int, float]]] = {}
    for event in EventFile(folder, ledger).events():
        for value in event.summary.value:
            if value.tag in names:
                series.setdefault(names[value.tag], []).append((event.step, value.simple_value))
    return ReadBack(
        series=series,
        params=flatten(ledger.params),
        status=ledger.status,
        artifacts=artifact_digests(folder),
        limits=frozenset({"float32", "last-per-step"}),
    )
