"""What idle workers cost, beside a process in which the four SDKs are open and idle."""

import ctypes
import time
from collections.abc import Iterator

import psutil
from _case import Case
from _loggers import AllSDKs, Trackhub
from _offline import TRACKERS
from _points import check, values_at
from _report import Report

IDLE_SECONDS = 20
_ALONE = "The four SDKs alone"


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


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """From each process's CPU clock, since `cpu_times()` goes up in steps of 10 ms."""
    clock, seconds = ctypes.c_int(), 0.0
    for each in processes:
        if error := ctypes.CDLL(None).clock_getcpuclockid(each.pid, ctypes.byref(clock)):
            raise OSError(error, f"Process {each.pid} has no CPU clock.")
        seconds += time.clock_gettime(clock.value)
    return seconds


def idle_turn(through_trackhub: bool) -> Iterator[dict[str, list[int]]]:
    """Log one step, and yield the ids of the processes that hold the SDKs."""
    logger = Trackhub() if through_trackhub else AllSDKs()
    logger.log(values_at(1), 1)
    logger.settle()
    own = psutil.Process()
    holders = workers() if through_trackhub else {_ALONE: [own, *own.children(recursive=True)]}
    yield {name: [each.pid for each in processes] for name, processes in holders.items()}
    logger.close()


def measure(report: Report) -> None:
    cases = [Case(idle_turn, True), Case(idle_turn, False)]
    idle = {name: list(map(psutil.Process, pids)) for case in cases for name, pids in case.turn().items()}
    time.sleep(5)
    before = {name: cpu_seconds(own) for name, own in idle.items()}
    time.sleep(IDLE_SECONDS)
    rows = [
        (name, memory_of(own), 100 * (cpu_seconds(own) - before[name]) / IDLE_SECONDS)
        for name, own in idle.items()
    ]
    for case in cases:
        case.finish()
    check(cases[0].folder, TRACKERS, 1)
    report.table(("An idle worker", "Resident MB", "% of a core"), rows)
    *ours, alone = rows
    report.at_most("All idle workers, resident MB", sum(row[1] for row in ours), 420)
    report.at_most("All idle workers' CPU / the idle SDKs'", sum(row[2] for row in ours) / alone[2], 4)
