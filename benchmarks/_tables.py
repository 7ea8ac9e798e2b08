"""`Table(rows, append=True)`: neither the trainer nor a tracker may pay for the earlier rows at each call."""

import statistics
import time
from collections.abc import Iterator

from _case import Case
from _report import Report

import trackhub

ROWS = [{"prompt": "Why? " * 20, "completion": "Because. " * 50, "reward": row / 8} for row in range(8)]
TRACKERS = ("tensorboard", "dvclive")
TRIES = 5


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


def delivery_turn(tracker: str, appends: int) -> Iterator[float]:
    """In a worker, while the table grows. The CPU time is the worker's."""
    import psutil

    with trackhub.start(trackers=[tracker], console=False) as run:

        def delivered() -> float:
            run.wait()
            return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))

        append(run)
        began = delivered()
        for count in range(1, appends + 1):
            append(run)
            if not count % 50:
                ended = delivered()
    yield ended - began


def measure(report: Report) -> None:
    case = Case(trainer_turn)
    early, late = case.turn()
    case.finish()
    report.table(("An append of 8 rows, in µs", "The 10th", "The 1,000th"), [["The trainer", early, late]])
    report.at_most("The 1,000th append, times the 10th", late / early, 1.25)
    seconds = {}
    for key in [(tracker, appends) for tracker in TRACKERS for appends in (250, 1000)]:
        case = Case(delivery_turn, *key)
        seconds[key] = case.turn()
        case.finish()
    rows = [[tracker, seconds[tracker, 250], seconds[tracker, 1000]] for tracker in TRACKERS]
    report.table(("Delivery, in CPU seconds", "250 appends", "1,000 appends"), rows)
    for tracker in TRACKERS:
        ratio = seconds[tracker, 1000] / seconds[tracker, 250]
        report.at_most(f"Delivering four times the rows to {tracker}, times the CPU", ratio, 6)
