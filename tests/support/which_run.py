"""Which run an adapter's resume belongs to: one check of both directions, for any framework."""

import contextlib
import shutil
from pathlib import Path

import trackhub


class Preempted(Exception):
    pass


class Launch:
    """A callback that notes the run, and ends the job once it has logged the step `dies_at`."""

    def __init__(self, dies_at):
        self.dies_at, self.run = dies_at, None

    @trackhub.hookimpl
    def on_open(self, run):
        self.run = run

    @trackhub.hookimpl
    def on_scalars(self, rows):
        if self.dies_at and rows[-1].step >= self.dies_at:
            self.dies_at = None
            raise Preempted


def launched(script, dies_at=None, **arguments):
    launch = Launch(dies_at)
    with contextlib.suppress(Preempted):
        script(trackers=[], plugins=[launch], **arguments)
    launch.run.finish("killed")  # If the framework has reported no end.
    return trackhub.read(launch.run.id)


def check_which_run(script, series, *, saves_every=1, preemptions=10, folder="saved"):
    """`script(**start_arguments)` goes on from its latest checkpoint in `folder`, to a step past the last preemption.

    It stays one run however often it is preempted. From an early checkpoint, another name or param makes a fork.
    """

    def config(job, lr=0.1):
        return {"job": job, "scratch": f"/scratch/{job}", "rate": lr}

    first = launched(script, saves_every + 1, config=config(1))
    shutil.copytree(folder, "early")
    for job in range(2, preemptions + 1):
        assert launched(script, job * saves_every + 1, config=config(job)).id == first.id
    base = launched(script, config=config(0))
    steps = [step for step, _ in base.series(series)]
    assert (base.id, base.name, base.status, base.forked_from) == (first.id, first.name, "finished", None)
    assert steps == list(range(1, steps[-1] + 1))

    journal = {path: path.read_bytes() for path in Path(".trackhub", base.id).glob("journal/*.journal")}
    for arguments in {"name": "low-lr", "config": config(0)}, {"config": config(0, lr=0.01)}:
        shutil.rmtree(folder)
        shutil.copytree("early", folder)
        fork = launched(script, **arguments)
        parent, at = fork.forked_from
        assert (parent, fork.status) == (base.id, "finished")
        assert fork.name == arguments.get("name", fork.name)
        assert fork.series(series)[:at] == base.series(series)[:at] != []
        assert [step for step, _ in fork.series(series)] == steps
    assert {
        path: path.read_bytes() for path in Path(".trackhub", base.id).glob("journal/*.journal")
    } == journal
