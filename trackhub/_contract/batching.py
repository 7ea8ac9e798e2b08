"""Making the batches for `on_batch`: buffering, and leaving out repeats and what a newer attempt has replaced."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, Literal, NamedTuple

import pluggy

from trackhub._base.errors import RecordRejected
from trackhub._base.messages import describe
from trackhub._contract.bookmark import Bookmark
from trackhub._contract.data import Batch, Media, Row, Status
from trackhub._contract.info import RunInfo, TrackerRun
from trackhub._contract.names import flatten
from trackhub._contract.stored_once import Positions

_hookimpl = pluggy.HookimplMarker("trackhub")
_MAX_VALUES = 5000
_MAX_SECONDS = 1.0
# The hooks outside a batch whose arguments replace what an earlier call has stored.
_OVERWRITING_HOOKS = {"on_edit", "on_error", "on_provenance", "on_axes"}


class _Setting(NamedTuple):
    field: Literal["params", "summary", "hooks"]
    key: str
    value: Any


class _NewStatus(NamedTuple):
    status: Status | Literal["running"]
    time: float


class _Rewinding(NamedTuple):
    step: int
    time: float


_Change = Row | _Setting | _NewStatus | _Rewinding


class Batcher:
    """A plugin that is registered beside each one that has `on_batch`, and turns the data hooks into batches."""

    def __init__(self, call: Callable[..., Any]) -> None:
        """`call(hook, **arguments)` calls a hook of the tracker."""
        self._call = call
        self.started = 0.0
        """The attempt's start. A delivery sets it, since `run.started` is a moment off until a reopened run trains."""
        self._changes: list[_Change] = []
        self._values = 0
        self._sent_at = monotonic()
        self._bookmark = Bookmark()
        """The last bookmark that the tracker stored. Upload threads read it, so it is replaced, never changed."""
        self._media_times: list[float] = []
        """The earliest and the latest time of the rich values so far."""

    @_hookimpl(trylast=True)
    def on_open(self, run: RunInfo) -> None:
        self.started = self.started or run.started
        self._bookmark = self._read_bookmark(run)

    @_hookimpl
    def on_pretrain_routine_start(self, run: RunInfo) -> None:
        self._add(run, _NewStatus("running", run.started))

    @_hookimpl
    def on_params(self, run: RunInfo, params: Mapping[str, Any]) -> None:
        self._add(run, *(_Setting("params", *each) for each in flatten(params).items()))

    @_hookimpl
    def on_summary(self, run: RunInfo, summary: Mapping[str, float | str]) -> None:
        self._add(run, *(_Setting("summary", *each) for each in summary.items()))

    @_hookimpl
    def on_scalars(self, run: RunInfo, rows: Sequence[Row]) -> None:
        self._add(run, *rows)

    @_hookimpl
    def on_rewind(self, run: RunInfo, step: int, time: float) -> None:
        # The rewind gets a batch of its own, so that it falls between the rows and rich values before and after it.
        self.on_flush(run)
        self._send(run, [_Rewinding(step, time)])

    @_hookimpl
    def on_run_end(self, run: RunInfo, status: Status, time: float) -> None:
        self._changes.append(_NewStatus(status, time))
        self.on_flush(run)

    @_hookimpl
    def on_early_status(self, run: RunInfo, status: Status, time: float) -> None:
        self.on_run_end(run, status, time)

    @_hookimpl(tryfirst=True)
    def on_flush(self, run: RunInfo) -> None:
        changes, self._changes, self._values = self._changes, [], 0
        if changes:
            self._send(run, changes)
            self._sent_at = monotonic()

    def admits(self, run: RunInfo, hook: str) -> bool:
        """Return False if calling the hook would overwrite what a newer attempt has stored through it."""
        if hook not in _OVERWRITING_HOOKS:
            return True
        self._add(run, _Setting("hooks", hook, None))
        return self._read_bookmark(run).claim(self.started, f"hooks/{hook}")

    def note_media(self, time: float) -> None:
        """A rich value is about to be stored, so the next rewind must reach its time."""
        times = [*self._media_times, time]
        self._media_times = [min(times), max(times)]

    def is_rewound(self, media: Media, started: float) -> bool:
        """Whether the tracker has had a rewind that takes back this value of the attempt that `started`."""
        return media.step > self._bookmark.last_current_step(started, media.time)

    def _add(self, run: RunInfo, *changes: _Change) -> None:
        self._changes += changes
        self._values += sum(len(each.values) if isinstance(each, Row) else 1 for each in changes)
        # An object in `plugins=` gets no regular `on_flush`, so the time is checked here too.
        if self._values >= _MAX_VALUES or monotonic() > self._sent_at + _MAX_SECONDS:
            self.on_flush(run)

    def _read_bookmark(self, run: RunInfo) -> Bookmark:
        stored = Bookmark.decode(self._call("on_read_bookmark", run=run))
        # A server can be slow to show the bookmark that it was last given.
        return (
            stored if stored.batches >= self._bookmark.batches else Bookmark.decode(self._bookmark.encode())
        )

    def _send(self, run: RunInfo, changes: Sequence[_Change]) -> None:
        # Read the bookmark each time, since another machine may be delivering another attempt of the run.
        bookmark = self._read_bookmark(run)
        for time in self._media_times:
            bookmark.attempt(self.started).note_time(time)
        if not (batch := _batch_of(changes, bookmark, self.started)):
            return
        try:
            self._call("on_batch", run=run, batch=batch)
        except RecordRejected as error:
            if half := len(changes) // 2:
                self._send(run, changes[:half])
                self._send(run, changes[half:])
            elif isinstance(run, TrackerRun):
                run.reject(describe(error))
            else:
                run.warn(f"A record is set aside, and stays in the journal: {describe(error)}")
        else:
            self._bookmark = bookmark


def _batch_of(changes: Sequence[_Change], bookmark: Bookmark, started: float) -> Batch | None:
    """Return the changes that the tracker should make, or None if there are none, and note them in `bookmark`."""
    attempt, positions = bookmark.attempt(started), Positions(bookmark.positions)
    last_step = bookmark.last_current_step(started, math.inf)
    rows: list[Row] = []
    settings: dict[str, dict[str, Any]] = {"params": {}, "summary": {}, "hooks": {}}
    status = status_time = rewind = None
    for change in changes:
        if isinstance(change, Row):
            if positions.add(change) and change.step <= last_step:
                rows.append(change)
                attempt.note_time(change.time)
        elif isinstance(change, _Setting):
            if bookmark.claim(started, f"{change.field}/{change.key}"):
                settings[change.field][change.key] = change.value
        elif isinstance(change, _Rewinding):
            rewind = bookmark.rewind(started, change.step, change.time)
        elif not bookmark.newer_than(started):
            status, status_time = change
    if not (rows or rewind or status or any(settings.values())):
        return None
    bookmark.batches += 1
    return Batch(
        rows=rows,
        params=settings["params"],
        summary=settings["summary"],
        status=status,
        status_time=status_time,
        rewind=rewind,
        bookmark=bookmark.encode(),
    )
