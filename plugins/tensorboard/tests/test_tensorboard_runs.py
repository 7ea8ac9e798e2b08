"""What ends up in a run's folder."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from scripts import python
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard_store import notes, read_run, stored_runs, values_in
from trackhub_tensorboard import TensorBoardTracker
from trackhub_tensorboard._store.scalar_events import Layout

import trackhub
from trackhub.plugin import SetupError


def start(project="p", **options):
    return trackhub.start(project, trackers={"tensorboard": {"inline": True}}, strict=True, **options)


def only_run():
    [run] = stored_runs(Path())
    return run


def only_folder():
    [folder] = Path("runs").glob("*/*")
    return folder


def test_a_worker_needs_neither_torch_nor_numpy_nor_the_trainer_to_import_tensorboard(tmp_path, monkeypatch):
    for name in ("torch", "tensorflow", "numpy"):
        Path(f"{name}.py").write_text("raise SystemExit('imported')", encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = """
import os, sys
# The trainer needs NumPy for its curve. Its worker still finds the stand-ins first.
sys.path[:], path = [each for each in sys.path if each not in ("", os.getcwd())], sys.path[:]
import numpy, trackhub
sys.path[:] = path
with trackhub.start("p", name="n", config={"lr": 0.5}, trackers=["tensorboard"], strict=True) as run:
    run.step({"loss": 2, "curve": trackhub.Curve([0, 1], [0, 1])})
assert "tensorboard" not in sys.modules
"""
    python("-c", script)
    run = only_run()
    assert (run.name, run.status, run.params) == ("n", "finished", {"lr": 0.5})
    assert (run.series, run.media) == ({"loss": [(1, 2)]}, {"curve": [1]})
    assert notes(only_folder(), "info")[-1]["command"].count("-c")


@pytest.mark.parametrize("folder", ["file/below", "s3://bucket/runs", None])
def test_a_folder_that_cannot_work_is_refused(folder):
    Path("file").touch()
    with pytest.raises(SetupError, match="Choose another"):
        TensorBoardTracker(dir=folder).on_configure()


def test_any_name_is_kept_and_nothing_leaves_the_folder():
    names = ["mem (MB)", "r@10", "r#10", "time", "time/load", "step", "../x", "n" * 300, "损失"]
    with start("../out/exp", name="../tfevents/" + "é" * 200) as run:
        run.step(dict.fromkeys([*names, "~summary/a"], 1))
        run.log({"../../t": trackhub.Table([[1]])})
    assert only_run().series == {name: [(1, 1)] for name in [*names, "_~summary/a"]}
    assert {path.name for path in Path().iterdir()} == {"runs", ".trackhub"}
    assert len(list(only_folder().glob("media/*/*.csv"))) == 1


def test_numbers_are_stored_as_float32():
    with start() as run:
        run.step({"nan": math.nan, "inf": -math.inf, "huge": 1e39, "int": 2**24 + 1, "bool": True})
    values = {name: points[0][1] for name, points in only_run().series.items()}
    assert math.isnan(values.pop("nan"))
    assert values == {"inf": -math.inf, "huge": math.inf, "int": 2**24, "bool": 1}


@pytest.mark.parametrize("names", [["a"], ["é" * 70, "b", "c" * 20_000], [f"n{n}" for n in range(3000)]])
def test_a_row_is_serialised_as_protobuf_would(names):
    values = [{"tag": name, "simple_value": index / 3} for index, name in enumerate(names)]
    event = Layout(names).event(1.5, 300, (index / 3 for index in range(len(names))))
    assert event.body == Event(wall_time=1.5, step=300, summary={"value": values}).SerializeToString()


def test_what_the_page_cannot_play_is_a_file():
    song = trackhub.Audio(b"fLaC and so on")
    picture = trackhub.Image(np.zeros((2, 2)))
    with start() as run:
        run.log({"song": song, "cells": trackhub.Table([["a", picture]])})
    [text] = [
        value.tensor.string_val[0].decode() for _, value in values_in(only_folder()) if value.tag == "song"
    ]
    assert (only_folder() / text.split("`")[1]).read_bytes() == song.data
    assert next(only_folder().glob("media/cells/*row-0-column-1.png")).read_bytes() == picture.data


def test_the_link_shows_runs_under_their_own_names():
    with start(name="n", id="job") as run, run.child("trial") as child:
        assert run.links["tensorboard"] == f"tensorboard --logdir {Path.cwd()}/runs/p"
        assert child.links["tensorboard"] == f"tensorboard --logdir {Path.cwd()}/runs/p/n@job"


def test_many_long_and_odd_params():
    config = {f"p{n}": n for n in range(500)} | {"long": "x" * 10_000, "none": None, "seed": 2**60 + 1}
    with start(config=config):
        pass
    assert only_run().params == config | {"none": "None", "seed": str(2**60 + 1)}


def test_runs_of_one_name_have_a_folder_each_and_a_resume_finds_its_own():
    with start(name="same") as one, start(name="same") as two:
        one.step({"a": 1})
        two.step({"a": 2})
        state = one.state_dict()
    with start(name="other", resume=state, id=one.id, dir="elsewhere") as again:
        again.step({"a": 3})
    series = {run.id: run.series["a"] for run in stored_runs(Path())}
    assert series == {one.id: [(1, 1), (2, 3)], two.id: [(1, 2)]}


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_status(error, status):
    with pytest.raises(error), start() as run:
        run.step({"a": 1})
        raise error
    assert (only_run().status, only_run().series) == (status, {"a": [(1, 1)]})


def test_epochs_under_the_same_id_start_over():
    for value, count in ((1, 3), (2, 2)):
        with start(id="job") as run:
            for _ in run.epochs(count):
                run.log({"a": value})
            run.log_summary({"a": 9, "word": "w"})
    assert only_run().series["a"] == [(1, 2), (2, 2)]
    assert only_run().summary == {"a": 9, "word": "w"}


def test_what_is_too_big_for_the_page_is_beside_it():
    with start() as run:
        run.log({"t": trackhub.Table([[n] for n in range(500)]), "s": trackhub.Text("é" * 200_000)})
    folder = only_folder()
    shown = {
        value.tag: value.tensor.string_val[0].decode() for _, value in values_in(folder) if value.tag in "ts"
    }
    table, text = (folder / shown[tag].split("`")[-2] for tag in "ts")
    assert list(csv.reader(table.read_text("utf-8").splitlines()))[1:] == [[str(n)] for n in range(500)]
    assert text.read_text("utf-8") == "é" * 200_000


def test_versions_of_a_model_and_a_later_upload():
    Path("model/sub").mkdir(parents=True)
    for content in (b"one", b"two"):
        Path("model/sub/weights").write_bytes(content)
        with start(id="job") as run:
            run.log_artifact("model", name="epoch=1", type="model", aliases=["best"], metadata={"k": 1})
    assert only_run().files == {"weights": [b"one", b"two"]}
    versions = json.loads((only_folder() / "artifacts/epoch=1/versions.json").read_bytes())
    assert [(each["path"], "best" in each["aliases"], each["metadata"]) for each in versions] == [
        ("v1/model", False, {"k": 1}),
        ("v2/model", True, {"k": 1}),
    ]


def test_improving_checkpoints_leave_one_best():
    with start() as run:
        (only_folder() / "mine.txt").write_bytes(b"mine")
        for epoch in run.epochs(200):
            path = Path(f"epoch-{epoch}.pt")
            path.write_bytes(b"%d" % epoch)
            run.log({"acc": epoch})
            run.log_checkpoint(path, metric="acc", mode="max")
    [best] = only_folder().glob("artifacts/*/best/*")
    assert best.read_bytes() == b"199"
    assert len(list(only_folder().rglob("*.pt"))) <= 2
    assert (only_folder() / "mine.txt").read_bytes() == b"mine"


def test_the_native_writer():
    event = Event(step=3)
    event.summary.value.add(tag="own", simple_value=1)
    with start() as run:
        run.native("tensorboard").add_event(event)
    assert read_run(only_folder() / "native").series == {"own": [(3, 1)]}
