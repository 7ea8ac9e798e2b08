"""Real workers and the default database."""

import os
import subprocess
import sys

import pytest
from mlflow_store import stored_runs
from mlflow_support import Place, file, new_database, paused
from scripts import command, eventually

import trackhub

JOB = """
import pathlib, sys, trackhub
with trackhub.start("demo", name=sys.argv[1], trackers=["mlflow"]) as run:
    run.step({"loss": 1})
    run.log_artifact("notes.txt")
    assert run.wait(400)["mlflow"].state == "delivered"
assert "mlflow" not in sys.modules
"""


@pytest.mark.slow
def test_jobs_that_start_at_once_share_one_new_database(tmp_path):
    file("notes.txt", b"notes")
    # What a worker leaves when it is killed while MLflow creates the database.
    file(".mlflow.db.draft/mlflow.db", b"half a database")
    jobs = [subprocess.Popen([sys.executable, "-c", JOB, name]) for name in "abc"]
    assert [job.wait() for job in jobs] == [0, 0, 0]

    found = sorted((run.name, run.status, run.series, run.files) for run in stored_runs(tmp_path))
    assert found == [(name, "finished", {"loss": [(1, 1)]}, {"notes.txt": [b"notes"]}) for name in "abc"]
    assert len(Place(f"sqlite:///{tmp_path}/mlflow.db", "demo").runs()) == 3
    assert sorted(os.listdir()) == [".trackhub", "mlartifacts", "mlflow.db", "notes.txt"]


def test_a_sync_from_another_folder_puts_files_beside_the_database(tmp_path, monkeypatch):
    project, elsewhere = tmp_path / "my runs é", tmp_path / "elsewhere"
    project.mkdir(), elsewhere.mkdir()
    new_database(project)
    monkeypatch.chdir(project)
    with paused(), trackhub.start("demo", trackers={"mlflow": {"inline": True}}) as run:
        run.log_artifact(file("notes.txt", b"notes"))

    environment = {**os.environ, "MLFLOW_TRACKING_URI": "sqlite:///other.db"}
    command("sync", run.dir, cwd=elsewhere, env=environment)
    assert [path.read_bytes() for path in project.glob("mlartifacts/*/artifacts/files/*")] == [b"notes"]
    assert list(elsewhere.iterdir()) == []


def test_one_point_arrives_unasked_and_a_killed_trainer_ends_its_run(tmp_path):
    place = Place(new_database(tmp_path), "demo")
    code = (
        "import trackhub; run = trackhub.start('demo', trackers=['mlflow']); run.step({'loss': 1}); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as trainer:
        eventually(lambda: place.runs() and place.run.data.metrics)
        assert place.stored().status == "running"
        trainer.kill()
    eventually(lambda: place.stored().status == "killed")
    assert place.stored().series == {"loss": [(1, 1)]}
