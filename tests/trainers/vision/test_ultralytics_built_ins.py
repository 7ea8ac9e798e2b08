"""The same training twice in one DVC repository: with Ultralytics' own callbacks, and then with trackhub."""

import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import mlflow_store
import pytest
import yaml
from dvclive_helpers import commit, dvc, dvc_repository, experiments, folders, git
from scripts import script
from ultralytics_tiny import outside_tests

TRAINING = """
import functools
import random

from ultralytics_tiny import tiny_model, train, ultralytics
import ultralytics.models.yolo.detect
from ultralytics.data import augment

# A generator of its own, from which no SDK or thread of the built-in callbacks can draw.
augment.random = random.Random(0)
ultralytics.settings.update(dvc=True, mlflow=True)
# The built-in callbacks do not wait for the threads that draw batches, so they would miss some on a busy machine.
for module in ultralytics.models.yolo.detect.train, ultralytics.models.yolo.detect.val:
    module.plot_images = functools.partial(module.plot_images, threaded=False)
# About as many weights as the smallest real model has, since they make up most of what is stored.
model = tiny_model("detect", widths=(8, 128, 384))
if sys.argv[1] == "ours":
    from trackhub.integrations.ultralytics import attach

    attach(model, "pets", trackers=["dvclive", "mlflow"])
train(model, plots=True, close_mosaic=1, epochs=2, name=sys.argv[1])
"""
SIDES = "theirs", "ours"
# These name the training's folder.
OWN_PARAMS = {"name", "save_dir"}


def size_of(*folders):
    """Hard links count once."""
    files = (path.stat() for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return sum({each.st_ino: each.st_size for each in files}.values())


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder, outside = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("outside")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.setenv("MLFLOW_TRACKING_URI", uri := (outside / "mlruns").as_uri())
        dvc_repository()
        Path(".gitignore").write_text("/yolo\n/data-*\n/tiny-*\n", encoding="utf-8")
        commit()
        variables = outside_tests() | {"YOLO_CONFIG_DIR": str(outside)}
        names, untracked, sizes = {}, {}, {}
        for side in SIDES:
            before = size_of(".dvc/cache", outside / "mlruns")
            output = script(TRAINING, side, env=variables).stderr
            sizes[side] = size_of(".dvc/cache", outside / "mlruns", "dvclive", ".trackhub") - before
            (names[side],) = set(experiments()) - set(names.values())
            untracked[side] = git("ls-files", "--others", "--exclude-standard", "dvclive").split()
            if side == "theirs":
                their_plots = dvc("plots", "show", "--json", "--split")
        runs = {run.name: run for run in mlflow_store.runs_at(uri)}
        yield SimpleNamespace(
            folder=folder,
            names=names,
            sizes=sizes,
            untracked=untracked,
            their_plots=their_plots,
            mlflow=runs,
            output=output,
        )


@pytest.fixture
def both(repository, _own_folder):
    os.chdir(repository.folder)
    return repository


def flat(nested):
    groups = {key: value for key, value in nested.items() if isinstance(value, dict)}
    return {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}


def test_dvc_exp_show_has_the_same_params_and_metrics(both):
    rows = [row for base in dvc("exp", "show", "--json") for row in base.get("experiments") or []]
    saved = {row["name"]: row["revs"][0]["data"] for row in rows}
    theirs, ours = (saved[both.names[side]] for side in SIDES)
    assert both.output.count("| dvclive: ") == 1 and "trackhub: dvclive" not in both.output, (
        "Its link, and no warning"
    )
    assert (len(saved), both.names["ours"], folders()) == (2, "ours", ["dvclive"])

    their_params, our_params = (each["params"]["dvclive/params.yaml"]["data"] for each in (theirs, ours))
    assert len(their_params) > 50 and their_params.keys() == our_params.keys()
    assert {name for name in their_params if their_params[name] != our_params[name]} == OWN_PARAMS

    their_metrics, our_metrics = (
        flat(each["metrics"]["dvclive/metrics.json"]["data"]) for each in (theirs, ours)
    )
    assert their_metrics.pop("model/speed_PyTorch(ms)") > 0 and our_metrics["model/speed_PyTorch(ms)"] > 0
    assert {"model/GFLOPs", "metrics/mAP50(B)"} <= their_metrics.keys()
    assert their_metrics == {name: our_metrics[name] for name in their_metrics}

    cached = [each["outs"]["dvclive/plots/images"] for each in (theirs, ours)]
    assert all(each["use_cache"] and each["nfiles"] > 10 for each in cached)
    for files in both.untracked.values():
        assert "dvclive/plots/images.dvc" in files and not any(
            each.endswith((".png", ".jpg")) for each in files
        )
    dvc("get", ".", "dvclive/artifacts/best/best.pt", "--rev", "ours", "-o", "yolo/fetched.pt")
    assert Path("yolo/fetched.pt").read_bytes() == Path("yolo/ours/weights/best.pt").read_bytes()


def test_dvc_yaml_names_the_new_weights_as_the_best(both):
    artifacts = yaml.safe_load(Path("dvc.yaml").read_bytes())["artifacts"]
    assert Path(artifacts["best"]["path"]).read_bytes() == Path("yolo/ours/weights/best.pt").read_bytes()


def test_the_journal_and_both_trackers_take_about_twice_the_room(both):
    assert both.sizes["ours"] < 2.2 * both.sizes["theirs"]


def test_no_picture_is_named_after_the_length_of_the_training(both):
    """`dvc plots diff` pairs pictures by their paths."""
    pictures = [*Path("dvclive/plots/images").rglob("*.png"), *Path("dvclive/plots/images").rglob("*.svg")]
    assert len(pictures) >= 8
    assert {path.stem for path in pictures} == {"0"}


def points(plot):
    return plot["anchor_definitions"]["<DVC_METRIC_DATA>"]


def source_of(picture):
    """The built-in callback stores val_batch0_pred.jpg as val_batch_pred/0.jpg."""
    stem = picture.stem
    if stem.isdigit():
        stem = picture.parent.name.replace("_batch", f"_batch{stem}")
    return Path("yolo/ours", stem + picture.suffix)


def test_dvc_plots_show_has_the_same_curves_pictures_and_confusion(both):
    shown = both.their_plots, dvc("plots", "show", "--json", "--split")
    assert not any(each.get("errors") for each in shown)
    theirs, ours = ({name: plot for name, (plot, *_) in each["data"].items()} for each in shown)

    curves = [name for name in theirs if name.endswith(".tsv")]
    assert len(curves) > 10
    for name in curves:
        column = Path(name).stem
        # The built-in callback counts epochs from 0.
        expected = [(int(each["step"]) + 1, float(each[column])) for each in points(theirs[name])]
        assert [(int(each["step"]), float(each[column])) for each in points(ours[name])] == expected

    their_cells, our_cells = (
        Counter((each["actual"], each["predicted"]) for each in points(plot))
        for plot in (theirs["dvclive/plots/sklearn/cf.json"], ours["dvclive/plots/custom/val/confusion.json"])
    )
    assert their_cells and our_cells == their_cells

    # It encodes pictures anew, so ours are compared with the files of the same names that Ultralytics drew.
    expected = {
        source_of(Path(name)).read_bytes() for name, plot in theirs.items() if plot["type"] == "image"
    }
    pictures = {Path(name).read_bytes() for name, plot in ours.items() if plot["type"] == "image"}
    assert len(expected) > 10 and expected <= pictures

    compared = dvc("plots", "diff", *both.names.values(), "--json")["data"]
    assert set(compared["dvclive/plots/metrics/train/box_loss.tsv"][0]["revisions"]) == set(
        both.names.values()
    )
    assert compared["dvclive/plots/custom/val/confusion.json"][0]["revisions"] == ["ours"]


def test_mlflow_has_the_same_params_curves_and_files(both):
    assert both.mlflow.keys() == set(SIDES)
    theirs, ours = (both.mlflow[side] for side in SIDES)
    assert theirs.status == ours.status == "finished"
    assert {name for name, value in theirs.params.items() if ours.params[name] != value} == OWN_PARAMS

    assert len(theirs.series) > 10
    for name, their_points in theirs.series.items():
        # Both change names with parentheses. The built-in callback logs the final validation as a third epoch.
        (our_name,) = [each for each in ours.series if each == name] or [
            each for each in ours.series if each.replace("_", "").startswith(name.replace("_", ""))
        ]
        assert ours.series[our_name] == [(step + 1, value) for step, value in their_points if step < 2]
        for _, final in their_points[2:]:
            assert ours.summary[our_name] == final

    for file in "results.csv", "args.yaml", "weights/best.pt":
        assert set(ours.files[Path(file).name]) == {Path("yolo/ours", file).read_bytes()}
    assert {"train/results", "val/confusion_matrix"} <= ours.media.keys()
