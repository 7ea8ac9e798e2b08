"""Scripts that were written for MLflow, below `trackhub run`. `nox -s floors` runs them on the oldest MLflow too."""

import json
import math
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from capturing import KILLED, captured, journals, last_line, only_journal
from importing import identity, times
from mlflow_store import runs_at
from mlflow_support import Place, file, new_database

import trackhub

EVERYTHING = """
import pathlib, sys
import mlflow, numpy as np, pandas as pd, PIL.Image
from mlflow import MlflowClient, log_metric
from mlflow.entities import Metric, Param, RunTag

class Flavor:
    def save_model(path, mlflow_model):
        pathlib.Path(path).mkdir()
        pathlib.Path(path, "weights.bin").write_bytes(b"weights")
        mlflow_model.save(f"{path}/MLmodel")

client = MlflowClient()
experiment = mlflow.set_experiment("vision").experiment_id
with mlflow.start_run(run_name="fluent", tags={"team": "a", "gone": "soon"}, description="Why") as first:
    mlflow.log_param("lr", 0.1)
    mlflow.log_params({"code": "007", "fast": True})
    mlflow.set_tags({"stage": "test"})
    mlflow.delete_tag("gone")
    for step in range(3):
        log_metric("loss", 1 / (step + 1), step=step)
        mlflow.log_metrics({"acc": np.float32(step), "top": step}, step=step)
    log_metric("array", np.array([1.5]))
    mlflow.log_metric("queued", 7, step=1, synchronous=False)
    mlflow.log_metrics({"queued": 8}, step=2, synchronous=False).wait()
    mlflow.log_metric("bad", float("nan"))
    try:
        mlflow.log_metric("no@name", 1)
    except mlflow.MlflowException:
        pass
    mlflow.models.Model.log("net", Flavor)
    mlflow.log_text("hello", "docs/a.txt")
    mlflow.log_dict({"a": 0}, "a.json")
    mlflow.log_dict({"a": 1}, "a.json")
    picture = PIL.Image.new("RGB", (3, 2))
    mlflow.log_image(picture, "plots/cm.png")
    mlflow.log_image(picture, key="val/sample", step=1, synchronous=True)
    mlflow.log_image(picture, key="val/sample", step=2, synchronous=False)
    for label in ("cat", "dog"):
        mlflow.log_table({"seen": [mlflow.Image(picture)], "label": [label]}, "seen.json")
    pathlib.Path("out/inner").mkdir(parents=True)
    pathlib.Path("out/inner/b.txt").write_text("b")
    mlflow.log_artifacts("out")
    mlflow.log_artifact("out", "kept")
    mlflow.log_input(mlflow.data.from_pandas(pd.DataFrame({"a": [1]})))
    with mlflow.start_span("call"):
        pass
    with mlflow.start_run(run_name="child", nested=True):
        mlflow.log_metric("loss", 5)
with mlflow.start_run(first.info.run_id):
    mlflow.log_metric("loss", 0.25, step=3)

id = client.create_run(experiment, run_name="unnamed").info.run_id
client.log_metric(id, "loss", 1, 1_600_000_000_000, 10)
client.log_batch(id, [Metric("loss", 2, 1_600_000_001_000, 20)], [Param("p", "1")], [RunTag("t", "u")])
client.update_run(id, name="client")
client.set_terminated(id, "KILLED")

for name, error in (("interrupted", KeyboardInterrupt), ("raised", ValueError("inside"))):
    try:
        with mlflow.start_run(run_name=name):
            mlflow.log_metric("loss", 1)
            raise error
    except (KeyboardInterrupt, ValueError):
        pass

mlflow.start_run(run_name="left open")
mlflow.log_metric("loss", 1)
raise RuntimeError("out of memory")
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    uri = new_database(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        done = captured(EVERYTHING, env=os.environ | {"MLFLOW_TRACKING_URI": uri}, status=1)
        runs = {run.name: trackhub.read(run.dir.absolute()) for run in journals()}
    assert "out of memory" in done.stderr, done.stderr
    return SimpleNamespace(done=done, folder=folder, runs=runs, place=Place(uri, "vision"))


def test_every_series_is_what_mlflow_holds(script):
    client, own = script.place.client, {run.info.run_name: run for run in script.place.runs()}
    assert own.keys() == script.runs.keys()
    for name, run in script.runs.items():
        assert set(run.series_names) == set(own[name].data.metrics)
        for key in set(run.series_names) - {"bad"}:
            history = client.get_metric_history(own[name].info.run_id, key)
            assert run.series(key) == sorted((point.step, point.value) for point in history)
    assert script.runs["fluent"].series("loss") == [(0, 1), (1, 1 / 2), (2, 1 / 3), (3, 1 / 4)]
    assert math.isnan(script.runs["fluent"].series("bad")[0][1])
    assert "not captured:" not in script.done.stderr.replace(last_line(script.done), "")


def test_a_run_keeps_its_description_times_and_parent(script, monkeypatch):
    monkeypatch.chdir(script.folder)
    fluent, client = script.runs["fluent"], script.runs["client"]
    assert (fluent.project, set(fluent.tags), fluent.note) == ("vision", {"team=a", "stage=test"}, "Why")
    assert fluent.params == {"lr": 0.1, "code": "007", "fast": True}
    assert (client.params, client.tags) == ({"p": 1}, ("t=u",))
    assert times(client, "loss") == [1_600_000_000, 1_600_000_001]
    assert identity(script.runs["child"]).parent.id == fluent.id


def test_the_status_is_right_where_mlflows_own_is_not(script):
    assert {name: run.status for name, run in script.runs.items()} == {
        "fluent": "finished",
        "child": "finished",
        "client": "killed",
        "interrupted": "killed",
        "raised": "failed",
        "left open": "failed",
    }
    assert script.place.runs()[-1].info.status == "FINISHED"
    assert "out of memory" in script.runs["left open"].error and "inside" in script.runs["raised"].error


def test_files_models_and_rich_values(script):
    run = script.runs["fluent"]
    files = {each.name: each for each in run.artifacts}
    assert set(files) == {"net", "docs/a.txt", "a.json", "plots/cm.png", "seen.json", "inner", "kept/out"}
    assert (files["net"].type, (files["net"].path / "weights.bin").read_bytes()) == ("model", b"weights")
    assert [json.loads(path.read_bytes()) for path in run.dir.glob("files/*/a.json")] == [{"a": 1}]
    assert (files["kept/out"].path / "inner/b.txt").read_bytes() == b"b"
    shown = [(each.name, each.step) for each in run.media]
    assert shown == [("docs/a", 2), ("plots/cm", 2), ("val/sample", 1), ("val/sample", 2), *[("seen", 2)] * 2]
    table = run.media[-1].value
    assert [row[1] for row in table.rows] == ["cat", "dog"]
    assert [image.width for image in table.images.values()] == [3, 3]


def test_a_dataset_is_an_input(script):
    (dataset,) = script.runs["fluent"].inputs
    (own,) = script.place.client.get_run(script.place.runs()[0].info.run_id).inputs.dataset_inputs
    assert (dataset.name, dataset.digest) == (own.dataset.name, own.dataset.digest)


def test_the_last_line_names_what_is_not_carried(script):
    assert "traces" in last_line(script.done)


@pytest.mark.slow
def test_autolog_goes_to_a_second_store_and_leaves_the_scripts_own_alone(tmp_path, monkeypatch):
    Path("other").mkdir()
    own, other = new_database(tmp_path), new_database(tmp_path / "other")
    Path("pyproject.toml").write_text(
        f'[tool.trackhub.trackers.mlflow]\ntracking_uri = "{other}"\n', encoding="utf-8"
    )
    source = f"""
        import matplotlib.figure, mlflow, numpy
        from sklearn import linear_model, model_selection

        mlflow.set_tracking_uri("{own}")
        mlflow.sklearn.autolog(log_models=False)
        search = model_selection.GridSearchCV(linear_model.Ridge(), {{"alpha": [1, 2]}}, cv=2)
        with mlflow.start_run():
            search.fit(numpy.arange(4.0).reshape(4, 1), numpy.array([1.0, 2, 3, 5]))
            mlflow.log_figure(matplotlib.figure.Figure(), "fit.png")
    """
    captured(source, to="mlflow")
    first, second = ({run.name: run for run in runs_at(uri)} for uri in (own, other))
    assert len(first) == 3 and not any(run.id for run in first.values())
    assert {name: (run.series, run.params, run.status) for name, run in second.items()} == {
        name: (run.series, run.params, run.status) for name, run in first.items()
    }
    assert [run.media for run in second.values() if run.media] == [{"fit": [0]}]


@pytest.mark.slow
def test_what_mlflow_had_only_queued_survives_a_kill_and_a_later_script_resumes_the_run(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := new_database(tmp_path))
    monkeypatch.setenv("MLFLOW_RUN_ID", Place(uri, "Default").client.create_run("0").info.run_id)
    source = """
        import os, pathlib, sys, mlflow

        for folder, name in (("shards", sys.argv[1]), ("state", "same")):
            pathlib.Path(sys.argv[1], folder, "inner").mkdir(parents=True)
            pathlib.Path(sys.argv[1], folder, "inner", name).write_text(f"{folder} {sys.argv[1]}")
            mlflow.log_artifact(f"{sys.argv[1]}/{folder}")
        for step in range(int(sys.argv[1]), int(sys.argv[1]) + 50):
            mlflow.log_metric("loss", step, step=step, synchronous=False)
        if step < 50:
            os.kill(os.getpid(), 9)
        mlflow.flush_async_logging()
    """
    assert captured(source, arguments=["0"], status=None, differs=KILLED).returncode in (-signal.SIGKILL, 137)
    assert (only_journal().status, len(only_journal().series("loss"))) == ("killed", 50)
    captured(source, to="mlflow", arguments=["50"], differs=KILLED)
    assert only_journal().series("loss") == [(step, step) for step in range(100)]
    assert (only_journal().status, len(runs_at(uri))) == ("finished", 1)
    # MLflow merges a folder into the earlier script's, so that one may go only if the new one has all its files.
    kept = sorted(path.read_text() for path in only_journal().dir.glob("files/*/*/inner/*"))
    assert kept == ["shards 0", "shards 50", "state 50"]


@pytest.mark.slow
def test_a_projects_run_has_the_launchers_params_and_the_scripts_metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", new_database(tmp_path))
    project = {
        "entry_points": {"main": {"parameters": {"lr": "float"}, "command": f"{sys.executable} job.py"}}
    }
    file("MLproject", json.dumps(project).encode())
    file("job.py", b"import mlflow; mlflow.log_metric('loss', 1)")
    captured("import mlflow; mlflow.run('.', parameters={'lr': 0.1}, env_manager='local')")
    run = only_journal()
    assert (run.params, run.series("loss"), run.status) == ({"lr": 0.1}, [(0, 1)], "finished")
