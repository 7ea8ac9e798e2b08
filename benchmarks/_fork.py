"""`start(fork=...)` on a short run and on a long one. It must not wait for the parent's scalars."""

import time
from collections.abc import Iterator

from _case import Case
from _points import values_at
from _report import Report

import trackhub

TRIES = 5


def fork_turn(steps: int) -> Iterator[list[float]]:
    with trackhub.start(trackers=[]) as parent:
        for step in range(1, steps + 1):
            parent.step(values_at(step))
        state = parent.state_dict()
    seconds = []
    for number in range(TRIES):
        began = time.perf_counter()
        with trackhub.start(fork=state, trackers=["tensorboard"] if number == TRIES - 1 else []) as fork:
            seconds.append(time.perf_counter() - began)
    if len(trackhub.read(fork.id).series(next(iter(values_at(1))))) != steps:
        raise SystemExit("The fork lacks some of its parent's points.")
    yield [min(seconds[:-1]) * 1000, seconds[-1] * 1000]


def measure(report: Report) -> None:
    times = {}
    for steps in (100, 1_000_000):
        case = Case(fork_turn, steps)
        times[steps] = case.turn()
        case.finish()
    rows = [[f"{steps:,} steps", *each] for steps, each in times.items()]
    report.table(("`start(fork=...)` of a run of, in ms", "No tracker", "TensorBoard"), rows)
    report.at_most("A fork of a million steps, times one of 100", times[1_000_000][0] / times[100][0], 2)
