"""Series and the summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from mlflow.entities import Metric

from trackhub.plugin import RecordRejected, Row
from trackhub_mlflow._names import SUMMARY, milliseconds
from trackhub_mlflow._run import StoredRun

_POINTS_PER_REQUEST = 1000


class Metrics:
    """A database ignores a point that it already holds, so points that come again are simply sent again."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        stored = run.latest.data.metrics
        self._key = run.keys([*stored, SUMMARY], reserved=(SUMMARY,))
        self._summary_key = run.keys([*stored, *run.tags], prefix=SUMMARY)
        self._points: list[Metric] = []
        self._summary: dict[str, tuple[float | str, int, int]] = {}
        # The file store appends whatever it gets, so there each series is compared with what it held.
        self._keys_to_compare = set(stored) if run.store.is_file_store else set()
        self._held: dict[str, Counter[tuple[int, int, str]]] = {}

    def add(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if not -(2**63) <= row.step < 2**63:
                raise RecordRejected(f"MLflow cannot store the step {row.step}, which needs over 64 bits.")
        for row in rows:
            self._run.note_step(row.step)
            time = milliseconds(row.time)
            for name, value in row.values.items():
                point = Metric(self._key(name), float(value), time, row.step)
                if not self._is_held(point):
                    self._points.append(point)
        self._send(len(self._points) - len(self._points) % _POINTS_PER_REQUEST)

    def add_summary(self, summary: Mapping[str, float | str], step: int, time: float) -> None:
        for name, value in summary.items():
            self._summary[self._summary_key(name)] = value, step, milliseconds(time)

    def flush(self) -> None:
        if self._summary:
            self._settle_summary()
        self._send(len(self._points))

    def has_points_after(self, step: int, time: float) -> bool:
        """Points that were logged after `time` are there only because the rewind is being delivered again."""
        return any(
            point.step > step and point.timestamp <= milliseconds(time) and not key.startswith(SUMMARY)
            for key, point in self._last_points().items()
        )

    def _send(self, count: int) -> None:
        if count:
            self._run.client.log_batch(self._run.id, metrics=self._points[:count], synchronous=True)
            del self._points[:count]

    def _is_held(self, point: Metric) -> bool:
        if point.key not in self._keys_to_compare:
            return False
        if point.key not in self._held:
            history = self._run.client.get_metric_history(self._run.id, point.key)
            self._held[point.key] = Counter(map(_identity, history))
        held, identity = self._held[point.key], _identity(point)
        if held[identity] == 0:
            return False
        held[identity] -= 1
        return True

    def _settle_summary(self) -> None:
        self._run.refresh()
        last_points = self._last_points()
        texts = {}
        for key, (value, step, time) in self._summary.items():
            if isinstance(value, str):
                if not (self._run.superseded and key in self._run.tags):
                    texts[key] = value
            elif (last := last_points.get(key)) is None:
                self._points.append(Metric(key, float(value), time, step))
            elif time > last.timestamp:
                # MLflow shows the value at the highest step, which after a rewind is not the newest.
                self._points.append(Metric(key, float(value), time, max(step, last.step)))
        self._run.set_tags(texts)
        self._summary.clear()

    def _last_points(self) -> dict[str, Metric]:
        return {point.key: Metric.from_proto(point) for point in self._run.latest.data.to_proto().metrics}


def _identity(point: Metric) -> tuple[int, int, str]:
    # As text, since NaN equals nothing.
    return point.step, point.timestamp, repr(point.value)
