"""`trackhub runs` and `trackhub show` on many runs, and on a long one."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from _case import Case
from _loggers import Trackhub
from _loop import seconds_of
from _points import values_at
from _report import Report

SHAPES = {
    "1,000 runs of 100 steps": (1000, 100, []),
    "A million steps, with a tracker": (1, 1_000_000, ["tensorboard"]),
    "A million steps, with none": (1, 1_000_000, []),
}


def record_turn(runs: int, steps: int, trackers: list[str]) -> Iterator[None]:
    for number in range(runs):
        logger = Trackhub(id=f"run-{number}", trackers=trackers, config={"seed": number})
        for step in range(1, steps + 1):
            logger.log(values_at(step), step)
        logger.settle()
        logger.close()
    yield None


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []
    for label, shape in SHAPES.items():
        case = Case(record_turn, *shape)
        case.finish()
        run = partial(subprocess.run, cwd=case.folder, check=True, capture_output=True)
        commands = [
            [sys.executable, "-m", "trackhub", *words] for words in (["runs"], ["runs"], ["show", "run-0"])
        ]
        rows.append([label, *(seconds_of(partial(run, command)) for command in commands)])
    report.table(("Seconds", "`runs`, first", "`runs`, again", "`show`"), rows)
