"""Offline runs after kills, lost cursors and late syncs."""

import os
import shutil
import signal
from itertools import pairwise
from pathlib import Path

import PIL.Image
import psutil
import pytest
from scripts import command, eventually, python
from trackhub_wandb._format.records import entries
from trackhub_wandb._store import offline
from wandb_store import contents, offline_runs, stored_runs
from wandb_stub import Stub
from wandb_support import INLINE, cursor, environment, pointing_at, points, steps

import trackhub


def log_some(run, steps):
    for step in steps:
        run.step({"loss": step})
        if step % 100 == 0:
            run.log(
                {"pic": trackhub.Image(PIL.Image.new("L", (2, 2))), "table": trackhub.Table({"x": [step]})}
            )
            Path("model.pt").write_bytes(b"model %d" % step)
            run.log_artifact("model.pt", type="model")
            Path("last.pt").write_bytes(b"checkpoint %d" % step)
            run.log_checkpoint("last.pt", metric="loss", mode="max")


def assert_once(last_step):
    (stored,) = stored_runs(Path())
    hundreds = list(range(100, last_step + 1, 100))
    assert stored.series["loss"] == [(step, step) for step in range(1, last_step + 1)]
    assert stored.media == {"pic": hundreds, "table": hundreds}
    assert stored.files["model.pt"] == [b"model %d" % step for step in hundreds]
    (files,) = offline_runs().values()
    assert [contents(best) for best in files.versions("best")] == [{"last.pt": b"checkpoint %d" % last_step}]
    assert len([each for each in files.artifacts if each.type == "run_table"]) == len(hundreds)
    return stored


def own_worker():
    children = psutil.Process().children()
    (worker,) = (each for each in children if "wandb" in each.cmdline() and each.cwd() == os.getcwd())
    return worker


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_wandb_sync_takes_the_files():
    with trackhub.start("demo", trackers=["wandb"]) as run:
        log_some(run, range(1, 101))
        run.wait(120)
        worker = own_worker()
        (file,) = Path("wandb").glob("offline-run-*/*.wandb")
        size = file.stat().st_size
        log_some(run, range(101, 601))
        eventually(lambda: file.stat().st_size > size)
        worker.suspend()
        with file.open("ab") as torn:
            torn.write(bytes(100))  # As a power cut leaves it.
        worker.kill()
        log_some(run, range(601, 701))
    assert assert_once(700).status == "finished"

    stub = Stub()
    try:
        result = python("-m", "wandb", "sync", "wandb", env=environment(**pointing_at(stub)))
        assert "ERROR" not in result.stderr
        hosted = stub.runs[run.id]
        assert hosted.series("loss") == [(step, step) for step in range(1, 701)]
        assert hosted.state == "finished"
        assert [each.files for each in stub.versions if "best" in each.aliases] == [
            {"last.pt": b"checkpoint 700"}
        ]
        assert [each.files for each in stub.committed("model.pt")] == [
            {"model.pt": b"model %d" % step} for step in range(100, 701, 100)
        ]
        assert [each.files for each in stub.committed("checkpoint")] == [{"last.pt": b"checkpoint 700"}]

        # The other way of uploading finds it all there.
        command("sync", run.id, "--to", "wandb", env=environment(**pointing_at(stub)))
        assert len(hosted.series("loss")) == 700
    finally:
        stub.stop()


@pytest.mark.slow
def test_a_dead_core_is_replaced(stub):
    with trackhub.start("demo", trackers=["wandb"], timeout=120) as run:
        steps(run, range(1, 101))
        run.wait(120)
        (core,) = own_worker().children()
        core.kill()
        steps(run, range(101, 201))
    assert (stub.runs[run.id].series("loss"), stub.runs[run.id].state) == (points(200), "finished")


def test_a_killed_trainer_with_an_inline_tracker_is_completed_by_sync():
    script = """
import os, psutil, trackhub
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
run = trackhub.start("demo", id="job", trackers={"wandb": {"inline": True}})
for step in range(1, 501):
    run.step({"loss": step})
# Paused, the SDK's process outlives the trainer for as long as the test likes, with rows still to write.
(core,) = (each for each in psutil.Process().children() if each.name() == "wandb-core")
core.suspend()
open("core", "w").write(str(core.pid))
os.kill(os.getpid(), 9)
"""
    python("-c", script, status=-signal.SIGKILL, env=environment())
    # As a kill inside wandb.init() leaves it.
    empty = Path("wandb/offline-run-20200101_000000-job")
    empty.mkdir()
    (empty / "run-job.wandb").touch()
    core = psutil.Process(int(Path("core").read_bytes()))
    try:
        command("sync", env=environment())
        before = {file: file.read_bytes() for file in Path("wandb").glob("offline-run-*/*.wandb")}
    finally:
        core.resume()
    eventually(lambda: not core.is_running() or core.status() == psutil.STATUS_ZOMBIE)
    assert {file: file.read_bytes() for file in before} == before
    (stored,) = stored_runs(Path())
    assert (stored.series, stored.status) == ({"loss": [(n, n) for n in range(1, 501)]}, "killed")
    assert not empty.exists()


@pytest.mark.essential
def test_starting_over_adds_nothing():
    with trackhub.start("demo", config={"epochs": 5}, trackers=INLINE) as run:
        log_some(run, range(1, 101))
        state = run.state_dict()
        run.finish(status="failed")
    with trackhub.start("demo", config={"epochs": 8}, trackers=INLINE, resume=state) as run:
        log_some(run, range(101, 201))
    cursor(run).unlink()
    command("sync", run.dir, env=environment())
    stored = assert_once(200)
    assert (stored.status, stored.params, stored.summary["loss"]) == ("finished", {"epochs": 8}, 200)
    assert list(offline_runs()[run.id].header.tags) == []


def test_a_late_attempt_leaves_the_newer_one_in_place():
    with trackhub.start("demo", config={"epochs": 5, "only": 1}, trackers=[], dir="old") as old:
        log_some(old, range(1, 101))
        old.log_summary({"score": 1, "extra": 2})
        state = old.state_dict()
        old.finish(status="failed")
    with trackhub.start("demo", config={"epochs": 8}, trackers=INLINE, resume=state) as run:
        log_some(run, range(101, 201))
        run.log_summary({"score": 9})
    command("sync", str(old.dir), "--to", "wandb", env=environment())
    (stored,) = stored_runs(Path())
    assert sorted(stored.series["loss"]) == [(step, step) for step in range(1, 201)]
    assert (stored.status, stored.params) == ("finished", {"epochs": 8, "only": 1})
    assert [stored.summary[key] for key in ("loss", "score", "extra")] == [200, 9, 2]
    assert [contents(best) for best in offline_runs()[run.id].versions("best")] == [
        {"last.pt": b"checkpoint 200"}
    ]


@pytest.mark.parametrize("lost", ["loss", "table"])
def test_a_file_that_ends_just_before_a_row(lost):
    with trackhub.start("demo", trackers=INLINE) as run:
        log_some(run, range(1, 101))
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    ends = [before.end for before, each in pairwise(entries(file)) if f'"{lost}"' in str(each.record.history)]
    os.truncate(file, ends[-1])
    cursor(run).unlink()
    trackhub.start("demo", trackers=INLINE, id=run.id).finish()
    assert_once(100)


def test_a_bookmark_is_used_only_while_it_fits_the_folders(monkeypatch):
    monkeypatch.setattr(offline, "_BOOKMARK_EVERY_BYTES", 10_000)
    with trackhub.start("demo", trackers=INLINE) as run:
        log_some(run, range(1, 101))
        state = run.state_dict()
    assert Path("wandb/trackhub", f"{run.id}.json").exists()
    cursor(run).unlink()
    with trackhub.start("demo", trackers=INLINE, resume=state) as run:
        log_some(run, range(101, 201))
    assert_once(200)

    for folder in offline_runs()[run.id].folders:
        shutil.rmtree(folder)
    cursor(run).unlink()
    trackhub.start("demo", trackers=INLINE, id=run.id).finish()
    assert offline_runs()[run.id].series("loss") == [(step, step) for step in range(1, 201)]


def test_rows_stay_small_however_many_attempts_there_were():
    for _ in range(6):
        with trackhub.start("demo", id="job", trackers=INLINE) as run:
            run.step({"loss": 1})
    sizes = [len(row["_trackhub"]) for row in offline_runs()["job"].rows]
    assert len(sizes) == 6
    assert max(sizes) < 3 * sizes[0]
