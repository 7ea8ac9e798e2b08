"""What a run's folder holds, for `trackhub verify`."""

from __future__ import annotations

from pathlib import Path

from trackhub import Table
from trackhub.plugin import ReadBack, as_markdown, flatten
from trackhub_tensorboard._store import documents
from trackhub_tensorboard._store.artifacts import artifact_digests
from trackhub_tensorboard._store.event_file import EventFile
from trackhub_tensorboard._store.ledger import Ledger
from trackhub_tensorboard._store.media import is_whole
from trackhub_tensorboard._store.tables import table_digests


def read_back(folder: Path) -> ReadBack | None:
    ledger = Ledger.load(folder)
    if ledger is None:
        return None
    series: dict[str, list[tuple[int, float]]] = {}
    media: list[tuple[str, int]] = []
    numbers: dict[str, float] = {}
    note, latest_time = "", 0.0
    file = EventFile(folder, ledger)
    # After a kill, the file can end in events that the ledger lacks. TensorBoard shows those too.
    ledger.size = file.path.stat().st_size if file.path.exists() else 0
    for event in file.events():
        for value in event.summary.value:
            name, kind, _ = ledger.tags.get(value.tag, ("", "", 0))
            if kind == "scalar":
                series.setdefault(name, []).append((event.step, value.simple_value))
                latest_time = max(latest_time, event.wall_time)
            elif kind in ("image", "audio", "histogram", "text") and is_whole(value, folder):
                media.append((name, event.step))
            elif value.tag.startswith("~summary/"):
                numbers[value.tag.removeprefix("~summary/")] = value.simple_value
            elif value.tag == "_run/summary":
                note = value.tensor.string_val[0].decode()
    digests = artifact_digests(folder)
    newest = ledger.attempts[-1] if ledger.attempts else {}
    return ReadBack(
        series=series,
        latest_time=latest_time or None,
        params=flatten(ledger.params),
        status=ledger.status,
        summary=_summary(ledger, numbers, note),
        media=media,
        tables=table_digests(folder),
        artifacts={key: each[-1] for key, each in digests.items() if each[-1]},
        versions={name: list(filter(None, each)) for (name, slot), each in digests.items() if not slot},
        limits=frozenset({"float32", "last-per-step"}),
        name=newest.get("name"),
        tags=newest.get("tags"),
        note=ledger.note,
        inputs=[(name, digest) for name, digest, *_ in ledger.inputs],
        **documents.read_back(folder),
    )


def _summary(ledger: Ledger, numbers: dict[str, float], note: str) -> dict[str, float | str]:
    """A string cannot be parsed back from the Markdown table, so it counts if the table has its row."""
    rows = set(note.split("\n"))
    summary: dict[str, float | str] = {}
    for name, value in ledger.summary.items():
        if not isinstance(value, str):
            if name in numbers:
                summary[name] = numbers[name]
        elif as_markdown(Table([[name, value]], columns=["name", "value"])).split("\n")[-1] in rows:
            summary[name] = value
    return summary
