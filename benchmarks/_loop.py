"""A PyTorch loop of 2 ms steps that logs each one: the time in the call, and the whole loop's slowdown."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator

from _case import Case
from _loggers import LOGGERS
from _offline import TRACKERS
from _points import check, values_at
from _report import Report

STEP_SECONDS = 0.002
_STRETCH_STEPS = 250
_PAIRS, _PAIR_STEPS = 100, 5
ONE_CORE, ALL_CORES, SPARE_CORE = "no spare core", "PyTorch on all cores", "a spare core"
# A worker without a spare core rests for 15 s between batches, so these seconds take in three of them.
SECONDS = {
    ("trackhub", SPARE_CORE): 4,
    ("trackhub", ONE_CORE): 48,
    ("trackhub", ALL_CORES): 48,
    ("Lightning's four loggers", ONE_CORE): 3,
}


def training_step(threads: int) -> Callable[[], None]:
    """Return an optimizer step whose batch is sized to take about 2 ms here."""
    import torch

    torch.set_num_threads(threads)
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


def undisturbed(steps: list[float]) -> float:
    """The mean step, had nothing interrupted any. Taken stretch by stretch, since a machine's speed drifts."""
    stretches = [steps[start : start + _STRETCH_STEPS] for start in range(0, len(steps), _STRETCH_STEPS)]
    return sum(statistics.median(each) * len(each) for each in stretches) / len(steps)


def after_a_call(train: Callable[[], None], log: Callable[[], None]) -> float:
    """How much slower a step is for following a call, as through cold caches, in turns too short for drift."""
    ratios = []
    for _ in range(_PAIRS):
        without = [seconds_of(train) for _ in range(_PAIR_STEPS)]
        following = []
        for _ in range(_PAIR_STEPS):
            log()
            following.append(seconds_of(train))
        ratios.append(statistics.median(following) / statistics.median(without))
    return statistics.median(ratios)


def turn(name: str, machine: str) -> Iterator[tuple[int, list[float]]]:
    # Before the logger opens, so that its processes inherit it.
    cores = sorted(os.sched_getaffinity(0))[: {ONE_CORE: 1, SPARE_CORE: 2, ALL_CORES: None}[machine]]
    os.sched_setaffinity(0, cores)
    logger, seconds = LOGGERS[name](), SECONDS[name, machine]
    logger.settle()
    train = training_step(len(cores) if machine == ALL_CORES else 1)
    rows = [(values_at(step), step) for step in range(1, int(2 * seconds / STEP_SECONDS))]
    # As long alone as with logging, so that both meet as many of the machine's own interruptions.
    half = range(int(seconds / 2 / STEP_SECONDS))
    alone = [seconds_of(train) for _ in half]
    logger.settle()
    steps, calls = [], []
    began = last = time.perf_counter()
    for values, step in rows:
        train()
        called = time.perf_counter()
        logger.log(values, step)
        steps.append(called - last)
        last = time.perf_counter()
        calls.append(last - called)
        if last - began > seconds:
            break
    later = itertools.count(len(steps) + 1)
    cold = after_a_call(train, lambda: logger.log(values_at(step := next(later)), step))
    logger.close()
    alone += [seconds_of(train) for _ in half]
    logged, base, call = (last - began) / len(steps), statistics.mean(alone), statistics.median(calls)
    noise = base / undisturbed(alone)
    without_drift = cold * logged / undisturbed(steps) / noise
    figures = [base * 1e3, call * 1e6, 100 * call / base, noise, cold, logged / base, without_drift]
    yield next(later) - 1, figures


def measure(report: Report) -> None:
    rows = {}
    for name, machine in SECONDS:
        case = Case(turn, name, machine)
        steps, rows[name, machine] = case.turn()
        case.finish()
        check(case.folder, TRACKERS, steps)
    header = (
        "A loop",
        "Step alone, ms",
        "Median call, µs",
        "As % of a step",
        "Noise alone",
        "A step after a call",
        "Loop slower by",
        "Without drift",
    )
    report.table(header, [(", ".join(key), *row) for key, row in rows.items()])
    # On a machine that is busy with something else, the ratios below could come out as anything.
    report.at_most("Noise in a loop that logs nothing", max(row[3] for row in rows.values()), 1.1)
    report.at_most("The median call, as % of a step", rows["trackhub", SPARE_CORE][2], 3)
    report.at_most(f"The loop with {ONE_CORE}, times slower", rows["trackhub", ONE_CORE][-1], 1.06)
    report.at_most(f"The loop with {ALL_CORES}, times slower", rows["trackhub", ALL_CORES][-1], 1.10)
