"""`trackhub import` on long event files, beside TensorBoard's own reader, and on many small runs."""

import contextlib
import math
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from _case import Case, peak_memory
from _report import Report

NAMES = [f"train/metric_{number}" for number in range(10)]
_STEPS_AT_ONCE = 1000


def write_run(folder: Path, scalars: int) -> None:
    """An event for each scalar, as PyTorch's `add_scalar` writes them."""
    from tensorboard.compat.proto.event_pb2 import Event
    from trackhub_tensorboard._format.framing import framed

    def events(steps: range) -> Iterator[object]:
        event = Event()
        value = event.summary.value.add()
        for step in steps:
            event.step, value.simple_value = step, 1 / (step + 1)
            for value.tag in NAMES:
                event.wall_time = time.time()
                yield event

    folder.mkdir(parents=True)
    steps = range(scalars // len(NAMES))
    with (folder / "events.out.tfevents.1.host").open("wb") as file:
        for start in steps[::_STEPS_AT_ONCE]:
            file.write(framed(events(steps[start : start + _STEPS_AT_ONCE])))


def _cost() -> list[float]:
    return [time.process_time(), peak_memory()]


def import_turn(source: str, journals: str) -> Iterator[list[float]]:
    from trackhub._cli import main

    sys.argv = ["trackhub", "import", source, "--dir", journals]
    with contextlib.suppress(SystemExit):
        main()
    yield _cost()


def accumulator_turn(source: str) -> Iterator[list[float]]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    accumulator = EventAccumulator(source, size_guidance={"scalars": 0}).Reload()
    assert sum(len(accumulator.Scalars(name)) for name in NAMES) == 1_000_000
    yield _cost()


def _measured(case: Case) -> list[float]:
    """The whole process's seconds, CPU seconds and peak memory."""
    cost = case.turn()
    return [case.finish(), *cost]


def _imported(source: Path, scalars: int) -> list[float]:
    from trackhub._reading.lookup import runs_in
    from trackhub._reading.outline import outline_of

    journals = source.with_suffix(".journals")
    cost = _measured(Case(import_turn, str(source), str(journals)))
    sketches = [each for run in runs_in(journals) for each in outline_of(run).sketches.values()]
    assert sum(each.count for each in sketches) == scalars
    assert all(math.isclose(each.last[1], 1 / each.count, rel_tol=1e-6) for each in sketches)
    return cost


def measure(report: Report) -> None:
    million, longer, many = (Path(name).absolute() for name in ("million", "longer", "many"))
    write_run(million, 10**6)
    theirs = _measured(Case(accumulator_turn, str(million)))
    first, again = _imported(million, 10**6), _imported(million, 10**6)
    write_run(longer, 10**7)
    tenfold = _imported(longer, 10**7)
    shutil.rmtree(longer)
    for number in range(1000):
        write_run(many / f"run-{number}", 1000)
    small = _imported(many, 10**6)
    rows = {
        "A million scalars, `EventAccumulator`": theirs,
        "A million scalars, `trackhub import`": first,
        "The same again, with nothing new": again,
        "Ten million scalars": tenfold,
        "1,000 runs of 1,000 scalars": small,
    }
    report.table(("", "Seconds", "CPU seconds", "Peak MB"), ([label, *cost] for label, cost in rows.items()))
    report.at_least("EventAccumulator / import, in CPU time", theirs[1] / first[1], 3)
    report.at_most("Import / EventAccumulator, in peak memory", first[2] / theirs[2], 0.75)
    # The allocator alone makes two runs differ by a little.
    report.at_most("Peak memory, ten million scalars / one million", tenfold[2] / first[2], 1.035)
    report.at_most("1,000 small runs / one run with as many scalars", small[0] / first[0], 10)
