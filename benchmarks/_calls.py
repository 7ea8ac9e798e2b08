"""The time of one logging call with 10 values, beside the peers and a bare encode and write."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from _case import Case
from _loggers import PEERS, Trackhub
from _offline import TRACKERS
from _points import check, values_at
from _report import Report

ROUNDS = 5
PEER_STEPS = 100
BURSTS, BURST_STEPS = 12, 50
FLOOR = "msgspec + os.write"
FLOATS, TENSORS, ITEMS = "trackhub", "trackhub, tensors", "trackhub, after ten .item()"
NUMBERED, GUARDED = "trackhub, with step=", "trackhub, with NanGuard"
Times = dict[str, list[int]]


def timed(call: Callable[..., object], *arguments: Any) -> int:
    began = time.perf_counter_ns()
    call(*arguments)
    return time.perf_counter_ns() - began


def floor() -> Callable[[Any, int], object]:
    """The least that a durable logger must do."""
    encode = msgspec.msgpack.Encoder().encode
    file = os.open("floor.bin", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    return lambda values, step: os.write(file, encode(values))


def peer_turns(name: str) -> Iterator[Times]:
    logger = PEERS[name]()
    yield {}
    for first in range(1, ROUNDS * PEER_STEPS, PEER_STEPS):
        times = [timed(logger.log, values_at(step), step) for step in range(first, first + PEER_STEPS)]
        logger.settle()
        yield {name: times}
    logger.close()


def trackhub_turns(guarded: bool) -> Iterator[Times]:
    import torch

    from trackhub.callbacks import NanGuard

    logger = Trackhub(plugins=[NanGuard()] * guarded)
    run = logger.run
    # Each is behind one lambda, as each peer is behind one method.
    calls: dict[str, Callable[[Any, int], object]] = {
        FLOOR: floor(),
        FLOATS: lambda values, step: run.step(values),
        NUMBERED: lambda values, step: run.step(values, step=step),
        TENSORS: lambda values, step: run.step(values),
        ITEMS: lambda values, step: run.step({name: value.item() for name, value in values.items()}),
    }
    if guarded:
        calls = {GUARDED: calls[FLOATS]}
    logger.settle()
    yield {}
    for _ in range(ROUNDS):
        times: Times = defaultdict(list)
        for _ in range(BURSTS):
            for kind, call in calls.items():
                for _ in range(BURST_STEPS):
                    step = run.global_step + 1
                    values: dict[str, Any] = values_at(step)
                    if kind in (TENSORS, ITEMS):
                        values = {name: torch.tensor(value) for name, value in values.items()}
                    times[kind].append(timed(call, values, step))
            # Spread over seconds, so that the workers are busy during most of the measurement.
            time.sleep(0.3)
        logger.settle()
        yield times
    logger.close()


def measure(report: Report) -> dict[str, list[float]]:
    """Return each case's median, mean and 99th percentile, in microseconds."""
    own = [Case(trackhub_turns, guarded) for guarded in (False, True)]
    peers = {name: Case(peer_turns, name) for name in PEERS}
    times: Times = defaultdict(list)
    for _ in range(ROUNDS + 1):
        for case in (*own, *peers.values()):
            for kind, more in case.turn().items():
                times[kind] += more
    for case in (*own, *peers.values()):
        case.finish()
    check(own[0].folder, TRACKERS, sum(len(times[kind]) for kind in (FLOATS, NUMBERED, TENSORS, ITEMS)))
    check(own[1].folder, TRACKERS, len(times[GUARDED]))
    for name, case in peers.items():
        alone = [tracker for tracker in TRACKERS if name.replace("W&B", "wandb").lower().startswith(tracker)]
        check(case.folder, alone or TRACKERS, len(times[name]))

    figures = {
        kind: [
            statistics.median(each) / 1e3,
            statistics.mean(each) / 1e3,
            statistics.quantiles(each, n=100)[-1] / 1e3,
        ]
        for kind, each in times.items()
    }
    report.table(
        ("A call, in µs", "Median", "Mean", "99th percentile"),
        [(kind, *row) for kind, row in figures.items()],
    )
    median = {kind: row[0] for kind, row in figures.items()}
    report.at_most("run.step() / the floor", median[FLOATS] / median[FLOOR], 3)
    report.at_least("Tuned Lightning / run.step()", median["Lightning's four, tuned"] / median[FLOATS], 1000)
    report.at_most("Tensors / floats after ten .item()", median[TENSORS] / median[ITEMS], 2)
    return figures
