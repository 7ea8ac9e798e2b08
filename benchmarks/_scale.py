"""Long runs: call time, memory and the pace of delivery from the first tenth to the last."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import psutil
from _calls import floor, timed
from _case import Case
from _loggers import Trackhub
from _offline import TRACKERS
from _points import check, values_at
from _report import Report
from _resources import memory_of, workers

PARTS = 10
SIZES = {100_000: TRACKERS, 1_000_000: ["dvclive", "tensorboard"]}


def turns(steps: int, trackers: list[str]) -> Iterator[dict[str, Any]]:
    logger = Trackhub(trackers=trackers)
    least = floor()
    logger.settle()
    for first in range(1, steps, steps // PARTS):
        began = time.perf_counter()
        times, floors = [], []
        for step in range(first, first + steps // PARTS):
            nanoseconds = timed(logger.log, values_at(step), step)
            # A sample, since all of them would show as the trainer's memory.
            if step % 10 == 0:
                times.append(nanoseconds)
                floors.append(timed(least, values_at(step), step))
        logger.settle()
        yield {
            # As a ratio, since a shared machine's speed drifts over the minutes that this takes.
            "Median call / the floor": statistics.median(times) / statistics.median(floors),
            "Seconds to log and deliver": time.perf_counter() - began,
            "Trainer, MB": psutil.Process().memory_info().rss / 1e6,
            **{f"{name} worker, MB": memory_of(processes) for name, processes in workers().items()},
        }
    logger.close()


def measure(report: Report) -> None:
    for steps, trackers in SIZES.items():
        case = Case(turns, steps, trackers)
        parts = [case.turn() for _ in range(PARTS)]
        case.finish()
        check(case.folder, trackers, steps)
        columns = {name: [part[name] for part in parts] for name in parts[0]}
        report.table(
            (f"Each tenth of {steps:,} steps", *map(str, range(1, PARTS + 1))),
            [(name, *column) for name, column in columns.items()],
        )
        trainer = columns["Trainer, MB"][0]
        for name, column in columns.items():
            if name.startswith("Trainer"):
                report.at_most(
                    f"{name}, growth after the first tenth / its size then", column[-1] / trainer - 1, 0.3
                )
            elif name.endswith("MB"):
                # A worker's memory takes a while to level off, and then swings by about 10 MB.
                growth = statistics.median(column[-3:]) - statistics.median(column[2:5])
                report.at_most(
                    f"{name}, growth over the second half / the trainer's size", growth / trainer, 0.3
                )
            else:
                # The limit leaves room for a machine's own swings. Quadratic growth would give over 5.
                ratio = statistics.median(column[-3:]) / statistics.median(column[:3])
                report.at_most(f"{name}, last three tenths / first three", ratio, 1.5)
