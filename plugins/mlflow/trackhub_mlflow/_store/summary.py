"""The summary: a metric for each number, and a tag for each string."""

from __future__ import annotations

from collections.abc import Mapping

from mlflow.entities import Metric

from trackhub_mlflow._format import names
from trackhub_mlflow._store.metrics import Metrics, last_points
from trackhub_mlflow._store.run import StoredRun

FOLDER = "summary"


class Summary:
    def __init__(self, run: StoredRun, metrics: Metrics) -> None:
        self._run = run
        self._metrics = metrics
        self._key = run.keys("summary", [*run.latest.data.metrics, *run.tags], prefix=names.SUMMARY)
        self._values: dict[str, tuple[float | str, int, int]] = {}

    def add(self, summary: Mapping[str, float | str], step: int, time: float) -> None:
        # By that time a late attempt can tell a value from one that a newer attempt has written.
        time = max(time, self._run.info.started)
        for name, value in summary.items():
            self._values[self._key(name)] = value, step, names.milliseconds(time)

    def flush(self) -> None:
        if not self._values:
            return
        run = self._run
        run.refresh()
        last = last_points(run.latest)
        points, texts = [], {}
        for key, (value, step, time) in self._values.items():
            if run.attempts.is_late and not self._is_older(key, last.get(key), time):
                continue
            if isinstance(value, str):
                texts[key] = value
                self._keep_whole(key, value)
                self._note_written(key, run.fitted(value))
                continue
            # Where a key has both, the tag is the newer.
            if key in run.tags:
                run.delete_tag(key)
            if (held := last.get(key)) is None:
                points.append(held := Metric(key, float(value), time, step))
            elif repr(held.value) != repr(float(value)):
                # MLflow shows the value with the highest step and time, and both can go back.
                points.append(
                    held := Metric(key, float(value), max(time, held.timestamp + 1), max(step, held.step))
                )
            self._note_written(key, held.timestamp)
        run.set_tags(texts)
        limit = run.store.limits.points_per_request
        for start in range(0, len(points), limit):
            self._metrics.send_points(points[start : start + limit])
        self._values.clear()

    def _is_older(self, key: str, point: Metric | None, time: int) -> bool:
        """Tell a late attempt whether it may replace what MLflow shows."""
        shown = self._run.tags.get(key, point.timestamp if point else None)
        writer, written = self._run.info.state.get("summary", {}).get(key, (0, None))
        if shown is None or (writer <= self._run.info.started and written == names.short_hash(shown)):
            return True
        newest_began = names.milliseconds(float(self._run.tags[names.ATTEMPT]))
        return isinstance(shown, int) and shown < min(time, newest_began)

    def _note_written(self, key: str, shown: str | int) -> None:
        self._run.info.state.setdefault("summary", {})[key] = [
            self._run.info.started,
            names.short_hash(shown),
        ]

    def _keep_whole(self, key: str, text: str) -> None:
        if self._run.fitted(text) != text:
            work = {"path": f"{FOLDER}/{names.short_hash([key, text])}.json", "json": {key: text}}
            self._run.info.defer(f"the whole text of {key}", work)
