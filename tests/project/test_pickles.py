"""Pickles of format 1 load and work. An adapter's are tested with its framework, in tests/trainers."""

import math
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import tensorboard_store
from pickles import FIXTURES, load, names_in, public_copy, restore_journals, users_run

import trackhub
from trackhub import ConfusionMatrix, Curve, Histogram, Image, Table, Text, plugin
from trackhub.callbacks import EarlyStopping, Limit, NanGuard, ProgressBar, SystemMetrics
from trackhub.testing import Recorder

KINDS = {
    "image": Image,
    "histogram": Histogram,
    "table": Table,
    "confusion": ConfusionMatrix,
    "curve": Curve,
    "text": Text,
}


def start(*plugins):
    return trackhub.start(trackers=[], plugins=plugins)


def test_what_the_fixtures_import_from_the_core_exists():
    ours = {name for path in FIXTURES.rglob("*.pickle") for name in names_in(path.read_bytes())}
    core = {each for each in ours if not each.startswith("trackhub.integrations")}
    resolved = [pkgutil.resolve_name(each) for each in sorted(core)]
    assert all(each in resolved for each in (Limit, Recorder, trackhub.SetupError, *KINDS.values()))


@pytest.mark.parametrize("name", ["values-good", "3/values-good"])
def test_rich_values_keep_their_content_and_can_be_logged(warnings, name):
    values, recorder = load(name), Recorder()
    assert {name: type(value) for name, value in values.items()} == KINDS
    image = values["image"]
    assert (image.width, image.height, image.caption, image.data[1:4]) == (3, 2, "black", b"PNG")
    assert values["histogram"] == Histogram([1, 2, 2, 3], bins=2)
    assert values["table"] == Table([["a", 1], ["b", 2.5]], columns=["name", "score"])
    assert values["confusion"] == ConfusionMatrix([0, 1, 1], [0, 1, 0], labels=["cat", "dog"])
    assert values["curve"] == Curve([0, 1], [2, 3], x_label="in", y_label="out")
    assert values["text"] == Text("hello")
    with start(recorder) as run:
        run.log(values)
    media = [call.arguments["media"] for call in recorder.calls if call.hook == "on_media"]
    assert ({each.name: each.value for each in media}, warnings()) == (values, [])


def test_bad_rich_values_still_warn(warnings):
    values, recorder = load("values-bad"), Recorder()
    assert {name: type(value) for name, value in values.items()} == KINDS
    with pytest.raises(ValueError, match="Bad Text"):
        _ = values["text"].text
    with start(recorder) as run:
        run.log(values)
    assert "on_media" not in recorder.hooks and len(warnings()) == len(KINDS)


def test_rich_values_name_nothing_private():
    picture = load("values-good")["image"]
    values = [
        *load("values-good").values(),
        *load("values-bad").values(),
        Table([[picture, 1.5]], columns=["picture", "score"], append=True),
        trackhub.Audio(np.zeros(10), sample_rate=8000),
        trackhub.Video(np.zeros((2, 4, 4, 3))),
    ]
    assert public_copy(values) == values


def test_exceptions():
    kinds = [trackhub.TrackhubError, trackhub.SetupError, trackhub.DeliveryError]
    kinds += [plugin.RecordRejected, plugin.RunRefused]
    assert [(type(each), str(each)) for each in load("exceptions")] == [(k, "on purpose") for k in kinds]


def test_the_data_of_hooks_and_deliveries():
    record = plugin.RecordId("source", 3)
    at = {"id": record, "step": 2, "time": 1.5}
    file = {"path": Path("last.pt"), "aliases": ("last",), "metadata": {"a": 1}, "slot": "last"}
    loaded = load("plugin-data")
    assert str(loaded[0]) == "source-3"
    assert loaded == [
        record,
        plugin.Row(**at, epoch=0, values={"loss": 0.5}),
        plugin.Media(**at, epoch=None, name="note", value=Text("hello")),
        plugin.Artifact(**at, name="model", type="model", **file),
        plugin.Destination(location="there", options={"a": 1}, live_options={"b": 2}, inline=True),
        plugin.ReadBack(
            series={"loss": [(2, 0.5)]},
            params={"a": 1},
            status="finished",
            artifacts={("model", "last"): None},
            limits=frozenset({"float32"}),
        ),
        trackhub.DeliveryState(state="refused", pending_bytes=5, error="no", rejected=1, link="there"),
    ]


def stop_of(callback, losses):
    with start(callback) as run:
        for epoch in run.epochs(len(losses)):
            run.step({"loss": losses[epoch]})
    return run.global_step, trackhub.read(run.id).summary["stop_reason"]


@pytest.mark.parametrize(
    "name",
    [
        "callbacks-fresh",
        "callbacks-training",
        "callbacks-used",
        "2/callbacks-training",
        "3/callbacks-training",
    ],
)
def test_callbacks_that_stop(name):
    stopping, limit, guard, *_ = load(name)
    assert (type(stopping), type(limit), type(guard)) == (EarlyStopping, Limit, NanGuard)
    assert stop_of(stopping, [2, 1, 3, 3, 0]) == (4, "loss did not improve on 1 in 2 checks")
    assert stop_of(limit, [1] * 5) == (4, "reached the limit of 4 steps")
    assert stop_of(guard, [1, math.nan, 1]) == (2, "loss was nan at step 2")


@pytest.mark.parametrize("when", ["fresh", "used"])
def test_callbacks_that_report(when, capsys):
    *_, bar, system = load(f"callbacks-{when}")
    assert (type(bar), type(system)) == (ProgressBar, SystemMetrics)
    with start(bar, system) as run:
        run.step({"loss": 0.25})
        run.step({"loss": 0.25})
    assert "step 2/4" in capsys.readouterr().err
    assert [step for step, _ in trackhub.read(run.id).series("system/memory_mib")] == [1, 2]


def test_a_progress_bar_from_the_middle_of_a_training(capsys):
    with start(load("progress-bar-training")) as run:
        run.step({"loss": 0.25})
    assert "step 1/4" in capsys.readouterr().err


@pytest.mark.parametrize(("when", "earlier"), [("fresh", []), ("used", [(1, 1.0), (2, 0.5)])])
def test_a_recorder_keeps_its_calls_and_takes_more(when, earlier):
    recorder = load(f"recorder-{when}")
    with start(recorder) as run:
        run.step({"loss": 9.0})
    assert recorder.series("loss") == [*earlier, (1, 9.0)]
    assert recorder.hooks.count("on_media") == len(earlier)


@pytest.mark.parametrize("name", ["recorded-run", "3/recorded-run"])
def test_a_recorded_run(name):
    restore_journals()
    recorded = public_copy(load(name))
    assert type(recorded) is trackhub.RecordedRun
    assert (recorded.id, recorded.project, recorded.status) == ("used", "project", "finished")
    assert (recorded.group, recorded.tags, recorded.params) == ("group", ("tag",), {"seed": 7})
    assert (recorded.series("loss"), recorded.summary["best/loss"]) == ([(1, 1.0), (2, 0.5)], 0.5)
    assert {each.slot: each.step for each in recorded.artifacts} == {"best": 2, "last": 2}


def test_an_open_run_and_its_child_log_on_where_they_stood(warnings):
    restore_journals()
    run, child = load("run-open")
    assert (type(run), run.id, run.name, run.tags) == (trackhub.Run, "open", "parent", ("tag",))
    assert (run.global_step, run.epoch, child.global_step, child.parent.id) == (2, 1, 1, "open")
    assert pickle.loads(pickle.dumps(run)) is run
    Path("last.pt").write_text("worse", encoding="utf-8")
    run.step({"loss": 0.75})
    run.log_checkpoint("last.pt", metric="loss", mode="min")
    child.step({"loss": 2.0})
    assert run.finish() == child.finish() == {}

    recorded = trackhub.read("open")
    assert recorded.series("loss") == [(1, 1.0), (2, 0.5), (3, 0.75)]
    assert {each.slot: each.step for each in recorded.artifacts} == {"best": 2, "last": 3}
    assert trackhub.read(child.id).series("loss") == [(1, 3.0), (2, 2.0)]

    with run.child("later") as later:
        later.step({"loss": 4.0})
    stored = {each.name: each.series for each in tensorboard_store.stored_runs(Path.cwd())}
    assert (stored["later"], warnings()) == ({"loss": [(1, 4.0)]}, [])


@pytest.mark.parametrize("name", ["2/users-run", "3/users-run"])
def test_a_later_pickle_of_an_open_run_logs_on_where_it_stood(name):
    with users_run():
        copy = load(name)
        copy.step({"loss": 0.25})
    assert trackhub.read("users").series("loss") == [(3, 0.25)]
    assert copy.summary["best/loss"] == 0.5


def test_a_pickle_from_the_middle_of_a_training_names_nothing_private():
    callbacks = [
        EarlyStopping("loss", mode="min"),
        Limit(steps=4),
        NanGuard(),
        ProgressBar(),
        SystemMetrics(),
    ]
    with start(*callbacks) as run:
        Path("last.pt").write_text("weights", encoding="utf-8")
        run.step({"loss": 1.0})
        run.log_checkpoint("last.pt", metric="loss", mode="min")
        *copies, same = public_copy([*callbacks, run])
        assert names_in(pickle.dumps(run, protocol=4)) == {"trackhub:Run"}
    assert same is run
    assert stop_of(copies[2], [1, math.nan, 1]) == (2, "loss was nan at step 2")
