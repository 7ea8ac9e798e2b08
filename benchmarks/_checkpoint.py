"""What a large checkpoint costs the trainer."""

import os
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from _case import Case, peak_memory
from _loggers import Trackhub
from _report import Report

CHECKPOINT_MB = 1000


def checkpoint_turn() -> Iterator[tuple[float, float, float]]:
    with open("last.pt", "wb") as file:
        for _ in range(CHECKPOINT_MB):
            file.write(os.urandom(1_000_000))
    logger = Trackhub(trackers=["tensorboard"])
    logger.settle()
    peak_before = peak_memory()
    copies, calls = [], []
    for epoch in range(7):
        # Other weights, since an equal checkpoint would share the last one's bytes.
        with open("last.pt", "r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(os.urandom(8))
        # So that neither waits for the other's bytes to be written.
        os.sync()
        began = time.perf_counter()
        shutil.copyfile("last.pt", f"copy-{epoch}.pt")
        copies.append(time.perf_counter() - began)
        Path(f"copy-{epoch - 1}.pt").unlink(missing_ok=True)
        os.sync()
        began = time.perf_counter()
        logger.run.log_checkpoint("last.pt", score=epoch, mode="max")
        calls.append(time.perf_counter() - began)
        logger.settle()
    growth = peak_memory() - peak_before
    logger.close()
    yield statistics.median(copies), statistics.median(calls), growth


def measure(report: Report) -> None:
    case = Case(checkpoint_turn)
    copy, call, growth = case.turn()
    case.finish()
    report.table(
        ("A 1 GB checkpoint", "Seconds"), [("shutil.copyfile", copy), ("run.log_checkpoint()", call)]
    )
    report.at_most("log_checkpoint() / a plain copy", call / copy, 1.2)
    report.at_most("Growth of the trainer's peak memory / the checkpoint", growth / CHECKPOINT_MB, 0.01)
