"""What it means that a folder is written again: a new training, a resume that goes back, or one that carries on.

A session is what is written from the moment that a folder is opened again. Capture feeds it the live events, and import
those of the files, so both come to the same answer.
"""

from __future__ import annotations

from array import array
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.sources import starts_over
from trackhub_tensorboard._format.layout import TRIAL

_KEPT_STEPS = 1000
_MOST_BYTES = 50_000_000
_BYTES_PER_EVENT = 400
_STEPS_IN_DOUBT = 3

Key = tuple[Path, str]
"""A series: its writer's folder and its tag."""


class Steps:
    """The steps at which one series has values. Only the newest are kept."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.top = -1
        self._newest = array("q")
        self._forgotten = -1

    def add(self, step: int) -> None:
        self._newest.append(step)
        if step > self.top:
            self.top = step
        if len(self._newest) > 2 * _KEPT_STEPS:
            self._forgotten = max(self._forgotten, *self._newest[:_KEPT_STEPS])
            del self._newest[:_KEPT_STEPS]

    def may_lie_between(self, low: int, high: int) -> bool:
        return low + 1 < high and (low < self._forgotten or any(low < step < high for step in self._newest))

    def rewind(self, step: int) -> None:
        self._newest = array("q", (each for each in self._newest if each <= step))
        self._forgotten = min(self._forgotten, step)
        self.top = max(self._forgotten, max(self._newest, default=-1))


class _Start(NamedTuple):
    """The step at which a session takes up a series of numbers, and the series' range before that."""

    step: int
    earlier: tuple[int, int] | None


class WritingSession:
    """The first series that can tell, by `starts_over()`, decides whether this is a new training."""

    def __init__(self, series: dict[Key, Steps]) -> None:
        self.series = series
        """The training's series, with this session's steps."""
        self.starts_over: bool | None = None if series else False
        self.rewind: int | None = None
        """The step after which the training's earlier values are out of date."""
        self.is_open = bool(series)
        """Whether the two fields above can still change."""
        self._lowest = min((each.first for each in series.values()), default=0)
        self._numbers: dict[Key, _Start] = {}
        self._starts: dict[Key, int] = {}
        self._reaches: dict[Key, int] = {}
        """The last step of each series that went back."""
        self._seen: list[tuple[Key, int]] = []
        self._steps_seen: dict[Key, set[int]] = {}
        self._has_trained = self._has_hparams = False
        self._bytes = self._next_look = 0

    @property
    def is_in_doubt(self) -> bool:
        """Whether the next few events are likely to tell if this is a new training."""
        return self.starts_over is None and not self._has_trained

    def see(self, folder: Path, event: Any) -> None:
        if self.is_open and event.session_log.status == event.session_log.START:
            self._purge(folder, event.step)
        for value in event.summary.value:
            if value.tag.startswith("_hparams_/"):
                self._has_hparams |= value.tag == TRIAL
                continue
            key = folder, value.tag
            if self.is_open:
                self._seen.append((key, event.step))
                self._starts.setdefault(key, event.step)
                # A text or an image is often logged without a step.
                if value.HasField("simple_value") or value.metadata.plugin_data.plugin_name == "scalars":
                    self._see_number(key, event.step)
            self._note(key, event.step)
        if self.is_open:
            self._bytes += event.ByteSize() + _BYTES_PER_EVENT
            # Capture holds on to the session's values for as long as it is open.
            if self._bytes > _MOST_BYTES:
                self.end()
            elif self.starts_over or (self.starts_over is False and len(self._seen) >= self._next_look):
                self._look()

    def end(self) -> None:
        if self.starts_over is None:
            # Nothing went on to a second step. That is a new training only if it has nothing of its own.
            repeats = [each.earlier and each.step <= each.earlier[0] for each in self._numbers.values()]
            self.starts_over = bool(repeats) and all(repeats) and not self._has_hparams
        if self.is_open:
            self._look()
        self._close()

    def _note(self, key: Key, step: int) -> None:
        (self.series.get(key) or self.series.setdefault(key, Steps(step))).add(step)

    def _purge(self, folder: Path, step: int) -> None:
        if self.starts_over is None:
            self.starts_over = step <= self._lowest
        self._next_look = 0
        for key, steps in self.series.items():
            if key[0] == folder:
                self._starts[key] = step
                if step <= steps.top:
                    self._reaches[key] = -1

    def _see_number(self, key: Key, step: int) -> None:
        if key not in self._numbers:
            steps = self.series.get(key)
            self._numbers[key] = _Start(step, (steps.first, steps.top) if steps else None)
        start, earlier = self._numbers[key]
        if self.is_in_doubt:
            self._steps_seen.setdefault(key, set()).add(step)
            self._has_trained = len(self._steps_seen[key]) >= _STEPS_IN_DOUBT
        if not earlier:
            return
        first, top = earlier
        if self.starts_over is None:
            self.starts_over = starts_over(earlier, start, step)
        if key in self._reaches or (first < start <= top and step > start):
            self._reaches[key] = step

    def _look(self) -> None:
        """A rewind holds for all series, while one may count steps and the next epochs.

        So it goes back only as far as it can without hiding a value that the session neither replaces nor has passed.
        """
        # Each check takes time for every series, so the checks get rarer.
        self._next_look = len(self._seen) * 9 // 8 + 1
        if self.starts_over:
            self.series = {}
            return self._replay(after=None)
        reaches: dict[int, int] = {}
        for key, reach in self._reaches.items():
            reaches[self._starts[key] - 1] = max(reach, reaches.get(self._starts[key] - 1, -1))
        for step, reach in sorted(reaches.items()):
            if all(self._may_lose(key, steps, step, reach) for key, steps in self.series.items()):
                self.rewind = step
                for steps in self.series.values():
                    steps.rewind(step)
                return self._replay(after=step)
        went_back = (
            each.earlier and each.earlier[0] < each.step <= each.earlier[1] for each in self._numbers.values()
        )
        if not reaches and self._starts.keys() >= self.series.keys() and not any(went_back):
            self._close()

    def _may_lose(self, key: Key, steps: Steps, step: int, reach: int) -> bool:
        if key in self._starts:
            return not steps.may_lie_between(step, self._starts[key])
        return steps.top <= max(step, reach)

    def _replay(self, after: int | None) -> None:
        for key, step in self._seen:
            if after is None or step > after:
                self._note(key, step)
        self._close()

    def _close(self) -> None:
        self.is_open, self._seen = False, []
