"""What each popular adapter adds to a step that it logs."""

import os
import statistics
from collections.abc import Iterator

from _case import Case
from _meter import Meter
from _report import Report
from _trainings import TRAININGS

import trackhub

# A boosting round leaves the caches warmer than a network's pass does, which makes the floor itself quicker.
MOST_FLOORS = {"XGBoost": 8}


def turn(name: str) -> Iterator[list[float]]:
    os.environ["OMP_NUM_THREADS"] = "1"
    meter = Meter()
    # Without `strict`, which would add its own work, an adapter's fault shows as steps that are missing.
    with trackhub.start("benchmark", trackers=[]) as run:
        TRAININGS[name](run, meter)
    recorded = trackhub.read(run.id)
    points = max(len(recorded.series(each)) for each in recorded.series_names)
    if points != (10 if name == "Ultralytics" else len(meter.steps) - 1):
        raise SystemExit(f"The adapter for {name} has logged {points} points of a series.")
    steps = meter.steps[1::2]  # Those in which the floor has not warmed the caches.
    own = statistics.median(whole - logging for whole, logging in steps)
    yield [
        own / 1e3,
        statistics.median(whole for whole, _ in steps) / 1e3,
        statistics.median(meter.floors) / 1e3,
    ]


def measure(report: Report) -> None:
    rows: list[tuple[str, float, float, float]] = []
    for name in TRAININGS:
        case = Case(turn, name)
        own, with_logging, least = case.turn()
        rows.append((name, own, with_logging, least))
        case.finish()
    report.table(
        ("An adapter, median µs a step", "Its own", "With its logging calls", "The floor there"), rows
    )
    for name, own, _, least in rows:
        report.at_most(
            f"The adapter for {name} / the floor at the same place", own / least, MOST_FLOORS.get(name, 3)
        )
