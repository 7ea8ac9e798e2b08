"""Lightning's, Transformers' and Ultralytics' own logs, alone and beside event files."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from cli_support import write
from importing import all_series, identity, imported, media, report, sample, times
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from trackhub_tensorboard._format.framing import framed

OLD_RESULTS = """\
      epoch,   train/box_loss, metrics/mAP50(B),   lr/pg0
          0,              1.5,              0.1,     0.07
          1,             1.25,              0.2,     0.04
"""
NEW_RESULTS = "epoch,time,train/box_loss,metrics/mAP50(B),lr/pg0\n1,10,1.5,0.1,0.07\n2,25,1.25,0.2,0.04\n"
RESULTS = {
    "train/box_loss": [(1, 1.5), (2, 1.25)],
    "metrics/mAP50(B)": [(1, 0.1), (2, 0.2)],
    "lr/pg0": [(1, 0.07), (2, 0.04)],
}


def test_lightning_s_two_loggers_are_one_run_and_its_csv_file_is_enough():
    folder = sample("lightning_logs") / "version_0"
    expected = {}
    for row in csv.DictReader((folder / "metrics.csv").read_text(encoding="utf-8").splitlines()):
        for name, cell in row.items():
            if cell and name != "step":
                expected.setdefault(name, []).append((int(row["step"]), float(cell)))
    [both] = imported("lightning_logs")
    assert all_series(both) == expected | {"hp_metric": [(0, -1)]} and both.params == {"lr": 0.05}
    assert len(set(times(both, "loss"))) == 4 and "imported_times" not in identity(both).environment
    next(folder.glob("*tfevents*")).unlink()
    write(
        folder / "hparams.yaml",
        "shape: !!python/tuple [1, 2]\nact: !!python/name:torch.nn.ReLU ''\n"
        "hook: !!python/object/apply:os.mkdir [built]\nopt: !!python/object:argparse.Namespace {lr: 0.1}\n",
    )
    [alone] = imported("lightning_logs")
    assert (alone.name, all_series(alone)) == ("version_0", expected)
    assert alone.params == {"shape": [1, 2], "act": "torch.nn.ReLU", "hook": ["built"], "opt": {"lr": 0.1}}
    assert not Path("built").exists()


def test_transformers_checkpoints_and_event_files_are_one_run_that_grows():
    folder = sample("transformers")
    history = json.loads((folder / "checkpoint-8/trainer_state.json").read_bytes())["log_history"]
    shutil.move(folder / "checkpoint-8", "later")
    [early] = imported(folder)
    assert (early.status, len(early.series("loss"))) == ("killed", 2)
    shutil.move("later", folder / "checkpoint-8")
    [run] = imported(folder)
    assert (run.id, run.status, run.params["max_steps"]) == (early.id, "finished", 8)
    for name in ("loss", "learning_rate", "eval_accuracy"):
        assert run.series(name) == [(entry["step"], entry[name]) for entry in history if name in entry]
    assert "train/loss" not in run.series_names and len(set(times(run, "loss"))) == 4
    assert [name for name, _, _ in media(run)] == ["args", "model_config"]


def test_transformers_final_figures_another_training_and_a_damaged_checkpoint():
    def state(path, *history):
        write(f"out/{path}/trainer_state.json", json.dumps({"log_history": history, "best_metric": 0.5}))

    state("checkpoint-1", {"step": 1, "loss": 2.0})
    state(".", {"step": 1, "loss": 2.0}, {"step": 1, "train_runtime": 9.5})
    state("checkpoint-7", {"step": 7, "loss": 3.0})
    write("out/checkpoint-2/trainer_state.json", '{"log_hist')
    write("out/checkpoint-3/trainer_state.json", "[" * 100_000)
    Path("out/runs/try").mkdir(parents=True)
    earlier = Event(wall_time=1e9, step=1, summary={"value": [{"tag": "train/loss", "simple_value": 5}]})
    Path("out/runs/try/events.out.tfevents.1").write_bytes(framed([earlier]))
    assert len(report("out", status=1)["damage"]) == 2
    run, other, tried = imported("out", status=1)
    assert (all_series(run), run.summary) == (
        {"loss": [(1, 2.0)]},
        {"train_runtime": 9.5, "best_metric": 0.5},
    )
    assert (other.series("loss"), tried.series("train/loss")) == ([(7, 3.0)], [(1, 5.0)])


def test_ultralytics_of_2023_with_its_event_file_pictures_and_weights():
    write("runs/detect/train/results.csv", OLD_RESULTS)
    write("runs/detect/train/args.yaml", "task: detect\nepochs: 50\n")
    write("runs/detect/train/weights/best.pt", "weights")
    Image.new("RGB", (3, 2)).save("runs/detect/train/results.png")
    batches = [
        Event(
            wall_time=1e9 + at,
            step=1 + at // 2,
            summary={"value": [{"tag": "train/box_loss", "simple_value": 9}]},
        )
        for at in range(4)
    ]
    Path("runs/detect/train/events.out.tfevents.1").write_bytes(framed(batches))
    [run] = imported("runs")
    assert (run.name, run.status, run.params) == ("train", "finished", {"task": "detect", "epochs": 50})
    assert all_series(run) == RESULTS and times(run, "lr/pg0") == [1e9 + 1, 1e9 + 3]
    assert [(name, step, image.width) for name, step, image in media(run)] == [("results", 2, 3)]
    assert [(each.name, each.type, each.path.read_bytes()) for each in run.artifacts] == [
        ("best.pt", "model", b"weights")
    ]
    assert report("runs")["runs"][0]["outcome"] == "unchanged"


def test_ultralytics_of_2025_after_a_spreadsheet_and_a_resume():
    write("train/args.yaml", "epochs: 3\n")
    os.utime(write("train/results.csv", NEW_RESULTS), (0, 1e9))
    [run] = imported("train")
    assert (all_series(run), times(run, "lr/pg0"), run.status) == (RESULTS, [1e9 - 15, 1e9], "killed")
    write("train/results.csv", NEW_RESULTS.upper().replace(",", ";").replace(".", ","))
    assert report("train")["runs"][0]["outcome"] == "unchanged"
    write("train/results.csv", NEW_RESULTS + "2,9,1,0.3,0.04\n3,20,0.5,0.4,0.01\n")
    [resumed] = imported("train/results.csv")
    assert (resumed.id, resumed.status) == (run.id, "finished")
    assert resumed.series("train/box_loss") == [(1, 1.5), (2, 1), (3, 0.5)]


def checkpoint(losses, planned, saved):
    history = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    path = f"out/checkpoint-{len(losses)}/trainer_state.json"
    write(path, json.dumps({"log_history": history, "max_steps": planned}))
    os.utime(path, (saved, saved))


@pytest.mark.parametrize(("second", "planned"), [([3, 1.5], 3), ([3, 2], 2)])
def test_a_transformers_folder_with_a_longer_checkpoint_of_an_earlier_training_has_both(second, planned):
    checkpoint([3, 2, 1], planned=3, saved=1e9)
    checkpoint(second[:1], planned, saved=1e9 + 1)
    checkpoint(second, planned, saved=1e9 + 2)
    assert [
        ([loss for _, loss in run.series("loss")], run.params["max_steps"]) for run in imported("out")
    ] == [
        ([3, 2, 1], 3),
        (second, planned),
    ]
    assert [each["outcome"] for each in report("out")["runs"]] == ["unchanged"] * 2


def test_a_transformers_training_that_was_resumed_with_more_steps_is_one_run():
    checkpoint([3, 2], planned=2, saved=1e9)
    checkpoint([3, 2, 1], planned=3, saved=1e9 + 1)
    [run] = imported("out")
    assert run.series("loss") == [(1, 3), (2, 2), (3, 1)]


def test_each_transformers_training_of_a_folder_gets_the_times_of_its_own_event_file():
    for began, losses in {1e9: [3, 2, 1], 1.5e9: [3, 1.5]}.items():
        checkpoint(losses, planned=3, saved=began)
        values = [{"value": [{"tag": "train/loss", "simple_value": loss}]} for loss in losses]
        events = [Event(wall_time=began, step=step, summary=each) for step, each in enumerate(values, 1)]
        Path(f"out/runs/{began}").mkdir(parents=True)
        Path(f"out/runs/{began}/events.out.tfevents.1").write_bytes(framed(events))
        os.utime(f"out/checkpoint-{len(losses)}/trainer_state.json", (2e9, 2e9))
    assert sorted(times(run, "loss") for run in imported("out")) == [[1e9] * 3, [1.5e9] * 2]
