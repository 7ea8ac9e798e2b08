"""Inserting points straight into SQLite. MLflow's client spends over 100 µs on each, which training would pay for."""

from __future__ import annotations

import contextlib
import math
import sqlite3
import sys
from collections.abc import Sequence
from pathlib import Path

from mlflow.entities import Metric

FEW = 50
"""For up to this many points, a direct insert saves less than it costs."""
POINTS_PER_INSERT = 20_000
_COLUMNS = {"key", "value", "timestamp", "step", "is_nan", "run_uuid"}
_BUSY_SECONDS = 20


def can_insert(database: Path) -> bool:
    """Whether the table of points is the one that MLflow has had since 1.0."""
    with contextlib.suppress(sqlite3.Error), _connected(database) as connection:
        return {row[1] for row in connection.execute("PRAGMA table_info(metrics)")} == _COLUMNS
    return False


def insert_history(database: Path, run_id: str, points: Sequence[Metric]) -> list[Metric]:
    """Insert the points that a later one supersedes, and return the others.

    The others go through MLflow's client, so that it checks each name and updates its table of latest values.
    """
    rows = [(each.key, *_stored(each.value), each.timestamp, each.step, run_id) for each in points]
    latest: dict[str, tuple[tuple[int, int, float], int]] = {}
    for index, (key, value, _, time, step, _) in enumerate(rows):
        rank = step, time, value
        if key not in latest or rank > latest[key][0]:
            latest[key] = rank, index
    kept = {index for _, index in latest.values()}
    # MLflow would pass over a point whose exact repeat it already has.
    held_back = {rows[index] for index in kept}
    history = [row for row in rows if row not in held_back]
    with _connected(database) as connection, connection:
        is_active = "SELECT 1 FROM runs WHERE run_uuid = ? AND lifecycle_stage = 'active'"
        # For any other run, MLflow is about to refuse the rest.
        if connection.execute(is_active, [run_id]).fetchone():
            connection.executemany(
                "INSERT OR IGNORE INTO metrics (key, value, is_nan, timestamp, step, run_uuid) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                history,
            )
    return [points[index] for index in sorted(kept)]


def _stored(value: float) -> tuple[float, bool]:
    if math.isfinite(value):
        return value, False
    return (0.0, True) if math.isnan(value) else (math.copysign(sys.float_info.max, value), False)


def _connected(database: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", _BUSY_SECONDS, uri=True))
