"""`trackhub.json`, which says what a run's event file holds. Replacing it is what commits a batch.

Later releases must be able to read it: add fields with defaults, and change none.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from trackhub.plugin import RecordId, merge, write_atomically

LEDGER = "trackhub.json"


class Ledger(Struct):
    id: str
    name: str
    stamp: int
    """Together with `generation`, this names the event file."""
    generation: int = 0
    size: int = 0
    """Bytes of the event file beyond this were never acknowledged, and will come again."""
    highest_step: int = 0
    marks: list[list[int]] = []
    """Offsets in the event file, each with a step that no event before it exceeds."""
    unsorted_since: int | None = None
    """The lowest step that was appended out of order."""
    interleaved: bool = False
    """Whether any event came after newer ones. Otherwise the file's order at a step is the journal's."""
    has_gaps: bool = False
    """Whether the event file has ever lost a part, so that `delivered` names more than it holds."""
    delivered: dict[str, list[list[int]]] = {}
    """Per source, the first and last position of each stretch of records that is stored.

    Unlike a highest position, this lets a sync restore the start of a folder that was deleted during training.
    """
    tags: dict[str, list[Any]] = {}
    """Per TensorBoard tag: the name as logged, the kind of value, and a step that no value exceeds."""
    rewinds: list[list[float]] = []
    """For each rewind: when its attempt started, its time and its step."""
    attempts: list[dict[str, Any]] = []
    """Oldest first. Attempts are kept apart, so that one that is synced late overwrites nothing newer."""
    inputs: list[list[Any]] = []
    """The name, digest, type and URI of each input."""
    notes: int = 0
    announced: dict[str, str] = {}
    """A fingerprint of the hparams and of the status that were first written to the event file."""

    @classmethod
    def load(cls, folder: Path) -> Ledger | None:
        try:
            stored = json.loads((folder / LEDGER).read_bytes())
            return cls(**{name: stored[name] for name in cls.__struct_fields__ if name in stored})
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def save(self, folder: Path) -> None:
        write_atomically(folder / LEDGER, json.dumps(asdict(self)).encode())

    def holds(self, record: RecordId) -> bool:
        return any(first <= record.position <= last for first, last in self.delivered.get(record.source, ()))

    def add_stretch(self, source: str, first: int, last: int) -> None:
        apart = []
        for low, high in self.delivered.get(source, ()):
            if low <= last and first <= high:
                first, last = min(first, low), max(last, high)
            else:
                apart.append([low, high])
        self.delivered[source] = sorted([*apart, [first, last]])

    @property
    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for attempt in self.attempts:
            params = merge(params, attempt["params"])
        return params

    @property
    def summary(self) -> dict[str, float | str]:
        return {name: value for attempt in self.attempts for name, (value, _) in attempt["summary"].items()}

    @property
    def note(self) -> str:
        return next((each["note"] for each in reversed(self.attempts) if "note" in each), "")

    @property
    def status(self) -> Any:
        return self.attempts[-1]["status"] if self.attempts else "running"
