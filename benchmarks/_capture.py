"""What `trackhub run` adds to each SDK's call for a scalar, and to the start of a Python that logs nothing."""

import itertools
import json
import math
import operator
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from statistics import median, quantiles
from subprocess import PIPE

from _calls import floor
from _case import Case
from _loop import STEP_SECONDS
from _points import NAMES
from _report import Report

import trackhub
from trackhub._capture import session

_SECONDS, _SECONDS_PER_TURN = 15, 0.005
Log = Callable[[float, int], object]


def _pytorch() -> Log:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter("logs")
    return lambda value, step: writer.add_scalar("loss", value, step)


def _tensorboardx() -> Log:
    from tensorboardX import SummaryWriter  # type: ignore[import-untyped]

    writer = SummaryWriter("logs")
    return lambda value, step: writer.add_scalar("loss", value, step)


def _wandb() -> Log:
    import wandb

    wandb.init(mode="offline")
    return lambda value, step: wandb.log({"loss": value}, step=step)


def _mlflow() -> Log:
    import mlflow

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.start_run()
    return lambda value, step: mlflow.log_metric("loss", value, step=step)


def _dvclive() -> Log:
    from dvclive.live import Live

    live = Live(save_dvc_exp=False, dvcyaml=None)

    def log(value: float, step: int) -> None:
        live.step = step
        live.log_metric("loss", value)

    return log


CALLS = {
    "PyTorch's `add_scalar`": _pytorch,
    "tensorboardX's `add_scalar`": _tensorboardx,
    "`wandb.log`": _wandb,
    "`mlflow.log_metric`": _mlflow,
    "`Live.log_metric`": _dvclive,
}


def _with_floor(log: Log) -> Log:
    write = floor()
    return lambda value, step: (log(value, step), write({"loss": value}, step))


def _idle_wrapper() -> float:
    """The µs that a call spends in capture's wrapper while capture is off."""

    class Writer:
        def log(self, name: str, value: float) -> None:
            pass

    def per_call() -> float:
        return median(timeit.repeat(lambda: writer.log("loss", 1.0), number=1000, repeat=51)) * 1000

    writer = Writer()
    bare = per_call()
    session.launched().wrap(Writer, "log", print)
    return per_call() - bare


def call_turns(label: str) -> Iterator[tuple[dict[str, list[float]], list[int]]]:
    """Yield the µs per call in each turn of each way, and the steps that were captured.

    The ways take short turns in one process, since two processes differ by more than the floor takes.
    """
    trackhub.capture(trackers=[])
    shared, log = session.launched().shared, CALLS[label]()
    calls = {"alone": log, "floor": _with_floor(log), "captured": log}
    # Back to back, a writer's full queue would set the pace, and the floor would add less than nothing. So a writer's
    # turn is a training step's pause, and then that step's scalars.
    is_writer = CALLS[label] in (_pytorch, _tensorboardx)
    pause, most_calls = (STEP_SECONDS, len(NAMES)) if is_writer else (0, math.inf)
    times: dict[str, list[float]] = {way: [] for way in calls}
    log(1.0, step := 1)
    captured, until = [step], time.monotonic() + _SECONDS
    orders = itertools.takewhile(
        lambda _: time.monotonic() < until, itertools.cycle(itertools.permutations(times))
    )
    for way in itertools.chain.from_iterable(orders):
        shared.is_on, call = way == "captured", calls[way]
        time.sleep(pause)
        first, began = step, time.perf_counter()
        while (spent := time.perf_counter() - began) < _SECONDS_PER_TURN and step - first < most_calls:
            step += 1
            call(1 / step, step)
        times[way].append(spent / (step - first) * 1e6)
        captured += range(first + 1, step + 1) if shared.is_on else ()
    # The other ways have gone through the wrapper too, and that time is capture's.
    shared.is_on = False
    wrapper = _idle_wrapper()
    shared.is_on = True
    for way in ("alone", "floor"):
        times[way] = [each - wrapper for each in times[way]]
    yield times, captured


def _call(label: str) -> tuple[float, float, float, float]:
    """The µs alone, what capture adds, what the floor adds, and the least difference that the turns can resolve."""
    case = Case(call_turns, label)
    times, steps = case.turn()
    case.finish()
    [journal] = case.folder.glob(".trackhub/*/journal")
    stored = [step for step, _ in trackhub.read(journal.parent).series("loss")]
    assert stored == steps, f"{label} was not captured whole"
    captured, least = (list(map(operator.sub, times[way], times["alone"])) for way in ("captured", "floor"))
    low, _, high = quantiles(least)
    standard_error = 0.93 * (high - low) / len(least) ** 0.5  # Of a median, from the quartiles.
    return median(times["alone"]), median(captured), median(least), standard_error


def _start(command: list[str], environ: Mapping[str, str], code: str = "pass") -> float:
    began = time.perf_counter()
    subprocess.run([*command, "-c", code], env=environ, check=True, stderr=subprocess.DEVNULL)
    return (time.perf_counter() - began) * 1000


def _starts() -> list[float]:
    """The ms of a Python alone, of one that imports wrapt, of one below `trackhub run`, and of the whole command."""
    launcher = [sys.executable, "-m", "trackhub", "run", "--to", "none", "--", sys.executable]
    show = "import json, os; print(json.dumps(dict(os.environ)), flush=True); input()"
    with subprocess.Popen([*launcher, "-c", show], stdin=PIPE, stdout=PIPE, stderr=PIPE) as script:
        assert script.stdout
        below = json.loads(script.stdout.readline())
        python = [sys.executable]
        ways = [
            (python, os.environ, "pass"),
            (python, os.environ, "import wrapt"),
            (python, below, "pass"),
            (launcher, os.environ, "pass"),
        ]
        turns = [[_start(*way) for way in ways] for _ in range(15)]
        script.communicate(b"\n")
    return [median(each) for each in zip(*turns, strict=True)]


def measure(report: Report) -> None:
    calls = {label: _call(label) for label in CALLS}
    rows = ((label, *figures) for label, figures in calls.items())
    report.table(("µs per call", "Alone", "Capture adds", "The floor adds", "Standard error"), rows)
    for label, (_, added, least, error) in calls.items():
        # Beside a slow SDK's call, the floor is lost in the scatter, and can come out below zero.
        report.at_most(f"{label}, times what the floor adds", added / max(least, error), 5)
    starts = _, with_wrapt, below, _ = _starts()
    labels = ("Alone", "Importing wrapt", "Below `trackhub run`", "With the start of `trackhub run` itself")
    report.table(("`python -c pass`", "ms"), zip(labels, starts, strict=True))
    report.at_most("A Python that logs nothing, times one that imports wrapt", below / with_wrapt, 1.5)
