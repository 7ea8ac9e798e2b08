"""Runs that a release began are finished by today's code, and no point arrives twice."""

import json
from pathlib import Path

import pytest
from all_stores import only_run
from released import unpack
from scripts import command

import trackhub

LOSS = [(step, 10 - step) for step in range(1, 7)]


@pytest.mark.parametrize("options", [[], ["--again", "--to", "dvclive,mlflow,tensorboard,wandb"]])
def test_a_delivery_that_was_behind_catches_up(options):
    unpack("behind")
    command("sync", "job", *options)
    for tracker, run in only_run().items():
        assert run.status == "finished", tracker
        assert run.series["loss"] == LOSS, tracker
        assert run.media["note"] == [2, 4, 6], tracker
    command("verify", "job")


def test_a_killed_run_resumes_from_its_state():
    unpack("killed")
    with trackhub.start(resume=json.loads(Path("state.json").read_bytes())) as run:
        for _ in range(3):
            run.step({"loss": -1})
    resumed = [(5, -1), (6, -1), (7, -1)]
    assert trackhub.read("job").series("loss") == LOSS[:4] + resumed
    for tracker, stored in only_run().items():
        # MLflow and W&B cannot delete a point.
        kept = LOSS if tracker in ("mlflow", "wandb") else LOSS[:4]
        assert stored.status == "finished", tracker
        assert sorted(stored.series["loss"]) == sorted(kept + resumed), tracker
    command("verify", "job")


def all_points():
    return {run.id: {name: run.series(name) for name in run.series_names} for run in trackhub.runs()}


def test_imported_logs_are_not_imported_again():
    unpack("imported")
    before = all_points()
    command("import", "logs", "logs/a/progress.csv", "logs/b/progress.csv", "--to", "tensorboard")
    assert len(before) == 6
    assert all_points() == before
