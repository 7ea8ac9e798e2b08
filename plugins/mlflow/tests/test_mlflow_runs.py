import getpass
import json
import math
import os
import subprocess
import sys
import time

import mlflow
import pytest
from mlflow_support import (
    Place,
    deliver_a_little,
    deliver_again,
    file,
    forget_sent,
    new_database,
    paused,
    read_back,
    sync,
)

import trackhub


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return new_database(tmp_path_factory.mktemp("database"))


@pytest.fixture
def place(database, tmp_path):
    return Place(database, tmp_path.name)


@pytest.fixture(params=["database", "file store"])
def any_place(request, place, tmp_path, monkeypatch):
    if request.param == "database":
        return place
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return Place((tmp_path / "mlruns").as_uri(), "demo")


def test_a_whole_run(place):
    subprocess.run("git init -q -b work && git commit -q --allow-empty -m start", shell=True, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    config = {"lr": 0.1, "model": {"layers": [8, 4], "bias": None}, "hf_token": "FAKE123"}
    with place.start(name="first", group="sweep", tags=["baseline", "mlflow.user"], config=config) as run:
        for epoch in run.epochs(3):
            run.step({"loss": 1 / (epoch + 1)})
        run.log_summary({"loss": 0.25, "verdict": "good"})
        assert isinstance(run.native("mlflow"), mlflow.MlflowClient)

    stored, tags = place.stored(), place.run.data.tags
    assert (stored.id, stored.name, stored.status) == (run.id, "first", "finished")
    assert stored.series["loss"] == [(1, 1.0), (2, 0.5), (3, 1 / 3)]
    assert stored.summary == {"loss": 0.25, "verdict": "good"}
    assert "FAKE123" not in stored.params.pop("hf_token")
    assert stored.params == {"lr": "0.1", "model/layers": "[8, 4]", "model/bias": "None"}
    assert (tags["baseline"], tags["trackhub.group"], tags["trackhub.pid"]) == (
        "true",
        "sweep",
        str(os.getpid()),
    )
    assert (tags["mlflow.source.git.commit"], tags["mlflow.source.git.branch"]) == (commit, "work")
    assert tags["mlflow.user"] == place.run.info.user_id == getpass.getuser()
    assert tags["mlflow.source.name"]
    assert mlflow.active_run() is None


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_endings(place, error, status):
    with pytest.raises(error), place.start() as run:
        run.step({"loss": 1})
        raise error
    assert (place.stored().status, place.stored().series) == (status, {"loss": [(1, 1)]})


def test_a_failure_is_stored_ahead_of_a_long_backlog(place):
    with paused(), pytest.raises(ValueError), place.start() as run:
        for step in range(20):
            run.step({"loss": step})
        raise ValueError
    deliver_a_little(run)
    assert place.stored().status == "failed"
    assert len(place.stored().series.get("loss", ())) < 20
    assert sync(run)
    assert (place.stored().status, len(place.stored().series["loss"])) == ("failed", 20)


def test_no_two_names_merge(any_place, caplog):
    names = ["loss", "mem (MB)", "val/recall@10", "val/recall#10", "metrics/mAP50(B)", "time", "time/load"]
    names += ["a/b", "a", "step", "../x", "x" * 300, "a//b", "/a", "損失", "summary", "summary/loss"]
    values = {name: float(number) for number, name in enumerate(names)}
    with any_place.start(config=dict.fromkeys(["a", "a/b", "x (y)"], "p"), tags=["t", "t/u", "v!"]) as run:
        run.step(values)
        run.log_summary({"loss": -1, "loss/x": -2})
    deliver_again(run)

    stored = any_place.stored()
    assert sorted(stored.series.values()) == [[(1, value)] for value in values.values()]
    assert {"loss", "time", "step", "損失"} <= set(stored.series)
    assert sorted(stored.summary.values()) == [-2, -1]
    assert caplog.text.count("cannot take the name") == 1
    found = read_back(run)
    assert found.series == {name: [(1, value)] for name, value in values.items()}
    assert found.params == dict.fromkeys(["a", "a/b", "x (y)"], "p")


def test_odd_values_and_steps_are_stored_once(any_place):
    with any_place.start() as run:
        run.log({"a": 1, "nan": math.nan, "inf": math.inf, "flag": True, "big": 2**62}, step=100)
        run.log({"a": 2, "b": 3}, step=1)
        run.log({"b": 4}, step=1)
        run.log_summary({"a": 5})
    forget_sent(any_place)
    deliver_again(run)

    series = any_place.stored().series
    ((_, nan),), ((_, inf),) = series.pop("nan"), series.pop("inf")
    assert math.isnan(nan) and inf >= sys.float_info.max
    assert {name: sorted(points) for name, points in series.items()} == {
        "a": [(1, 2), (100, 1)],
        "b": [(1, 3), (1, 4)],
        "flag": [(100, 1)],
        "big": [(100, 2**62)],
    }
    assert len(any_place.client.get_metric_history(any_place.run.info.run_id, "summary/a")) == 1


def test_stored_points_are_not_sent_again(place, monkeypatch):
    with place.start() as run:
        run.step({f"m{number}": number for number in range(1100)})
        run.step({"m0": 1})
    assert len(place.run.data.metrics) == 1100
    requests = []
    monkeypatch.setattr(
        mlflow.MlflowClient, "log_batch", lambda *arguments, **options: requests.append(arguments)
    )
    deliver_again(run)
    assert requests == []


def test_long_and_many_params(place):
    config = {f"p{number}": number for number in range(450)} | {"prompt": "é" * 10_000, "k" * 300: 1}
    with place.start(config=config) as run:
        pass
    params = place.stored().params
    assert len(params) == 452
    assert len(params["prompt"]) == 6000 and "shortened from 10000 characters" in params["prompt"]
    (path,) = place.paths("params")
    assert json.loads(place.content(path)) == config
    assert read_back(run).params == {key: str(value) for key, value in config.items()}


def test_every_value_of_a_changed_param_can_be_recovered(place):
    with place.start(config={"lr": 1, "mode": "a"}) as run:
        run.log_params({"lr": 2, "mode": "b"})
        run.log_params({"lr": 3, "mode": "a"})
    deliver_again(run)
    assert place.run.data.params == {"lr": "1", "mode": "a"}
    assert place.stored().params == read_back(run).params == {"lr": "3", "mode": "a"}
    assert sorted(json.loads(place.content(path))["lr"] for path in place.paths("params")) == [2, 3]


@pytest.mark.parametrize("journals", [".trackhub", "another machine"])
def test_resume_with_a_rewind(place, journals):
    with place.start(config={"epochs": 5}) as run:
        for step in range(1, 16):
            run.step({"loss": 1})
            if step == 10:
                state = run.state_dict()
        run.log_summary({"score": 9})
    with place.start(config={"epochs": 8}, resume=state, id=run.id, dir=journals) as run:
        run.log_summary({"score": 1})
        assert place.stored().status == "running"
        for _ in range(10):
            run.step({"loss": 2})

    stored = place.stored()
    assert stored.series["loss"] == [(n, 1) for n in range(1, 16)] + [(n, 2) for n in range(11, 21)]
    assert (stored.status, stored.params, stored.summary) == ("finished", {"epochs": "8"}, {"score": 1})
    assert place.run.data.params == {"epochs": "5"}
    assert place.run.data.tags["trackhub.rewind"] == "10"


@pytest.mark.parametrize(("after_saving", "tag"), [({}, None), ({"note": trackhub.Text("later")}, "1")])
def test_a_rewind_is_tagged_only_when_something_is_out_of_date(place, after_saving, tag):
    with place.start() as run:
        run.step({"loss": 1})
        state = run.state_dict()
        run.step(after_saving)
    with place.start(resume=state) as run:
        run.step({"loss": 2})
    deliver_again(run)
    assert place.run.data.tags.get("trackhub.rewind") == tag


def test_an_old_attempt_synced_late_overwrites_nothing(place):
    with paused(), pytest.raises(ValueError), place.start(config={"epochs": 5}, dir="old") as old:
        old.step({"loss": 3})
        state = old.state_dict()
        old.step({"loss": 2})
        old.log_summary({"score": 1, "verdict": "bad"})
        old.log_checkpoint(file("last.pt", b"old"), score=2, mode="min")
        raise ValueError
    logged_by = time.time()
    with place.start(config={"epochs": 8}, resume=state, dir="new") as new:
        new.step({"loss": 1})
        new.log_summary({"score": 2, "verdict": "good"})
        new.log_checkpoint(file("last.pt", b"new"), score=1, mode="min")
    assert place.stored().series["loss"] == [(2, 1)]
    assert sync(old)

    stored = place.stored()
    assert stored.series["loss"] == [(1, 3), (2, 2), (2, 1)]
    assert (stored.status, stored.params) == ("finished", {"epochs": "8"})
    assert (stored.summary["score"], stored.summary["verdict"]) == (2, "good")
    assert stored.files == {"last.pt": [b"new", b"new"]}
    assert place.run.data.tags["trackhub.rewind"] == "1"
    first = place.client.get_metric_history(place.run.info.run_id, "loss")[0]
    assert place.run.info.start_time <= first.timestamp <= logged_by * 1000


def test_two_runs_at_once_and_their_children(place):
    with (
        place.start(name="a") as first,
        place.start(name="b") as second,
        first.child("trial") as child,
        child.child("fold") as grandchild,
    ):
        for number, run in enumerate((first, second, child, grandchild)):
            run.step({"loss": number})
    runs = {run.info.run_name: run for run in place.runs()}
    assert {name: run.data.metrics["loss"] for name, run in runs.items()} == {
        "a": 0,
        "b": 1,
        "trial": 2,
        "fold": 3,
    }
    assert runs["trial"].data.tags["mlflow.parentRunId"] == runs["a"].info.run_id
    assert runs["fold"].data.tags["mlflow.parentRunId"] == runs["trial"].info.run_id


def test_a_child_stays_with_its_parent_when_the_user_opens_a_run_later(place, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", place.uri)
    with place.start() as run, mlflow.start_run(experiment_id="0"):
        run.child("trial").finish()
    parent, child = place.runs()
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id


def test_a_child_can_arrive_before_its_parent(place):
    with paused(), place.start(name="sweep") as parent, parent.child("trial") as child:
        child.step({"loss": 1})
    assert sync(child) and sync(parent)
    sweep, trial = place.runs()
    assert (sweep.info.run_name, sweep.info.status) == ("sweep", "FINISHED")
    assert trial.data.tags["mlflow.parentRunId"] == sweep.info.run_id


def test_the_users_open_run_is_joined_and_left_open(place, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", place.uri)
    with mlflow.start_run(
        experiment_id=place.client.create_experiment(place.project), run_name="mine"
    ) as mine:
        mlflow.log_param("lr", 1)
        with trackhub.start("another", trackers={"mlflow": {"inline": True}}, config={"lr": 2}) as run:
            run.step({"loss": 1})
            run.child("trial").finish()
        assert mlflow.active_run() is mine
        joined, child = place.runs()
    assert (joined.info.run_name, joined.info.status, joined.data.metrics) == ("mine", "RUNNING", {"loss": 1})
    assert (joined.data.params, joined.data.tags["trackhub.param.lr"]) == ({"lr": "1"}, "2")
    assert (child.info.status, child.data.tags["mlflow.parentRunId"]) == ("FINISHED", mine.info.run_id)


@pytest.mark.parametrize("variable", ["MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID"])
def test_variables_count_as_they_were_at_start(place, variable, monkeypatch):
    value = place.project
    if variable != "MLFLOW_EXPERIMENT_NAME":
        value = place.client.create_experiment(place.project)
    if variable == "MLFLOW_RUN_ID":
        value = place.client.create_run(value).info.run_id
    with monkeypatch.context() as patch, paused():
        patch.setenv("MLFLOW_TRACKING_URI", place.uri)
        patch.setenv(variable, value)
        with trackhub.start("out/exp", trackers={"mlflow": {"inline": True}}) as run:
            run.step({"loss": 1})
    assert sync(run)
    assert (place.stored().series, place.stored().status) == ({"loss": [(1, 1)]}, "finished")


def test_a_deleted_experiment_is_reported(place, caplog):
    place.client.delete_experiment(place.client.create_experiment(place.project))
    with place.start() as run:
        run.step({"loss": 1})
    assert "mlflow experiments restore" in caplog.text


def test_another_workspace_is_refused(place, monkeypatch):
    with paused(), place.start() as run:
        run.step({"loss": 1})
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_WORKSPACE", "team")
        assert not sync(run)
    assert place.runs() == []
    assert read_back(run) is None
