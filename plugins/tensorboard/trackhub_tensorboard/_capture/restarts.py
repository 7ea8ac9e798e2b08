"""Notices that a live script has gone back to earlier steps.

The rule is that of an import: a rewind holds for all series, so it must hide nothing that the new session neither
replaces nor has passed again. An import can look ahead. Here the rewind waits until that is known, and what the
session has logged by then is logged again after it.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trackhub.sources import Item, Restart, Values
from trackhub_tensorboard._capture.files import Tail

_KEPT_STEPS = 1000
_MOST_HELD_BYTES = 50_000_000
_BYTES_PER_EVENT = 400

Key = tuple[Path, str]
"""A series: its writer's folder and its tag."""


class Steps:
    """The steps at which one series has values. Only the newest are kept."""

    def __init__(self) -> None:
        self.newest = array("q")
        self.top = -1
        self._forgotten = -1

    def add(self, step: int) -> None:
        self.newest.append(step)
        if step > self.top:
            self.top = step
        if len(self.newest) > 2 * _KEPT_STEPS:
            self._forgotten = max(self._forgotten, *self.newest[:_KEPT_STEPS])
            del self.newest[:_KEPT_STEPS]

    def may_lie_between(self, low: int, high: int) -> bool:
        return low + 1 < high and (low < self._forgotten or any(low < step < high for step in self.newest))

    def rewind(self, step: int) -> None:
        self.newest = array("q", (each for each in self.newest if each <= step))
        self._forgotten = min(self._forgotten, step)
        self.top = max(self._forgotten, max(self.newest, default=-1))


class Past:
    """The steps of a run's series, by folder and tag."""

    def __init__(self) -> None:
        self.folders: dict[Path, dict[str, Steps]] = {}

    def read(self, files: Iterable[Path], event_class: Any) -> None:
        """Learn the folders that are not known yet."""
        for path in [each for each in files if each.parent not in self.folders]:
            series = self.folders.setdefault(path.parent, {})
            for event in Tail(path, event_class).new_events():
                note(series, event)

    def series(self) -> Iterable[tuple[Key, Steps]]:
        return (((folder, tag), each) for folder, tags in self.folders.items() for tag, each in tags.items())


def note(series: dict[str, Steps], event: Any) -> None:
    for value in event.summary.value:
        if steps := series.get(tag := value.tag):
            steps.add(event.step)
        elif not tag.startswith("_hparams_/"):
            series.setdefault(tag, Steps()).add(event.step)


class Session:
    """What is written from the moment that a folder is opened again."""

    def __init__(self, past: Past) -> None:
        self.is_open = any(past.folders.values())
        """Whether a rewind can still come."""
        self._past = past
        self._starts: dict[Key, int] = {}
        self._reaches: dict[Key, int] = {}
        """The last step of each series that went back."""
        self._held: list[tuple[Path, Any, list[Item]]] = []
        self._held_bytes = self._next_look = 0

    def before(self, folder: Path, event: Any, items: list[Item]) -> list[Item]:
        """Return what must be added before an event's items: a restart, if it is due."""
        series = self._past.folders[folder]
        if event.session_log.status == event.session_log.START:
            # The writer has a purge_step.
            for tag, steps in series.items():
                self._starts[folder, tag] = event.step
                if event.step <= steps.top:
                    self._reaches[folder, tag] = -1
            return self.look(event.wall_time)
        for value in event.summary.value:
            key = folder, value.tag
            is_number = value.HasField("simple_value") or value.metadata.plugin_data.plugin_name == "scalars"
            goes_back = (
                key not in self._starts and value.tag in series and event.step <= series[value.tag].top
            )
            self._starts.setdefault(key, event.step)
            # A text or an image is often logged without a step.
            if is_number and (goes_back or key in self._reaches):
                self._reaches[key] = event.step
        due = self.look(event.wall_time) if len(self._held) >= self._next_look else []
        self._held.append((folder, event, items))
        self._held_bytes += event.ByteSize() + _BYTES_PER_EVENT
        if self._held_bytes > _MOST_HELD_BYTES or not self.is_open:
            self.is_open, self._held = False, []
        return due

    def look(self, time: float) -> list[Item]:
        # A look costs by the number of series, so the looks get rarer.
        self._next_look = len(self._held) * 9 // 8 + 1
        reaches: dict[int, int] = {}
        for key, reach in self._reaches.items() if self.is_open else ():
            reaches[self._starts[key] - 1] = max(reach, reaches.get(self._starts[key] - 1, -1))
        for step, reach in sorted(reaches.items()):
            if all(self._may_lose(key, steps, step, reach) for key, steps in self._past.series()):
                return self._rewind(step, time)
        if not reaches and all(key in self._starts for key, _ in self._past.series()):
            self.is_open = False
        return []

    def _may_lose(self, key: Key, steps: Steps, step: int, reach: int) -> bool:
        if key in self._starts:
            return not steps.may_lie_between(step, self._starts[key])
        return steps.top <= max(step, reach)

    def _rewind(self, step: int, time: float) -> list[Item]:
        for _, steps in self._past.series():
            steps.rewind(step)
        again: list[Item] = []
        for folder, event, items in self._held:
            if event.step > step:
                note(self._past.folders[folder], event)
                again += [item for item in items if type(item) is Values]
        began = self._held[0][1].wall_time if self._held else time
        self.is_open, self._held = False, []
        return [Restart(step, began), *again]
