"""What capturing adds to a `print`, and what a gigabyte of output leaves on the disk."""

import os
import sys
import time
from collections.abc import Iterator
from statistics import median

from _case import Case
from _report import Report

import trackhub

LINES = {
    "A line of metrics": ("epoch 3 step 1200 loss=0.4312 acc=0.8711 lr=0.0003 tokens/s=18000", "\n"),
    "A coloured line": ("\x1b[32mINFO\x1b[0m epoch 3: the validation loss is \x1b[1m0.4312\x1b[0m", "\n"),
    "A redrawn bar": ("\r 42%|████▏     | 420/1000 [00:42<00:58, 10.0it/s]", ""),
}
# Short turns, so that the median is of turns that no other process interrupted.
_PRINTS, _TURNS = 100, 300


def print_turns(console: bool, text: str, end: str) -> Iterator[float]:
    os.environ["SOME_API_KEY"] = "a value to look for"
    with trackhub.start(trackers=[], console=console):
        for _ in range(_TURNS):
            began = time.perf_counter()
            for _ in range(_PRINTS):
                print(text, end=end)
            yield (time.perf_counter() - began) / _PRINTS * 1e6


def tee_turns(text: str, end: str) -> Iterator[float]:
    """The floor: a print whose line is also written to a file at once, as it must be to survive `kill -9`."""
    with open("console.txt", "wb", buffering=0) as file:
        for _ in range(_TURNS):
            began = time.perf_counter()
            for _ in range(_PRINTS):
                print(text, end=end)
                file.write((text + end).encode())
            yield (time.perf_counter() - began) / _PRINTS * 1e6


def flood_turn() -> Iterator[list[float]]:
    with open(os.devnull, "w", encoding="utf-8") as sys.stdout, trackhub.start(trackers=[]) as run:
        for _ in range(1_000_000):
            print("x" * 999)
    sys.stdout = sys.__stdout__
    yield [
        sum(path.stat().st_size for path in run.dir.rglob("*")) / 1e6,
        len(trackhub.read(run.id).console) / 1e6,
    ]


def measure(report: Report) -> None:
    rows = []
    for label, line in LINES.items():
        cases = [Case(print_turns, console, *line) for console in (False, True)]
        cases.append(Case(tee_turns, *line))
        plain, captured, floor = map(
            median, zip(*([case.turn() for case in cases] for _ in range(_TURNS)), strict=True)
        )
        for case in cases:
            case.finish()
        rows.append((label, plain, floor, captured))
    report.table(("µs per `print`", "`console=False`", "And a bare write", "Captured"), rows)
    for label, _, floor, captured in rows:
        report.at_most(f"{label}, times a print and a bare write", captured / floor, 4)
    flood = Case(flood_turn)
    on_disk, text = flood.turn()
    flood.finish()
    report.at_most("A gigabyte printed, MB in the run's folder", on_disk, 1.5)
    report.at_most("A gigabyte printed, MB of console", text, 1.001)
