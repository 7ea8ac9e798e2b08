"""Values over the ranks: what a step costs beside a collective, and what many ranks cost rank 0."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch.distributed as dist
from _case import Case
from _points import NAMES, values_at
from _report import Report
from torch.distributed import TCPStore  # type: ignore[attr-defined]

import trackhub
from trackhub._run.other_ranks.channel import Sender
from trackhub._run.other_ranks.messages import RUN_IS_OVER, Message, Progress, Share
from trackhub.integrations.torch import Mean, mean_over_ranks

RANKS, ROUNDS, STEPS, SLOW_SECONDS = 4, 5, 40, 0.01
MANY, RATE, MANY_STEPS, STEPS_PER_MESSAGE = 256, 10, 100, 2
CALLS = {
    "Plain": lambda values: values,
    "Ten `Mean`s": lambda values: {name: Mean(value) for name, value in values.items()},
    "`mean_over_ranks()`": mean_over_ranks,
}


def check(run: trackhub.Run, steps: list[int], ranks: int) -> None:
    """Each rank has added its number to the values."""
    recorded = trackhub.read(run.id)
    for name in NAMES:
        series = dict(recorded.series(name))
        if any(series.get(step) != values_at(step)[name] + (ranks - 1) / 2 for step in steps):
            raise SystemExit(f"{name} is not the mean of {ranks} ranks at every step.")


def values_of(rank: int, step: int) -> dict[str, float]:
    return {name: value + rank for name, value in values_at(step).items()}


def rank_turn(rank: int, port: int) -> Iterator[dict[str, float]]:
    dist.init_process_group("gloo", store=TCPStore("127.0.0.1", port), rank=rank, world_size=RANKS)
    seconds: dict[str, list[float]] = {name: [] for name in CALLS}
    reduced = []
    with trackhub.start(trackers=[]) as run:
        for name, call in [*CALLS.items()] * ROUNDS:
            dist.barrier()
            for _ in range(STEPS):
                values = values_of(rank, step := run.global_step + 1)
                if step % RANKS == rank:
                    time.sleep(SLOW_SECONDS)
                began = time.perf_counter()
                run.step(call(values))
                seconds[name].append(time.perf_counter() - began)
                reduced += [step] * (name != "Plain")
    if not rank:
        check(run, reduced, RANKS)
    dist.destroy_process_group()
    yield {name: statistics.median(each) * 1e6 for name, each in seconds.items()}


def chief_turn(port: int) -> Iterator[list[float] | None]:
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (a group that needs no other process)

    dist.init_process_group("fake", store=TCPStore("127.0.0.1", port), rank=0, world_size=MANY)
    with trackhub.start(trackers=[]) as run:
        yield None
        began, used = time.monotonic(), time.process_time()
        for step in range(1, MANY_STEPS + 1):
            time.sleep(max(0.0, began + step / RATE - time.monotonic()))
            run.step({name: Mean(value) for name, value in values_of(0, step).items()})
        last_step = time.monotonic()
    ended, used = time.monotonic(), time.process_time() - used
    check(run, [*range(1, MANY_STEPS + 1)], MANY)
    yield [100 * used / (ended - began), ended - last_step]


class Bundled:
    """Makes one request of the simulated ranks' many, since one process plays all of them."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._sets: dict[str, bytes] = {}
        self._gets: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._sets[key] = value

    def get(self, key: str) -> bytes:
        return self._gets.setdefault(key, b"")

    def exchange(self) -> None:
        self._store.multi_set([*self._sets], [*self._sets.values()])
        self._sets = {}
        self._gets = dict(zip(self._gets, self._store.multi_get([*self._gets]), strict=True))


def play_other_ranks(store: Bundled) -> None:
    senders = [Sender(store, rank) for rank in range(1, MANY)]
    began, key = time.monotonic(), "#0"
    for last in range(STEPS_PER_MESSAGE, MANY_STEPS + 1, STEPS_PER_MESSAGE):
        time.sleep(max(0.0, began + last / RATE - time.monotonic()))
        rows = {step: values_at(step) for step in range(last - STEPS_PER_MESSAGE + 1, last + 1)}
        for rank, sender in enumerate(senders, 1):
            messages: list[Message] = [
                Share(key, step, None, time.time(), step, {n: ("mean", v + rank, 1) for n, v in row.items()})
                for step, row in rows.items()
            ]
            sender.send([*messages, Progress(key, RUN_IS_OVER if last == MANY_STEPS else last)])
        store.exchange()


def measure_a_step(report: Report) -> None:
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    cases = [Case(rank_turn, rank, store.port) for rank in range(RANKS)]
    with ThreadPoolExecutor(RANKS) as pool:
        times = list(pool.map(Case.turn, cases))
    for case in cases:
        case.finish()
    report.table(
        ("A step, in µs", *CALLS), [[f"Rank {rank}", *each.values()] for rank, each in enumerate(times)]
    )
    plain, means, collective = ([each[name] for each in times] for name in CALLS)
    report.at_most("Ten Means, times mean_over_ranks()", max(means) / min(collective), 0.1)
    report.at_most("Ten Means on any rank, times a plain step that is recorded", max(means) / plain[0], 10)


def measure_many_ranks(report: Report) -> None:
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    chief = Case(chief_turn, store.port)
    chief.turn()
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(play_other_ranks, Bundled(store))
        percent, behind = chief.turn()
        others.result()
    chief.finish()
    report.table(
        (f"{MANY} ranks, {RATE} steps a second", "% of a core", "Seconds behind"),
        [["Rank 0", percent, behind]],
    )
    report.at_most("Rank 0's wait at the end, as a part of the training", behind * RATE / MANY_STEPS, 0.1)


def measure(report: Report) -> None:
    measure_a_step(report)
    measure_many_ranks(report)
