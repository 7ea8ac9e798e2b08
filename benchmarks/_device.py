"""What a call costs whose JAX values are still being computed."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from _case import Case
from _report import Report

COMPUTE_SECONDS = 0.1
STEPS = 40


def device_turn() -> Iterator[tuple[float, float, float]]:
    import jax

    import trackhub

    @jax.jit
    def train(matrix: Any, rounds: Any) -> list[Any]:
        result = jax.lax.fori_loop(0, rounds, lambda _, each: jax.numpy.tanh(each @ each), matrix)
        return [result[row].sum() for row in range(10)]

    def seconds_to_compute(rounds: int) -> float:
        began = time.perf_counter()
        jax.block_until_ready(train(matrix, rounds))  # type: ignore[no-untyped-call]
        return time.perf_counter() - began

    matrix = jax.numpy.eye(300)
    rounds = round(100 * COMPUTE_SECONDS / min(seconds_to_compute(100) for _ in range(4)))
    calls: dict[int, list[float]] = {1: [], 10: []}
    with trackhub.start(trackers=[]) as run:
        for step in range(STEPS):
            count = 10 if step % 2 else 1
            values = {f"loss{index}": each for index, each in enumerate(train(matrix, rounds)[:count])}
            began = time.perf_counter()
            run.step(values)
            calls[count].append(time.perf_counter() - began)
            run.flush()
    if len(trackhub.read(run.id).series("loss0")) != STEPS:
        raise SystemExit("Points are missing from the journal.")
    compute = statistics.median(seconds_to_compute(rounds) for _ in range(5))
    yield compute, statistics.median(calls[1]), statistics.median(calls[10])


def measure(report: Report) -> None:
    case = Case(device_turn)
    compute, one, ten = case.turn()
    case.finish()
    rows = [("Computing them", compute), ("run.step() with one", one), ("run.step() with ten", ten)]
    report.table(("JAX values", "ms"), [(what, seconds * 1000) for what, seconds in rows])
    report.at_most("A call with one unfinished value / computing it", one / compute, 0.01)
    report.at_most("A call with ten / computing them", ten / compute, 0.01)
