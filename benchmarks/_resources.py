"""What idle workers cost."""

import time
from collections.abc import Iterator

import psutil
from _case import Case
from _loggers import Trackhub
from _offline import TRACKERS
from _points import check, values_at
from _report import Report

IDLE_SECONDS = 20


def workers() -> dict[str, list[psutil.Process]]:
    """Each tracker's worker, with the processes that its SDK has started."""
    return {
        tracker: [child, *child.children(recursive=True)]
        for child in psutil.Process().children()
        for tracker in TRACKERS
        if tracker in child.cmdline()
    }


def memory_of(processes: list[psutil.Process]) -> float:
    return float(sum(process.memory_info().rss for process in processes) / 1e6)


def idle_turn() -> Iterator[list[tuple[str, float, float]]]:
    def cpu_seconds() -> dict[str, float]:
        return {name: sum(sum(each.cpu_times()[:2]) for each in own) for name, own in workers().items()}

    logger = Trackhub()
    logger.log(values_at(1), 1)
    logger.settle()
    time.sleep(5)
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    after = cpu_seconds()
    yield [
        (name, memory_of(own), 100 * (after[name] - before[name]) / IDLE_SECONDS)
        for name, own in workers().items()
    ]
    logger.close()


def measure(report: Report) -> None:
    case = Case(idle_turn)
    rows = case.turn()
    case.finish()
    check(case.folder, TRACKERS, 1)
    report.table(("An idle worker", "Resident MB", "% of a core"), rows)
    report.at_most("All idle workers, resident MB", sum(row[1] for row in rows), 420)
    report.at_most("All idle workers, % of a core", sum(row[2] for row in rows), 1)
