"""Attempts of one run whose ids and times never change, and a way to play them into a tracker.

Each plugin's `tests/fixtures/format-1` is what release 0.1.0 stored for FIRST and SECOND, so leave those as they are.
"""

import inspect
import itertools
from pathlib import Path
from types import SimpleNamespace

from scripts import eventually

from trackhub import Text
from trackhub.plugin import Artifact, Media, RecordId, Row

# An attempt's start is also the value of each of its points.
FIRST = {"started": 1000.0, "rewind": None, "steps": [1, 2, 3], "status": "killed"}
SECOND = {"started": 2000.0, "rewind": 2, "steps": [3, 4], "status": "failed"}
THIRD = {"started": 3000.0, "rewind": 4, "steps": [5], "status": "finished"}


def deliver(tracker, state, *, started, rewind, steps, status):
    environment = {"host": "node", "user": "user", "program": "train.py"}
    run = SimpleNamespace(
        id="job", project="demo", name="job", group=None, tags=(), parent=None, edit_only=False
    )
    vars(run).update(created=1000.0, started=started, environment=environment, state=state, warn=print)
    vars(run).update(is_awaited=True, acknowledge_later=lambda: lambda: None)
    run.dir = Path("journal")
    deferred = []
    run.defer = lambda label, work: deferred.append(work)
    positions = itertools.count()

    def call(hook, **arguments):
        if method := getattr(tracker, hook, None):
            arguments["run"] = run
            return method(**{name: arguments[name] for name in inspect.signature(method).parameters})

    def stamp(step):
        position = next(positions)
        return {"id": RecordId(f"s{started:.0f}", position), "step": step, "time": started + 1 + position}

    call("on_open")
    try:
        call("on_pretrain_routine_start")
        call("on_params", params={"lr": started})
        if rewind is not None:
            call("on_rewind", step=rewind, time=started + 0.5, checkpoints=[])
        for step in steps:
            call("on_scalars", rows=[Row(**stamp(step), epoch=None, values={"loss": started, "a*": 1.0})])
        call("on_media", media=Media(**stamp(steps[0]), epoch=None, name="note", value=Text(str(started))))
        file = {"type": "model", "path": Path("weights.pt"), "order": (started, 10**10 + 1)}
        file["path"].write_bytes(b"%d" % started)
        call("on_artifact", artifact=Artifact(**stamp(steps[-1]), **file, name="model", aliases=["live"]))
        best = stamp(steps[-1]) | {"id": RecordId(f"c{started:.0f}.best", 0), "slot": "best"}
        call("on_artifact", artifact=Artifact(**best, **file, name="checkpoint", aliases=["best"]))
        call("on_run_end", status=status, time=started + 100, uploading=False)
        for work in deferred:
            call("on_deferred", work=work)
        eventually(lambda: call("on_flush") is not False)
    finally:
        call("on_close")
