"""Turns the scalars, media and rewinds of one commit into events, leaving out what is stored already."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from trackhub.plugin import Attempts, Media, RecordId, Row, TrackerRun
from trackhub_tensorboard._store.ledger import Ledger
from trackhub_tensorboard._store.overview import RESERVED, Overview
from trackhub_tensorboard._store.scalar_events import Layout, ScalarEvent

_COMPANIONS = ("caption", "images")

Mark = tuple[float, int, str]


def mark_of(event: Any) -> Mark:
    """What identifies an event, since the format gives it no id."""
    return (
        event.wall_time,
        event.step,
        event.first_tag if type(event) is ScalarEvent else event.summary.value[0].tag,
    )


class EventBatch:
    def __init__(
        self, ledger: Ledger, run: TrackerRun, reached: dict[str, int], survivors: Callable[[], set[Mark]]
    ) -> None:
        """`reached` has the last position per source that this instance has committed.

        `survivors` reads the whole event file, and is called only for one that has gaps.
        """
        self._survivors = survivors
        newest = ledger.attempts[-1]["started"] if ledger.attempts else 0.0
        self._notes: dict[str, Any] = {"attempt": newest, "rewinds": ledger.rewinds}
        self._attempts = Attempts(run, self._notes)
        self.overview = Overview(ledger, run, is_late=self._attempts.is_late)
        self.reached = dict(reached)
        self.rewound: list[tuple[int, float]] = []
        """Each rewind's step and time. Events after that step and before that time are out of date."""
        self._ledger = ledger
        self._run = run
        self._events: list[Any] = []
        self._first: dict[str, int] = {}
        self._layouts: dict[tuple[str, ...], tuple[Layout, list[list[Any]]]] = {}

    def scalars(self, rows: Sequence[Row]) -> None:
        self.overview.begin()
        for row in rows:
            if self._is_wanted(row) and row.values:
                names, step = tuple(row.values), row.step
                if names not in self._layouts:
                    tags = [self._claim(name, "scalar", step) for name in names]
                    self._layouts[names] = Layout(tags), [self._ledger.tags[tag] for tag in tags]
                layout, owners = self._layouts[names]
                self._advance(owners, step)
                self._add(row.id, layout.event(row.time, step, row.values.values()))

    def media(self, media: Media, parts: list[tuple[str, Any]]) -> None:
        if self._is_wanted(media) and parts:
            event = Event(wall_time=media.time, step=media.step)
            for kind, value in parts:
                event.summary.value.append(value)
                tag = event.summary.value[-1].tag = self._claim(media.name, kind, media.step)
                self._advance([self._ledger.tags[tag]], media.step)
            self._add(media.id, event)

    def rewind(self, step: int, time: float) -> None:
        if (logged_before := self._attempts.rewind(step, time)) is None:
            return
        self._ledger.rewinds = self._notes["rewinds"]
        self._events = [event for event in self._events if event.step <= step]
        if beyond := [tag for tag in self._ledger.tags.values() if tag[2] > step]:
            self.rewound.append((step, logged_before))
        if not self._attempts.is_late:
            for tag in beyond:
                tag[2] = step

    @property
    def disturbed_since(self) -> float:
        """The lowest step from which the event file is out of date or out of order."""
        steps = [self._ledger.unsorted_since, *(step for step, _ in self.rewound)]
        return min((step for step in steps if step is not None), default=math.inf)

    def is_current(self, event: Any) -> bool:
        if any(event.step > step and event.wall_time < time for step, time in self.rewound):
            return bool(event.summary.value[0].tag.startswith(RESERVED))
        return True

    def finish(self, folder: Path) -> list[Any]:
        for source, first in self._first.items():
            self._ledger.add_stretch(source, first, self.reached[source])
        return self.overview.finish(folder) + self._events

    def _add(self, record: RecordId, event: Any) -> None:
        is_restored = self._ledger.has_gaps and self._ledger.holds(record)
        if not (is_restored and mark_of(event) in self._survivors()):
            self._ledger.interleaved |= is_restored or self._attempts.is_late
            self._events.append(event)

    def _is_wanted(self, logged: Row | Media) -> bool:
        record, source = logged.id, logged.id.source
        if source not in self._first:
            # This batch extends the stretch of the one before, unless the folder has lost that since.
            before = RecordId(source, self.reached.get(source, record.position))
            self._first[source] = before.position if self._ledger.holds(before) else record.position
        self.reached[source] = record.position
        if self._attempts.is_rewound(logged.step):
            return False
        if not self._ledger.holds(record):
            return True
        # What the attempt's own rewind has removed is no gap.
        return self._ledger.has_gaps and not any(
            started == self._run.started and logged.time < time and logged.step > step
            for started, time, step in self._ledger.rewinds
        )

    def _claim(self, name: str, kind: str, step: int) -> str:
        """Return the tag for a value. TensorBoard allows one kind of value per tag."""
        tag = f"{name} ({kind})" if kind in _COMPANIONS else name
        tag = usual = f"_{tag}" if tag.startswith(RESERVED) else tag
        while (owner := self._ledger.tags.get(tag)) and (owner[0] != name or owner[1] != kind):
            tag = f"{tag} ({kind})"
        if owner is None:
            self._ledger.tags[tag] = [name, kind, step]
            if kind not in _COMPANIONS and tag != name:
                reason = "is reserved" if tag == usual else "is taken by another kind of value"
                self._run.warn(f"The {kind} {name!r} is stored as {tag!r}, because its name {reason}.")
        return tag

    def _advance(self, owners: list[list[Any]], step: int) -> None:
        """Note the step in the ledger's entries for some tags."""
        for owner in owners:
            if step < owner[2]:
                since = self._ledger.unsorted_since
                self._ledger.unsorted_since = step if since is None else min(since, step)
            else:
                owner[2] = step
