"""A PyTorch loop of 2 ms steps that logs each one: the time in the call, and the whole loop's slowdown."""

import os
import statistics
import time
from collections.abc import Callable, Iterator

from _case import Case
from _loggers import LOGGERS
from _offline import TRACKERS
from _points import check, values_at
from _report import Report

ROUNDS = 5
STEP_SECONDS = 0.002
# Enough for the workers to be busy through most of a block.
BLOCK_STEPS = {"trackhub": 2000, "Lightning's four loggers": 100}


def training_step() -> Callable[[], None]:
    """Return an optimizer step whose batch is sized to take about 2 ms here."""
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    rows = 128
    for _ in range(6):
        x, y = torch.randn(rows, 256), torch.randint(10, (rows,))
        rows = max(1, round(rows * STEP_SECONDS / statistics.median(seconds_of(train) for _ in range(50))))
    return train


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def turns(name: str, cores: int) -> Iterator[list[float]]:
    # Before the logger opens, so that its processes inherit it.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    logger, count = LOGGERS[name](), BLOCK_STEPS[name]
    logger.settle()
    yield []
    for first in range(1, ROUNDS * count, count):
        train = training_step()  # Sized again for each round, since a shared machine's speed drifts.
        rows = [(values_at(step), step) for step in range(first, first + count)]
        alone = [seconds_of(train) for _ in range(500)]
        calls = []
        began = time.perf_counter()
        for values, step in rows:
            train()
            called = time.perf_counter()
            logger.log(values, step)
            calls.append(time.perf_counter() - called)
        logged = (time.perf_counter() - began) / count
        logger.settle()
        alone += [seconds_of(train) for _ in range(500)]
        yield [statistics.mean(alone), statistics.median(calls), statistics.mean(calls), logged]
    logger.close()


def measure(report: Report) -> None:
    cases = {(name, cores): Case(turns, name, cores) for name in BLOCK_STEPS for cores in (2, 1)}
    rounds = [{key: case.turn() for key, case in cases.items()} for _ in range(ROUNDS + 1)][1:]
    rows = {}
    for (name, cores), case in cases.items():
        case.finish()
        check(case.folder, TRACKERS, ROUNDS * BLOCK_STEPS[name])
        own = [
            (alone * 1e3, median * 1e6, 100 * median / alone, 100 * mean / alone, logged / alone)
            for alone, median, mean, logged in (each[name, cores] for each in rounds)
        ]
        label = f"{name}, {'a' if cores > 1 else 'no'} spare core"
        rows[label] = [statistics.median(column) for column in zip(*own, strict=True)]
    header = (
        "A loop",
        "Step alone, ms",
        "Median call, µs",
        "As % of a step",
        "Mean call, %",
        "Loop slower by",
    )
    report.table(header, [(label, *row) for label, row in rows.items()])
    report.at_most("The median call, as % of a step", rows["trackhub, a spare core"][2], 3)
