"""`trackhub report` on 100 long runs, and `trackhub export` of 10 million points."""

import math
import os
import random
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from _case import Case, peak_memory
from _report import Report

import trackhub
from trackhub._cli import app
from trackhub._journal.folder import RunFolder
from trackhub._reading import outline, outline_cache

RUNS, STEPS, EXPORTED_RUNS = 100, 100_000, 25
NAMES = ("train/loss", "train/acc", "grad_norm", "lr")


def record() -> None:
    """One journal, and links to it. Each copy gets the cache that a tracker's worker would have left."""
    noise = random.Random(0)
    with trackhub.start("bench", id="run-0", trackers=[]) as run:
        for step in range(1, STEPS + 1):
            run.step({name: math.exp(-step / 30_000) + noise.gauss(0, 0.05) for name in NAMES})
    summed_up = outline.outline_of(RunFolder(run.dir))
    for number in range(1, RUNS):
        copy = run.dir.with_name(f"run-{number}")
        shutil.copytree(run.dir / "journal", copy / "journal", copy_function=os.link)
        outline_cache.store(RunFolder(copy), summed_up)


def command_turn(*words: str) -> Iterator[tuple[float, float]]:
    app(words, standalone_mode=False)
    yield time.process_time(), peak_memory()


def cost_of(*words: str) -> tuple[float, float]:
    case = Case(command_turn, *words, "--dir", os.path.abspath(".trackhub"))
    seconds, memory = case.turn()
    case.finish()
    return seconds, memory


class Painted(NamedTuple):
    page: Any
    faults: list[object]
    seconds: float
    cpu_seconds: float


def painted(browser: Any, path: Path) -> Painted:
    from browser import open_report

    def cpu_seconds() -> float:
        processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
        return float(sum(process["cpuTime"] for process in processes))

    began, used = time.perf_counter(), cpu_seconds()
    page, faults = open_report(browser, path)
    page.screenshot()
    return Painted(page, faults, time.perf_counter() - began, cpu_seconds() - used)


def measure(report: Report) -> None:
    import pyarrow.parquet
    from browser import chromium, traces

    record()
    page_file, points = Path("report.html").absolute(), Path("points.parquet").absolute()
    exported = [f"run-{number}" for number in range(EXPORTED_RUNS)]
    reporting = cost_of("report", "--out", str(page_file))
    exporting = cost_of("export", *exported, "--out", str(points))
    cost_of("report", "run-0", "--out", os.path.abspath("one.html"))
    with chromium() as browser:
        # The first page also pays for the browser's start.
        _, one, many = (painted(browser, path) for path in (Path("one.html"), Path("one.html"), page_file))
        lines = traces(many.page, NAMES[0])
    values = [value for _, value in trackhub.read("run-0").series(NAMES[0])]
    extremes = min(values), max(values)

    report.table(
        ("Command", "CPU seconds", "Peak memory, MB"),
        [("`report`, 100 runs of 100,000 steps", *reporting), ("`export`, 10 million points", *exporting)],
    )
    report.at_most("The report, in MB", page_file.stat().st_size / 1e6, 20)
    report.at_least(
        "Curves with their extremes",
        sum((min(each["y"]), max(each["y"])) == extremes for each in lines),
        RUNS,
    )
    report.table(
        ("Chromium paints a report of", "Seconds", "CPU seconds"),
        [("One run", one.seconds, one.cpu_seconds), ("100 runs", many.seconds, many.cpu_seconds)],
    )
    report.at_most("Painting 100 runs, times the CPU of one", many.cpu_seconds / one.cpu_seconds, 5)
    report.at_most("Errors and requests of the page", len(many.faults), 0)
    report.at_least("Points exported", pyarrow.parquet.read_metadata(points).num_rows, 10_000_000)
    report.at_most("The export's peak memory, in MB", exporting[1], 300)
