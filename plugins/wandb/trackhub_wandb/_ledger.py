"""What a W&B run holds of a trackhub run, written into the W&B run itself.

A mark says how far one lane of records has come. Each process that logs has a lane for its rows, and some
for its artifacts. The summary holds a ledger of marks. But W&B sends the summary ahead of the rows, so a
row's mark enters the ledger only after the row was seen stored, and until then each new row repeats it.
The ledger and the last row together are therefore exact, and neither grows with the number of steps.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from trackhub.plugin import Status


class Mark(NamedTuple):
    position: int
    step: int
    """For rows: the highest so far."""
    time: float
    """For rows: when that step was reached. For artifacts: when their attempt started."""


Marks = dict[str, Mark]


def furthest(*many: Mapping[str, Mark]) -> Marks:
    result: Marks = {}
    for marks in many:
        result.update({lane: max(mark, result.get(lane, mark)) for lane, mark in marks.items()})
    return result


def encode(value: object) -> str:
    # A string, since W&B would make a column of every key of a dict.
    return json.dumps(value, separators=(",", ":"))


def decode_marks(text: str | None) -> Marks:
    return _marks(json.loads(text or "{}"))


def _marks(plain: Mapping[str, list[Any]]) -> Marks:
    return {lane: Mark(*mark[:3]) for lane, mark in plain.items()}


@dataclass
class Ledger:
    rows: Marks = field(default_factory=dict)
    artifacts: Marks = field(default_factory=dict)
    started: float = 0.0
    """When the newest attempt started. The status is that attempt's."""
    status: Status | None = None

    @classmethod
    def decode(cls, text: str | None) -> Ledger:
        if not text:
            return cls()
        plain = json.loads(text)
        return cls(_marks(plain["rows"]), _marks(plain["artifacts"]), plain["started"], plain["status"])


@dataclass
class Held:
    """A look at what is stored."""

    ledger: Ledger = field(default_factory=Ledger)
    last_row: Marks = field(default_factory=dict)
    row_count: int = 0
    receipt: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    exists: bool = False
    running: bool = False

    @property
    def rows(self) -> Marks:
        return furthest(self.ledger.rows, self.last_row)


class Store(Protocol):
    """The run files of an offline run, or the server of an online one."""

    def look(self) -> Held: ...

    def summary(self) -> dict[str, Any]: ...

    def missing(self, files: set[str]) -> set[str]:
        """Return those of the run's media files that are not stored yet."""
