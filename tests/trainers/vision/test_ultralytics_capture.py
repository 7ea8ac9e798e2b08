"""`trackhub run -- yolo train`."""

import json
import os
import shutil
import sys
from pathlib import Path

import mlflow_store
import tensorboard_store
from capturing import ADAPTER, captured, last_line, only_journal
from scripts import command
from ultralytics_tiny import common_arguments, history, outside_tests, rounded, tiny_model


def test_the_yolo_command_is_one_run_and_its_own_callback_goes_on(tmp_path, monkeypatch):
    config = shutil.copytree(os.environ["YOLO_CONFIG_DIR"], tmp_path / "config")
    (file,) = config.rglob("settings.json")
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"mlflow": True}), encoding="utf-8")
    uri = (tmp_path / "own").as_uri()
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(config))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    tiny_model()
    small = {
        "model": "tiny-classify.yaml",
        "epochs": 2,
        "batch": 4,
        "workers": 0,
        "amp": False,
        "plots": False,
    }
    arguments = [f"{key}={value}" for key, value in (common_arguments("classify") | small).items()]
    yolo = [Path(sys.executable).with_name("yolo"), "classify", "train", "pretrained=False", *arguments]
    done = command("run", "--to", "tensorboard,mlflow", "--", *yolo, env=outside_tests())
    run, (stored,) = only_journal(), tensorboard_store.stored_runs(tmp_path)
    assert (run.name, run.status) == ("train", "finished") and "1 Ultralytics training" in last_line(done)
    assert {name: rounded(run.series(name)) for name in history()} == history()
    assert set(run.series_names) == {*history(), "epoch", "val/fitness"} <= set(stored.series)
    (theirs,) = mlflow_store.runs_at(uri)
    assert [step for step, _ in theirs.series["train/loss"]] == [0, 1]


def test_a_training_on_two_ranks_is_one_run():
    source = """
        from ultralytics_on_cpu import TwoRankTrainer
        from ultralytics_tiny import tiny_model, train

        train(tiny_model(), trainer=TwoRankTrainer, epochs=2)
    """
    captured(source, differs=ADAPTER, env=os.environ | {"PYTHONPATH": outside_tests()["PYTHONPATH"]})
    run = only_journal()
    assert run.status == "finished" and rounded(run.series("train/loss")) == history()["train/loss"]
