"""The workers: how far they fall behind on a busy machine, and what a histogram costs MLflow's."""

import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from _case import Case
from _loggers import DATABASE, Trackhub
from _offline import TRACKERS
from _points import check, values_at
from _report import Report
from _resources import cpu_seconds, workers

from trackhub import Histogram
from trackhub._delivery.cursor import Cursor
from trackhub._journal.folder import RunFolder
from trackhub._setup.targets import saved_targets
from trackhub.plugin import as_image

STEPS_PER_SECOND = 10
LAG_STEPS = 450
HISTOGRAM_TURNS = 10
HISTOGRAMS_PER_TURN = 30
_BUSY = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


def lag_turn() -> Iterator[dict[str, float]]:
    """For each tracker, the greatest age of a step that it had not yet acknowledged."""
    logger = Trackhub()
    logger.settle()
    folder = RunFolder(next(Path(".trackhub").glob("*/journal")).parent.absolute())
    targets = saved_targets(folder, print)
    others = [
        subprocess.Popen([sys.executable, "-c", _BUSY]) for _ in range(len(os.sched_getaffinity(0)) - 1)
    ]
    logged: list[tuple[float, int]] = []
    lags = dict.fromkeys(TRACKERS, 0.0)
    began = time.monotonic()
    for step in range(1, LAG_STEPS + 1):
        while (now := time.monotonic()) < began + step / STEPS_PER_SECOND:
            pass
        logger.log(values_at(step), step)
        logged.append((now, folder.size(1)))
        for target in targets:
            seen = Cursor.load(folder, target).seen
            oldest = next((at for at, size in logged if size > seen), now)
            lags[target.name] = max(lags[target.name], now - oldest)
    for process in others:
        process.kill()
        process.wait()
    logger.close()
    yield lags


def histogram_turn(tracking_uri: str) -> Iterator[float]:
    def log(count: int) -> None:
        for index in range(count):
            scale = random.uniform(0.1, 10)
            logger.run.step({f"layer_{index % 10}": Histogram([random.gauss(0, scale) for _ in range(2000)])})
        logger.settle()

    logger = Trackhub(trackers={"mlflow": {"tracking_uri": tracking_uri}})
    log(10)
    for _ in range(HISTOGRAM_TURNS):
        before = cpu_seconds(workers()["mlflow"])
        log(HISTOGRAMS_PER_TURN)
        yield (cpu_seconds(workers()["mlflow"]) - before) / HISTOGRAMS_PER_TURN
    logger.close()


def sdk_turn() -> Iterator[float]:
    """The CPU seconds in which MLflow's client stores the picture of a histogram that is drawn already."""
    import PIL.Image
    from mlflow import MlflowClient

    client = MlflowClient(DATABASE)
    run = client.create_run("0").info.run_id
    picture = PIL.Image.open(io.BytesIO(as_image(Histogram([random.gauss(0, 1) for _ in range(2000)])).data))
    client.log_image(run, picture, key="layer", step=0, synchronous=True)
    for first in range(1, HISTOGRAM_TURNS * HISTOGRAMS_PER_TURN, HISTOGRAMS_PER_TURN):
        began = time.process_time()
        for step in range(first, first + HISTOGRAMS_PER_TURN):
            client.log_image(run, picture, key="layer", step=step, synchronous=True)
        yield (time.process_time() - began) / HISTOGRAMS_PER_TURN


def histogram_ms(server_uri: str, server_folder: Path) -> list[float]:
    """The CPU time of one histogram: the worker's with SQLite, the worker's with a server, and the client's alone."""
    cases = [Case(histogram_turn, DATABASE), Case(histogram_turn, server_uri), Case(sdk_turn)]
    turns = [[case.turn() for case in cases] for _ in range(HISTOGRAM_TURNS)]
    for case in cases:
        case.finish()
    logged = HISTOGRAM_TURNS * HISTOGRAMS_PER_TURN + 10
    for store in (cases[0].folder, server_folder):
        if (stored := len(list(store.rglob("images/layer_*.png")))) != logged:
            sys.exit(f"MLflow in {store} holds {stored} of {logged} histograms.")
    return [statistics.mean(seconds) * 1e3 for seconds in zip(*turns, strict=True)]


def measure(report: Report) -> None:
    from mlflow_servers import Server

    case = Case(lag_turn)
    lags = case.turn()
    case.finish()
    check(case.folder, TRACKERS, LAG_STEPS)
    report.table(("Every core busy, 10 steps a second", "At most behind, s"), lags.items())
    report.at_most(
        "A tracker's lag with every core busy / the length of the training",
        max(lags.values()) * STEPS_PER_SECOND / LAG_STEPS,
        2 / 3,
    )

    with Server(Path(tempfile.mkdtemp(dir=Path.cwd()))) as server:
        costs = sqlite, _, alone = histogram_ms(server.uri, server.folder)
    labels = ("SQLite", "A server", "The client's `log_image` alone, SQLite")
    report.table(("A histogram in MLflow", "Worker CPU, ms"), zip(labels, costs, strict=True))
    report.at_most("CPU for a histogram in MLflow's default store / `log_image`", sqlite / alone, 0.5)
