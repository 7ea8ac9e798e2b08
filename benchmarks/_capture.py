"""What `trackhub run` adds to each SDK's call for a scalar, and to the start of a Python that logs nothing."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from statistics import median, quantiles
from subprocess import PIPE

from _calls import floor
from _case import Case
from _report import Report

import trackhub

_TURNS = 31
_SECONDS_PER_TURN = 0.05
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


def call_turns(label: str, way: str) -> Iterator[tuple[float, int]]:
    """Yield the µs per call, and the number of calls so far."""
    if way == "captured":
        trackhub.capture(trackers=[])
    log = _with_floor(CALLS[label]()) if way == "floor" else CALLS[label]()
    log(1.0, step := 1)
    for _ in range(_TURNS):
        began, first = time.perf_counter(), step
        while (spent := time.perf_counter() - began) < _SECONDS_PER_TURN:
            step += 1
            log(1 / step, step)
        yield spent / (step - first) * 1e6, step


def _call(label: str) -> tuple[float, float, float, float]:
    """The µs alone, what capture adds, what the floor adds, and the least difference that the turns can resolve.

    Turns are paired, since a machine's speed drifts.
    """
    cases = [Case(call_turns, label, way) for way in ("alone", "captured", "floor")]
    turns = [[case.turn() for case in cases] for _ in range(_TURNS)]
    for case in cases:
        case.finish()
    [journal] = cases[1].folder.glob(".trackhub/*/journal")
    steps = [step for step, _ in trackhub.read(journal.parent).series("loss")]
    assert steps == list(range(1, turns[-1][1][1] + 1)), f"{label} was not captured whole"
    captured, least = (median(turn[way][0] - turn[0][0] for turn in turns) for way in (1, 2))
    low, _, high = quantiles(turn[2][0] - turn[0][0] for turn in turns)
    standard_error = 0.93 * (high - low) / _TURNS**0.5  # Of a median, from the quartiles.
    return median(turn[0][0] for turn in turns), captured, least, standard_error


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
