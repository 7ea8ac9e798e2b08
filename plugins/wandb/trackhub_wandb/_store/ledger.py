"""What a W&B run holds of a trackhub run, written into the W&B run itself.

A mark says how far one sequence of records, called a lane, has come. Each process that logs has a lane for
its rows. The run's summary holds a ledger of marks. W&B sends the summary ahead
of the rows, so a row's mark enters the ledger only after the row was seen stored. Until then each new row
repeats the mark. The ledger and the last row together are exact, and neither grows with the number of steps.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from trackhub.plugin import Status
from trackhub_wandb._format.names import LEDGER, RECEIPT


class Mark(NamedTuple):
    position: int
    step: int
    """The highest step so far."""
    time: float
    """When that step was reached."""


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
    return msgspec.json.decode(text or "{}", type=Marks)


@dataclass
class Ledger:
    rows: Marks = field(default_factory=dict)
    started: float = 0.0
    """When the newest attempt started. The status is that attempt's."""
    status: Status | None = None
    writer: float = 0.0
    """When the attempt started that wrote this, which may be a late one."""
    console: dict[str, int] = field(default_factory=dict)
    """How many bytes of each attempt's output the Logs tab has, by the attempt's start."""
    errors: list[float] = field(default_factory=list)
    """The starts of the attempts whose traceback the Logs tab has."""

    @classmethod
    def decode(cls, text: str | None) -> Ledger:
        ledger = msgspec.json.decode(text or "{}", type=cls)
        ledger.writer = ledger.writer or ledger.started  # Format 1 lacks it.
        return ledger


class Receipt(NamedTuple):
    """A note in the summary, after a batch of rows. A store that shows it has been sent what went before."""

    opening: str = ""
    number: int = 0
    next_step: int = 0
    """W&B's `_step` for the next row."""
    time: float = 0.0

    @classmethod
    def decode(cls, text: str | None) -> Receipt:
        with contextlib.suppress(msgspec.DecodeError):  # Release 0.1.0 stored only a token.
            return msgspec.json.decode(text or "[]", type=cls)
        return cls()


class Labels(NamedTuple):
    name: str | None
    tags: list[str]
    notes: str | None


@dataclass
class StoredRun:
    """What the run files of an offline run, or the server of an online one, held when last asked."""

    last_row: Marks = field(default_factory=dict)
    next_step: int = 0
    """Online only: the `_step` after the last row's."""
    summary: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    labels: Labels = field(default_factory=lambda: Labels(None, [], None))
    exists: bool = False

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger.decode(self.summary.get(LEDGER))

    @property
    def receipt(self) -> Receipt:
        return Receipt.decode(self.summary.get(RECEIPT))

    @property
    def rows(self) -> Marks:
        return furthest(self.ledger.rows, self.last_row)
