"""Series."""

from __future__ import annotations

import functools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mlflow.entities import Metric, Run

from trackhub.plugin import Positions, RecordId, RecordRejected, Row
from trackhub_mlflow._format.names import SUMMARY, milliseconds
from trackhub_mlflow._store.refusals import attempt
from trackhub_mlflow._store.run import StoredRun

_SENT = "trackhub.sent."
_GAPS = "trackhub.has_gaps"
_RETIMED = "trackhub.retimed"
# With more, the client would split a request, and tags could arrive before their points.
_SOURCES_PER_REQUEST = 100


class _Points(NamedTuple):
    row: RecordId | None
    """None for a row that MLflow counts as sent."""
    points: list[Metric]


class Metrics:
    """Each request also says, in a tag per source, how far it goes, and rows up to there are not sent again.

    A database ignores a point that it holds, but scans the whole run to find that out. So that is relied on
    only for a request that died between its points and its tags.
    """

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._last = last_points(run.latest)
        self._key = run.keys("series", [*self._last, SUMMARY], reserved=(SUMMARY,))
        sent = {key.removeprefix(_SENT): int(text) for key, text in run.tags.items() if key.startswith(_SENT)}
        self._positions = Positions(sent)
        self._rows: list[_Points] = []
        self._count = 0
        self._last_stored = dict(self._last)
        self._held: dict[str, Counter[tuple[int, int, str]]] = {}
        self._refused: set[tuple[str, bool]] = set()
        self._takes_tags = True
        self._had_gaps = _GAPS in run.tags

    def add(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if not -(2**63) <= row.step < 2**63:
                raise RecordRejected(f"MLflow cannot store the step {row.step}, which needs over 64 bits.")
        for row in rows:
            self._run.note_step(row.step)
            # Rows that are stored already are renamed too, so that an empty `run.state` is filled again.
            keys = list(map(self._key, row.values))
            is_new = self._positions.add(row)
            if not (is_new or self._had_gaps):
                continue
            time = milliseconds(row.time)
            values = zip(keys, row.values.values(), strict=True)
            points = [Metric(key, float(value), time, row.step) for key, value in values]
            if is_new:
                points = self._in_order(row.id, points)
            if not self._run.is_first_delivery or not is_new or self._run.store.is_file_store:
                points = [
                    each for each in points if not (self._must_compare(each, is_new) and self._use_held(each))
                ]
            if self._count + len(points) > self._run.store.points_at_once:
                self.flush()
            self._rows.append(_Points(row.id if is_new else None, points))
            self._count += len(points)

    def flush(self) -> None:
        rows, self._rows, self._count = self._rows, [], 0
        self._send(rows)

    def has_points_after(self, step: int, time: float) -> bool:
        # A rewind that is delivered again finds the points that followed it, and they are valid.
        until = math.inf if self._run.is_first_delivery else milliseconds(time)
        return any(
            point.step > step and point.timestamp <= until and not self._run.is_summary(key)
            for key, point in last_points(self._run.latest).items()
        )

    def _in_order(self, row: RecordId, points: list[Metric]) -> list[Metric]:
        """Of two points at a series' last step, MLflow shows the one with the later time as its value.

        So a row that the clock has put before an earlier one gets a time just after it.
        """
        noted_row, _, noted_time = self._run.tags.get(_RETIMED, "").partition(" ")
        time = int(noted_time) if noted_time and noted_row == str(row) else None
        if time is None and (hidden := list(filter(self._is_hidden, points))):
            time = max(self._last[point.key].timestamp for point in hidden) + 1
            # Noted beforehand, so that the row has the same time if it comes again. The tag has room for one row.
            self.flush()
            self._run.set_tags({_RETIMED: f"{row} {time}"})
        if time is not None:
            points = [Metric(point.key, point.value, time, point.step) for point in points]
        for point in points:
            last = self._last.get(point.key)
            if last is None or (point.step, point.timestamp) > (last.step, last.timestamp):
                self._last[point.key] = point
        return points

    def _is_hidden(self, point: Metric) -> bool:
        last = self._last.get(point.key)
        if last is None or last.step != point.step or last.timestamp <= point.timestamp:
            return False
        if self._run.attempts.is_late:
            return False
        return self._run.is_first_delivery or not self._history(point.key)[_identity(point)]

    def _must_compare(self, point: Metric, is_new: bool) -> bool:
        # The file store appends whatever it gets.
        if not is_new or self._run.store.is_file_store:
            return True
        # The database of MLflow 2.13 fails on a NaN or an infinity that it holds.
        if math.isfinite(point.value) or self._run.is_first_delivery:
            return False
        return point.key in self._last_stored and point.step <= self._last_stored[point.key].step

    def _history(self, key: str) -> Counter[tuple[int, int, str]]:
        if key not in self._held:
            stored = (
                self._run.client.get_metric_history(self._run.id, key) if key in self._last_stored else []
            )
            self._held[key] = Counter(map(_identity, stored))
        return self._held[key]

    def _use_held(self, point: Metric) -> bool:
        """Return whether MLflow holds such a point. Each that it holds answers for one."""
        held, identity = self._history(point.key), _identity(point)
        if held[identity] == 0:
            return False
        held[identity] -= 1
        return True

    def _send(self, rows: list[_Points]) -> None:
        """A request that is refused is split between rows, so that each part still says how far it goes."""
        rows = self._send_doubtful(rows) if self._refused else rows
        points = [point for row in rows for point in row.points]
        tags = {_SENT + row.source: str(row.position) for row, _ in rows if row and self._takes_tags}
        limit = self._run.store.points_at_once
        fits = len(points) <= limit and len(tags) <= _SOURCES_PER_REQUEST
        if not (points or tags) or (
            fits and not attempt(lambda: self._run.log_batch(points, tags=tags.items()))
        ):
            return
        if len(rows) > 1:
            self._send(rows[: len(rows) // 2])
            self._send(rows[len(rows) // 2 :])
            return
        for start in range(0, len(points), limit):
            self.send_points(points[start : start + limit])
        if tags and self._run.refusals.insist(lambda: self._run.log_batch(tags=tags.items())):
            self._takes_tags = False

    def _send_doubtful(self, rows: list[_Points]) -> list[_Points]:
        """Send apart the kinds of point that were refused before, or they would split every request into rows."""
        doubtful = defaultdict(list)
        for point in (point for row in rows for point in row.points if _kind(point) in self._refused):
            doubtful[_kind(point)].append(point)
        for first, *others in doubtful.values():
            ends, between = [first, *others[-1:]], others[:-1]
            errors = [
                self._run.refusals.insist(functools.partial(self._run.log_batch, [each])) for each in ends
            ]
            for point, error in zip(ends, errors, strict=True):
                if error:
                    self._set_aside(point, error)
            if all(errors) and errors[0]:
                for point in between:
                    self._set_aside(point, errors[0])
            else:
                self.send_points(between)
            if not any(errors):
                self._refused.remove(_kind(first))
        return [
            _Points(row, [each for each in points if _kind(each) not in doubtful]) for row, points in rows
        ]

    def send_points(self, points: Sequence[Metric]) -> None:
        for point, error in self._run.refusals.split(points, self._run.log_batch):
            self._set_aside(point, error)

    def _set_aside(self, point: Metric, error: Exception) -> None:
        self._refused.add(_kind(point))
        # The row counts as sent, so this tag has a delivery that starts over compare every point.
        self._run.set_tags({_GAPS: "true"})
        self._run.info.reject(
            f"MLflow, or a gateway before it, does not take a value of {point.key!r}. Once it does, run trackhub "
            f"sync --to mlflow --again. ({error})"
        )


def last_points(run: Run) -> dict[str, Metric]:
    return {point.key: Metric.from_proto(point) for point in run.data.to_proto().metrics}


def _kind(point: Metric) -> tuple[str, bool]:
    return point.key, math.isfinite(point.value)


def _identity(point: Metric) -> tuple[int, int, str]:
    # As text, since NaN equals nothing. A database has the largest float for infinity.
    value = math.copysign(sys.float_info.max, point.value) if math.isinf(point.value) else point.value
    return point.step, point.timestamp, repr(value)
