"""Whole scripts: importing, opening, one long run, and many short ones."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

from _case import Case
from _loggers import LOGGERS
from _offline import TRACKERS
from _points import check, values_at
from _report import Report

ROUNDS = 3


def import_turn(modules: list[str]) -> Iterator[float]:
    began = time.perf_counter()
    for module in modules:
        __import__(module)
    yield time.perf_counter() - began


def open_turn(name: str) -> Iterator[float]:
    """Both have PyTorch imported, and neither has anything else."""
    import torch  # noqa: F401

    # Its import leaves a full collection due, which either would set off.
    gc.collect()

    began = time.perf_counter()
    logger = LOGGERS[name]()
    seconds = time.perf_counter() - began
    logger.close()
    yield seconds


def run_turn(name: str, runs: int, steps: int) -> Iterator[None]:
    for _ in range(runs):
        logger = LOGGERS[name]()
        for step in range(1, steps + 1):
            logger.log(values_at(step), step)
        logger.close()
    yield None


def only_turn(case: Case) -> float:
    seconds = float(case.turn())
    case.finish()
    return seconds


def whole_process(name: str, runs: int, steps: int) -> float:
    case = Case(run_turn, name, runs, steps)
    seconds = case.finish()
    check(case.folder, ["mlflow"] if name == "MLflow alone" else TRACKERS, steps, runs)
    return seconds


def measure(report: Report) -> None:
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        for modules in [["trackhub"], ["pluggy", "msgspec"]] * 3:
            seconds[f"import {', '.join(modules)}"].append(only_turn(Case(import_turn, modules)))
        # trackhub's opening is so short that one interruption moves it by a third, so it is timed more often.
        for name in ["trackhub"] * 3 + ["Accelerate's four trackers"]:
            seconds[f"Opening: {name}"].append(only_turn(Case(open_turn, name)))
        for name in ("trackhub", "MLflow alone"):
            seconds[f"5,000 steps: {name}"].append(whole_process(name, 1, 5000))
        for name in ("trackhub", "The four SDKs"):
            seconds[f"20 runs of 100 steps: {name}"].append(whole_process(name, 20, 100))
    rows = [(label, statistics.median(each), min(each), max(each)) for label, each in seconds.items()]
    report.table(("A script, in seconds", "Median", "Least", "Most"), rows)
    targets = {
        "import trackhub / pluggy and msgspec": 2,
        "start() / Accelerate's opening": 1 / 50,
        "5,000 steps into all four / MLflow alone": 0.8,
        "20 short runs / the four SDKs": 1,
    }
    for (what, limit), ours, theirs in zip(targets.items(), rows[::2], rows[1::2], strict=True):
        report.at_most(what, ours[1] / theirs[1], limit)
