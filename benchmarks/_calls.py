"""The time of one logging call with 10 values, beside the peers and a bare encode and write."""

import os
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from _case import Case
from _loggers import PEERS, Trackhub
from _offline import TRACKERS
from _points import NAMES, OTHER_NAMES, check, values_at
from _report import Report

ROUNDS = 7  # A shared machine changes its speed from one round to the next.
PEER_STEPS = 100
BURSTS, BURST_STEPS = 4, 100
FLOOR, GUARDED_FLOOR = "msgspec + os.write", "msgspec + os.write, beside NanGuard"
FLOATS, TENSORS, ITEMS = "trackhub", "trackhub, tensors", "trackhub, after ten .item()"
LOGGED, NUMBERED = "trackhub, run.log(step=)", "trackhub, run.step(step=)"
IN_TURN, NESTED = "trackhub, two sets of names in turn", "trackhub, a nested dict"
SINGLES, GUARDED = "trackhub, ten calls of one value", "trackhub, with NanGuard"
MOST_FLOORS = {FLOATS: 2.5, LOGGED: 3, IN_TURN: 3, NESTED: 5, GUARDED: 5, SINGLES: 22}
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
    # The first calls after a pause are slow. A quick peer makes enough calls for those to be few.
    steps = PEER_STEPS * (10 if name in ("trackio", "TensorBoard alone") else 1)
    yield {}
    for first in range(1, ROUNDS * steps, steps):
        times = [timed(logger.log, values_at(step), step) for step in range(first, first + steps)]
        logger.settle()
        yield {name: times}
    logger.close()


def given_to(kind: str, step: int) -> list[Any]:
    """The argument of each timed call at this step, which is built before the timing."""
    import torch

    values = values_at(step)
    if kind in (TENSORS, ITEMS):
        return [{name: torch.tensor(value) for name, value in values.items()}]
    if kind == NESTED:
        return [{"train": {name.removeprefix("train/"): value for name, value in values.items()}}]
    if kind == SINGLES:
        first, *rest = ({name: value} for name, value in values.items())
        return [(first, rest)]
    return [values, dict(zip(OTHER_NAMES, values.values(), strict=True))] if kind == IN_TURN else [values]


def trackhub_turns(guarded: bool) -> Iterator[tuple[Times, int, list[int]]]:
    """Also yield the last step, and the steps that have had the second set of names."""
    from trackhub.callbacks import NanGuard

    logger = Trackhub(plugins=[NanGuard(NAMES)] * guarded)
    run = logger.run

    def singles(calls: tuple[Any, list[Any]], step: int) -> None:
        run.step(calls[0])
        for values in calls[1]:
            run.log(values)

    # Each is behind one function, as each peer is behind one method.
    calls: dict[str, Callable[[Any, int], object]] = {
        FLOOR: floor(),
        FLOATS: lambda values, step: run.step(values),
        LOGGED: lambda values, step: run.log(values, step=step),
        NUMBERED: lambda values, step: run.step(values, step=step),
        IN_TURN: lambda values, step: run.step(values, step=step),
        NESTED: lambda values, step: run.step(values),
        SINGLES: singles,
        TENSORS: lambda values, step: run.step(values),
        ITEMS: lambda values, step: run.step({name: value.item() for name, value in values.items()}),
    }
    if guarded:
        calls = {GUARDED_FLOOR: calls[FLOOR], GUARDED: calls[FLOATS]}
    step, with_others, order = 0, [], deque(calls.items())
    logger.settle()
    yield {}, step, []
    for _ in range(ROUNDS):
        times: Times = defaultdict(list)
        for _ in range(BURSTS):
            # The first calls after a pause are slow, so the kinds take turns to be first.
            order.rotate()
            for kind, call in order:
                for _ in range(BURST_STEPS):
                    step += kind not in (FLOOR, GUARDED_FLOOR)
                    with_others += [step] * (kind == IN_TURN)
                    times[kind] += [timed(call, values, step) for values in given_to(kind, step)]
            # Spread over seconds, so that the workers are busy during most of the measurement.
            time.sleep(0.3)
        logger.settle()
        yield times, step, with_others
    logger.close()


def take_turns() -> Times:
    own = [Case(trackhub_turns, guarded) for guarded in (False, True)]
    peers = {name: Case(peer_turns, name) for name in PEERS}
    times: Times = defaultdict(list)
    with ThreadPoolExecutor(2) as pool:  # The first turn only imports and opens.
        list(pool.map(Case.turn, (*own, *peers.values())))
    for _ in range(ROUNDS):
        ours = [case.turn() for case in own]
        for turn in [*(each[0] for each in ours), *(case.turn() for case in peers.values())]:
            for kind, more in turn.items():
                times[kind] += more
    for case in (*own, *peers.values()):
        case.finish()
    for case, (_, steps, with_others) in zip(own, ours, strict=True):
        check(case.folder, TRACKERS, steps)
        if with_others:
            check(case.folder, TRACKERS, steps, names=OTHER_NAMES, only_at=with_others)
    for name, case in peers.items():
        word = name.replace("W&B", "wandb").lower()
        alone = [tracker for tracker in (*TRACKERS, "trackio") if word.startswith(tracker)]
        check(case.folder, alone or TRACKERS, len(times[name]))
    return times


def measure(report: Report) -> dict[str, list[float]]:
    """Return each case's median, mean and 99th percentile, in microseconds."""
    times = take_turns()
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
    for kind, limit in MOST_FLOORS.items():
        report.at_most(
            f"{kind} / the floor", median[kind] / median[GUARDED_FLOOR if kind == GUARDED else FLOOR], limit
        )
    report.at_least("trackio / run.step()", median["trackio"] / median[FLOATS], 5)
    report.at_most("Tensors / floats after ten .item()", median[TENSORS] / median[ITEMS], 2)
    return figures
