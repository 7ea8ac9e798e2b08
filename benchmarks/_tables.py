"""`Table(rows, append=True)`: neither the trainer nor a tracker may pay for the earlier rows at each call."""

import statistics
import time
from collections.abc import Iterator

import psutil
from _case import Case
from _offline import TRACKERS
from _report import Report
from _resources import cpu_seconds

import trackhub

ROWS = [{"prompt": "Why? " * 20, "completion": "Because. " * 50, "reward": row / 8} for row in range(8)]
FEW, MANY = 100, 400
TRIES = 3


def append(run: trackhub.Run) -> float:
    began = time.thread_time()
    run.step({"completions": trackhub.Table(ROWS, append=True)})
    return time.thread_time() - began


def trainer_turn() -> Iterator[list[float]]:
    early, late = [], []
    for _ in range(TRIES):
        with trackhub.start(trackers=[]) as run:
            seconds = [append(run) for _ in range(1005)]
        early += seconds[5:15]
        late += seconds[-10:]
    yield [statistics.median(early) * 1e6, statistics.median(late) * 1e6]


def delivery_turn(tracker: str) -> Iterator[list[float]]:
    """Return the CPU time of the worker and its SDK's processes for the first `FEW` appends, and for all `MANY`."""
    with trackhub.start(trackers=[tracker], console=False) as run:

        def delivered() -> float:
            run.wait()
            return cpu_seconds(psutil.Process().children(recursive=True))

        append(run)
        began, seconds = delivered(), {}
        for count in range(1, MANY + 1):
            append(run)
            if not count % 50:
                seconds[count] = delivered() - began
    yield [seconds[FEW], seconds[MANY]]


def measure(report: Report) -> None:
    case = Case(trainer_turn)
    early, late = case.turn()
    case.finish()
    report.table(("An append of 8 rows, in µs", "The 10th", "The 1,000th"), [["The trainer", early, late]])
    report.at_most("The 1,000th append, times the 10th", late / early, 1.25)
    seconds = {}
    for tracker in TRACKERS:
        case = Case(delivery_turn, tracker)
        seconds[tracker] = case.turn()
        case.finish()
    rows = [[tracker, *each] for tracker, each in seconds.items()]
    report.table(("Delivery, in CPU seconds", f"{FEW} appends", f"{MANY} appends"), rows)
    for tracker, (few, many) in seconds.items():
        report.at_most(f"Delivering four times the rows to {tracker}, times the CPU", many / few, 6)
