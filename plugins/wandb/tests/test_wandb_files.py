"""An offline run's files, when they are deleted or cannot be copied, and when the clock steps back."""

import os
import shutil
import time
from functools import partial
from pathlib import Path
from statistics import median

import wandb
from scripts import command
from trackhub_wandb._store import staging
from wandb_store import contents, offline_runs, read_records
from wandb_support import INLINE, environment, file, picture, steps

import trackhub


def test_clean_keeps_what_was_deleted_and_sync_again_restores_it(monkeypatch, caplog, request):
    wandb.teardown()
    request.addfinalizer(wandb.teardown)
    monkeypatch.setenv("HOME", str(Path(file("a-file", ""), "home").absolute()))  # Nobody can write there.
    with trackhub.start("demo", trackers=INLINE, strict=True) as run:
        run.step({"score": 1, "pic": picture(), "table": trackhub.Table({"x": [1]})})
        for text, aliases in [("old", ["baseline", "prod"]), ("new", ["prod"])]:
            run.log_artifact(file("model.pt", text), name="my model", type="model", aliases=aliases)
        run.log_summary({"score": 9})
        run.step({"score": 2})
        run.finish(status="failed")
    assert caplog.text.count("'my model' is stored as") == 1
    (stored,) = offline_runs().values()
    assert (len(stored.folders), stored.summary["score"]) == (1, 9)
    (table,) = (each for each in stored.artifacts if each.type == "run_table")
    assert b'"data": [[1]]' in contents(table)["table.table.json"]

    (stored.folders[0] / "files" / stored.summary["pic"]["path"]).unlink()
    shutil.rmtree(Path(stored.versions("baseline")[0].manifest.contents[0].local_path).parent)
    assert "kept" in command("clean", run.id, "--older-than", "0", env=environment()).stdout
    command("sync", run.id, "--to", "wandb", "--again", env=environment())
    (stored,) = offline_runs().values()
    assert stored.file(stored.summary["pic"]).startswith(b"\x89PNG")
    assert [(contents(each), sorted(each.aliases)) for each in stored.versions()] == [
        ({"model.pt": b"new"}, ["latest", "prod"]),
        ({"model.pt": b"old"}, ["baseline", "latest"]),
    ]
    assert (len(stored.series("pic")), stored.exit_code) == (1, 1)


def test_a_copy_that_fails_until_after_the_end_holds_up_nothing(monkeypatch):
    def copy(source, target, share):
        if [each.exit_code for each in offline_runs().values()] != [1]:
            raise PermissionError("not yet")
        real(source, target)

    real = staging.copy
    monkeypatch.setattr(staging, "copy", copy)
    run = trackhub.start("demo", trackers=INLINE)
    run.log_artifact(file("model.pt", "weights"))
    steps(run, [1])
    assert run.finish(status="failed")["wandb"].state == "delivered"
    (stored,) = offline_runs().values()
    assert (stored.series("loss"), stored.exit_code) == ([(1, 1)], 1)
    assert [contents(each) for each in stored.versions()] == [{"model.pt": b"weights"}]


def test_a_worker_keeps_files_that_come_last_in_the_same_folder():
    with trackhub.start("demo", trackers=["wandb"]) as run:
        for number in range(3):
            run.step({"loss": number})
            run.log_checkpoint(file("last.pt", f"{number}"), metric="loss", mode="min")
            run.log_artifact(file("notes.txt", f"{number}"))
    (stored,) = offline_runs().values()
    assert (len(stored.folders), stored.exit_code) == (1, 0)
    assert [contents(each) for each in stored.versions("last")] == [{"last.pt": b"2"}]
    notes = [contents(each)["notes.txt"] for each in stored.versions() if each.name == "notes.txt"]
    assert notes == [b"0", b"1", b"2"]


def test_a_clock_that_steps_back_changes_no_order(monkeypatch):
    def improve(run, loss):
        run.step({"loss": loss})
        run.log_checkpoint(file("last.pt", f"{loss}"), metric="loss", mode="min")

    with trackhub.start("demo", config={"epochs": 5}, trackers=INLINE) as run:
        improve(run, 3)
        state = run.state_dict()
        improve(run, 2)
        run.finish(status="killed")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 900)
    with trackhub.start("demo", config={"epochs": 8}, trackers=INLINE, resume=state, timeout=0.1) as run:
        improve(run, 1)
        monkeypatch.setattr(time, "time", lambda: now() - 1800)
        improve(run, 0)
        assert "clock is behind" in run.finish()["wandb"].error
    command("sync", env=environment())  # In this process, the clock has caught up.
    (stored,) = offline_runs().values()
    assert [contents(each) for each in stored.versions("best")] == [{"last.pt": b"0"}]
    assert (stored.exit_code, stored.config["epochs"], list(stored.header.tags)) == (0, 8, ["rewound-to-1"])


def test_an_artifact_costs_the_same_however_many_came_before(monkeypatch):
    looks = []
    for name in ("stat", "scandir"):
        monkeypatch.setattr(os, name, partial(_counted, getattr(os, name), looks))
    with trackhub.start("demo", trackers=INLINE) as run:
        counts = []
        for number in range(60):
            looks.clear()
            run.log_artifact(file("tiny.txt", f"{number}"), name=f"tiny-{number}")
            counts.append(len(looks))
            if number == 40:
                run.wait(120)
    assert median(counts[-10:]) < 1.2 * median(counts[1:11])
    assert len(offline_runs()[run.id].versions()) == 60


def _counted(function, looks, *args, **kwargs):
    looks.append(None)
    return function(*args, **kwargs)


def test_a_folder_whose_name_looks_like_a_pattern():
    with trackhub.start("demo", trackers={"wandb": {"inline": True, "dir": "runs[1]"}}, strict=True) as run:
        run.log({"pic": picture()})
    (folder,) = Path("runs[1]/wandb").glob("offline-run-*")
    announced = [
        file.path for each in read_records(folder / f"run-{run.id}.wandb") for file in each.files.files
    ]
    assert [path for path in announced if path.startswith("media/images/pic_")]
