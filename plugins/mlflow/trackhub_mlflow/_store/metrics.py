"""Sending a run's scalars to MLflow, each point once."""

from __future__ import annotations

import functools
import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mlflow.entities import Metric, Run

from trackhub.plugin import Positions, RecordId, RecordRejected, Row
from trackhub_mlflow._format import tags
from trackhub_mlflow._format.names import SUMMARY, milliseconds
from trackhub_mlflow._store.refusals import REFUSALS_WHEN_FULL, attempt
from trackhub_mlflow._store.run import StoredRun

_LONGEST_PAUSE = 64


class _Points(NamedTuple):
    row: RecordId | None
    """None for a row that MLflow counts as sent."""
    points: list[Metric]


class Metrics:
    """Each request also says, in a tag, how far each source has got, and rows up to there are not sent again.

    A database ignores a point that it holds, but scans the whole run to find that out. So that is relied on
    only for a request that died between its points and its tags.
    """

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._last = last_points(run.latest)
        self._key = run.keys("series", [*self._last, SUMMARY], reserved=(SUMMARY,))
        self._sent: dict[str, int] = json.loads(run.tags.get(tags.SENT, "{}"))
        self._positions = Positions(dict(self._sent))
        self._known_sources = set(self._sent) if tags.FORGOTTEN in self._sent else None
        self._rows: list[_Points] = []
        self._count = 0
        self._last_stored = dict(self._last)
        self._held: dict[str, Counter[tuple[int, int, str]]] = {}
        self._accepted = set(self._last)
        self._refused: set[tuple[str, bool]] = set()
        self._reason = ""
        self._pause = self._requests_to_skip = 0
        self._takes_tags = True
        self._had_gaps = self._has_gaps = tags.HAS_GAPS in run.notes
        self._retimed: str = run.notes.get(tags.RETIMED, "")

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
                may_be_held = not is_new or self._is_forgotten(row.id)
                points = [
                    each
                    for each in points
                    if not (self._must_compare(each, may_be_held) and self._use_held(each))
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
            point.step > step and point.timestamp < until and not self._run.is_summary(key)
            for key, point in last_points(self._run.latest).items()
        )

    def _in_order(self, row: RecordId, points: list[Metric]) -> list[Metric]:
        """Of two points at a series' last step, MLflow shows the one with the later time as its value.

        So a row that the clock has put before an earlier one gets a time just after it.
        """
        noted_row, _, noted_time = self._retimed.partition(" ")
        time = int(noted_time) if noted_time and noted_row == str(row) else None
        if time is None and (hidden := list(filter(self._is_hidden, points))):
            time = max(self._last[point.key].timestamp for point in hidden) + 1
            # Noted beforehand, so that the row has the same time if it comes again. The ledger keeps one row.
            self.flush()
            self._retimed = f"{row} {time}"
            self._run.note(tags.NOTES, {tags.RETIMED: self._retimed})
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

    def _is_forgotten(self, row: RecordId) -> bool:
        """Whether the tag may have known the row's source, and dropped it for lack of room."""
        return self._known_sources is not None and row.source not in self._known_sources

    def _must_compare(self, point: Metric, may_be_held: bool) -> bool:
        # The file store appends whatever it gets.
        if may_be_held or self._run.store.is_file_store:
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
        """Return whether MLflow holds such a point. Each stored point matches only one that is sent."""
        held, identity = self._history(point.key), _identity(point)
        if held[identity] == 0:
            return False
        held[identity] -= 1
        return True

    def _send(self, rows: list[_Points]) -> None:
        """A request that is refused is split between rows, so that each part still says how far it goes."""
        rows = self._send_doubtful(rows) if self._refused else rows
        points = [point for row in rows for point in row.points]
        reached = {row.source: row.position for row, _ in rows if row and self._takes_tags}
        # The sources that write now go last, and so are the last to be dropped.
        sent = {
            source: position for source, position in self._sent.items() if source not in reached
        } | reached
        pairs = [(tags.SENT, tags.sent_text(sent, self._run.tag_length(0)))] if reached else []
        if not (points or pairs):
            return
        if len(points) > self._run.store.points_at_once or attempt(lambda: self._log(points, pairs)):
            if len(rows) > 1:
                self._send(rows[: len(rows) // 2])
                self._send(rows[len(rows) // 2 :])
                return
            self._send_apart(points)
            if pairs and self._run.refusals.insist(lambda: self._log([], pairs)):
                self._takes_tags = False
        self._sent = json.loads(pairs[0][1]) if pairs else self._sent

    def _log(self, points: Sequence[Metric], pairs: Sequence[tuple[str, str]] = ()) -> None:
        self._run.log_batch(points, pairs=pairs)
        self._accepted.update(point.key for point in points)

    def _is_ordinary(self, point: Metric) -> bool:
        return is_finite(point) and point.key in self._accepted

    def _send_doubtful(self, rows: list[_Points]) -> list[_Points]:
        """Send apart the kinds of point that were refused before, or they would split every request into rows.

        While they are still refused, as past a quota, they are tried ever more seldom.
        """
        doubtful = defaultdict(list)
        for point in (point for row in rows for point in row.points if _kind(point) in self._refused):
            doubtful[_kind(point)].append(point)
        if not doubtful:
            return rows
        is_paused, ordinary_refusals = self._requests_to_skip > 0, 0
        for kind, (first, *others) in doubtful.items():
            is_hopeless = is_paused or ordinary_refusals >= REFUSALS_WHEN_FULL
            if is_hopeless or attempt(functools.partial(self._log, [first])):
                ordinary_refusals += self._is_ordinary(first)
                self._set_aside([first, *others])
            else:
                self._refused.remove(kind)
                self._send_apart(others)
        if is_paused:
            self._requests_to_skip -= 1
        else:
            self._pause = min(2 * self._pause or 1, _LONGEST_PAUSE) if self._refused & doubtful.keys() else 0
            self._requests_to_skip = self._pause
        return [
            _Points(row, [each for each in points if _kind(each) not in doubtful]) for row, points in rows
        ]

    def _send_apart(self, points: Sequence[Metric]) -> None:
        requests = self._run.requests_of(points)
        for point, error in self._run.refusals.split(requests, self._log, is_ordinary=self._is_ordinary):
            # Every point gets the first one's reason, so that the user gets one warning.
            self._reason = self._reason or (
                f"MLflow, or a gateway before it, does not take a value of {point.key!r}, and perhaps others, as "
                f"when a quota is used up. Once it does, run trackhub sync --to mlflow --again. ({error})"
            )
            self._set_aside([point])

    def _set_aside(self, points: Sequence[Metric]) -> None:
        if not self._has_gaps:
            # The row counts as sent. This note makes a delivery that starts over compare every point.
            self._run.note(tags.NOTES, {tags.HAS_GAPS: "true"})
            self._has_gaps = True
        for point in points:
            self._refused.add(_kind(point))
            self._run.info.reject(self._reason)


def last_points(run: Run) -> dict[str, Metric]:
    return {point.key: Metric.from_proto(point) for point in run.data.to_proto().metrics}


def is_finite(point: Metric) -> bool:
    return math.isfinite(point.value)


def as_in_database(value: float) -> str:
    """As text, since NaN equals nothing. A database has the largest float for infinity."""
    return repr(math.copysign(sys.float_info.max, value) if math.isinf(value) else value)


def _kind(point: Metric) -> tuple[str, bool]:
    return point.key, is_finite(point)


def _identity(point: Metric) -> tuple[int, int, str]:
    return point.step, point.timestamp, as_in_database(point.value)
