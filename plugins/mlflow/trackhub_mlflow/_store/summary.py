"""The summary: a metric for each number, and a tag for each string and each number that MLflow refuses."""

from __future__ import annotations

import json
from collections.abc import Mapping

from mlflow.entities import Metric

from trackhub_mlflow._format import names, tags
from trackhub_mlflow._store.metrics import as_in_database, is_finite, last_points
from trackhub_mlflow._store.run import StoredRun

FOLDER = "summary"
_Entry = tuple[float | str, int, int]
"""A value, its step and its time in milliseconds."""


class Summary:
    """MLflow appends each value to a history, so a delivery that starts over must not send the older ones.

    Such a value waits in `run.state` until the attempt ends, when only the last of each key is left to compare.
    """

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._key = run.keys("summary", [*run.latest.data.metrics, *run.tags], prefix=names.SUMMARY)
        self._values: dict[str, _Entry] = {}
        self._refused: set[str] = set()
        self._ended = run.latest.info.end_time or 0
        self._shown_at = {key: point.timestamp for key, point in last_points(run.latest).items()}

    def add(self, summary: Mapping[str, float | str], step: int, time: float) -> None:
        # By that time a late attempt can tell a value from one that a newer attempt has written.
        at = names.milliseconds(max(time, self._run.info.started))
        waiting = self._run.info.state.setdefault("summary_waiting", {})
        for name, value in summary.items():
            key = self._key(name)
            self._values.pop(key, None)
            waiting.pop(key, None)
            if self._run.is_first_delivery or at > max(self._ended, self._shown_at.get(key, 0)):
                self._values[key] = value, step, at
            else:
                waiting[key] = json.dumps([value, step, at])  # As text, since the state cannot hold a NaN.

    def flush(self, *, is_last: bool = False) -> None:
        run = self._run
        waiting = run.info.state.get("summary_waiting", {}) if is_last else {}
        values = {key: json.loads(text) for key, text in waiting.items()} | self._values
        if not values:
            return
        run.refresh()
        last = last_points(run.latest)
        points, texts = [], {}
        for key, (value, step, time) in values.items():
            held = last.get(key)
            if run.attempts.is_late and not self._is_older(key, held, time):
                continue
            if isinstance(value, str) or key in self._refused:
                texts[key] = str(value)
            elif held is None:
                points.append(Metric(key, float(value), time, step))
            elif as_in_database(held.value) != as_in_database(float(value)):
                # MLflow shows the value with the highest step and time, and both can go back.
                points.append(Metric(key, float(value), max(time, held.timestamp + 1), max(step, held.step)))
            else:
                self._show_number(held)
        parts = run.requests_of(points)
        refused = {point.key for point, _ in run.refusals.split(parts, run.log_batch, is_ordinary=is_finite)}
        self._refused |= refused
        for point in points:
            if point.key in refused:
                texts[point.key] = str(values[point.key][0])
            else:
                self._show_number(point)
        self._show_texts(texts)
        self._values.clear()
        waiting.clear()

    def _show_number(self, point: Metric) -> None:
        # Where a key is both a metric and a tag, the tag is newer.
        if point.key in self._run.tags:
            self._run.delete_tag(point.key)
        self._note_written(point.key, point.timestamp)

    def _show_texts(self, texts: Mapping[str, str]) -> None:
        for key, text in texts.items():
            self._note_written(key, shown := self._run.fitted(text))
            if shown != text:
                work = {"path": f"{FOLDER}/{names.short_hash([key, text])}.json", "json": {key: text}}
                self._run.info.defer(f"the whole text of {key}", work)
        self._run.set_tags(texts)

    def _is_older(self, key: str, point: Metric | None, time: int) -> bool:
        """Tell a late attempt whether it may replace what MLflow shows."""
        shown = self._run.tags.get(key, point.timestamp if point else None)
        writer, written = self._run.info.state.get("summary", {}).get(key, (0, None))
        if shown is None or (writer <= self._run.info.started and written == names.short_hash(shown)):
            return True
        newest_began = names.milliseconds(float(self._run.tags[tags.ATTEMPT]))
        return isinstance(shown, int) and shown < min(time, newest_began)

    def _note_written(self, key: str, shown: str | int) -> None:
        self._run.info.state.setdefault("summary", {})[key] = [
            self._run.info.started,
            names.short_hash(shown),
        ]
