"""A real server, and real workers unless a test says otherwise."""

import base64
import os
import threading
import time
from pathlib import Path

import mlflow
import numpy as np
import pytest
from mlflow_support import Place, file, read_back, sync
from scripts import command, eventually

import trackhub


@pytest.fixture
def place(mlflow_server, tmp_path):
    return Place(mlflow_server.uri, tmp_path.name)


def start(place, uri, options=(), **arguments):
    return place.start(
        {"tracking_uri": uri, "inline": False, **dict(options)}, **{"timeout": 200, **arguments}
    )


def state(run):
    return run.wait(0.1)["mlflow"]


def points(count):
    return {"loss": [(step, step) for step in range(1, count + 1)]}


def train(run, steps):
    for _ in range(steps):
        run.step({"loss": run.global_step + 1})


def test_faults_before_and_after_the_server_stores_a_request(place, gateway, monkeypatch):
    def answer(status):
        seen = threading.Event()
        gateway.rule = lambda request: seen.set() or status
        return seen

    creations = [
        "experiments/create",
        "runs/create",
        "runs/log-batch",
        "runs/update",
        "registered-models/create",
    ]
    pending = {*creations, "model-versions/create", "registered-models/alias", "model.onnx", ".png"}

    def late_and_then_504(request):
        time.sleep(0.01)
        if request.command != "GET" and (ends := set(filter(request.path.endswith, pending))):
            pending.difference_update(ends)
            assert request.forward()[0] == 200
            return 504

    refused = answer(503)
    with start(place, gateway.uri, {"register_models": True}, config={"lr": 1}) as run:
        train(run, 1200)
        assert refused.wait(200)
        assert answer(429).wait(200)
        gateway.rule = late_and_then_504
        run.log({"digit": trackhub.Image(np.zeros((2, 2), np.uint8))})
        run.log_artifact(file("model.onnx", b"weights"), type="model", aliases=["prod"])

    stored = place.stored()
    assert not pending
    assert (stored.status, stored.series, stored.params) == ("finished", points(1200), {"lr": "1"})
    assert (stored.files, stored.media) == ({"model.onnx": [b"weights"]}, {"digit": [1200]})
    (version,) = place.versions()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", place.uri)
    folder = mlflow.artifacts.download_artifacts(f"models:/{version.name}@prod", dst_path="fetched")
    assert Path(folder, "model.onnx").read_bytes() == b"weights"


def test_a_server_that_never_answers(place, gateway, caplog):
    with start(place, gateway.uri, timeout=1) as run:
        train(run, 5)
        eventually(lambda: state(run).state == "delivered")
        gateway.rule = gateway.hang
        train(run, 5)
    assert f"trackhub sync {run.id}" in caplog.text
    assert (place.stored().status, place.stored().series) == ("running", points(5))

    gateway.heal()
    command("sync")
    assert (place.stored().status, place.stored().series) == ("finished", points(10))


def test_wrong_credentials_wait_for_a_sync(place, gateway, monkeypatch):
    gateway.rule = lambda request: None if request.headers["Authorization"] == "Bearer FAKE-right" else 401
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "FAKE-wrong")
    with place.start({"tracking_uri": gateway.uri}) as run:
        train(run, 3)
    assert state(run).state == "refused" and "MLFLOW_TRACKING_TOKEN" in state(run).error

    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "FAKE-right")
    assert sync(run)
    assert place.stored().series == points(3)


def test_a_password_in_the_uri_is_sent_and_never_stored(place, gateway, monkeypatch, caplog):
    expected = f"Basic {base64.b64encode(b'me:FAKE123').decode()}"
    gateway.rule = lambda request: None if request.headers["Authorization"] == expected else 401
    uri = gateway.uri.replace("://", "://me:FAKE123@")
    with place.start({"tracking_uri": uri}) as run:
        train(run, 3)
    info = place.run.info
    assert state(run).link.startswith(f"{gateway.uri}/#/experiments/{info.experiment_id}/runs/{info.run_id}?")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    command("sync", run.id, "--to", "mlflow", "--again")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    Path("pyproject.toml").write_text(
        f"[tool.trackhub.trackers.mlflow]\ntracking_uri = '{uri}'", encoding="utf-8"
    )
    command("sync", run.id, "--to", "mlflow", "--again")

    assert place.stored().series == points(3)
    assert not any(b"FAKE123" in path.read_bytes() for path in run.dir.rglob("*") if path.is_file())
    assert "FAKE123" not in caplog.text + str(place.run.data.tags)


def test_a_deleted_run_is_reported_and_continues_once_restored(place):
    with place.start() as run:
        train(run, 1)
        run_id = place.run.info.run_id
        place.client.delete_run(run_id)
        train(run, 1)
    assert state(run).state == "refused" and "mlflow runs restore" in state(run).error
    assert not sync(run)
    assert place.runs() == []

    place.client.restore_run(run_id)
    assert sync(run)
    assert (place.stored().status, place.stored().series) == ("finished", points(2))


def test_files_with_names_that_a_url_would_change(place):
    names = ["a#1.txt", "a#2.txt", "a?b.txt", "100%25.txt", "é b+c.txt"]
    with place.start() as run:
        for name in names:
            run.log_artifact(file(name, name.encode()))
            file(f"folder/{name}", name.encode())
        run.log_artifact("folder")
        for score in (1, 2):
            run.log_checkpoint(file("ckpt/weights", b"%d" % score).parent, score=score, mode="max")
    files = place.stored().files
    assert files.pop("weights") == [b"2", b"2"]
    assert sorted(files.values()) == sorted([name.encode()] * 2 for name in names)
    assert {name for name, _ in read_back(run).artifacts} == {*names, "folder", "checkpoint-max"}


@pytest.mark.usefixtures("mlflow_without_pauses")
def test_a_server_that_limits_sizes_and_forbids_deleting(place, gateway, caplog):
    gateway.rule = lambda request: (
        403 if request.command == "DELETE" else 413 if len(request.body) > 1e6 else None
    )
    with place.start({"tracking_uri": gateway.uri}, config={f"p{n}": "é" * 6000 for n in range(40)}) as run:
        run.log_artifact(file("huge.bin", bytes(2_000_000)))
        for score in (1, 2):
            run.log_checkpoint(file("last.pt", b"%d" % score), score=score, mode="max")
    stored = place.stored()
    assert (stored.status, len(stored.params), list(stored.files)) == ("finished", 40, ["last.pt"])
    assert sorted(stored.files["last.pt"]) == [b"1", b"2", b"2"]
    assert state(run).rejected == 1 and "delete files" in caplog.text


@pytest.mark.slow
def test_a_worker_joins_the_users_run_across_a_restart_of_the_server(place, mlflow_server, monkeypatch):
    server = mlflow_server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    with mlflow.start_run(experiment_id=place.client.create_experiment(place.project)):
        with trackhub.start("another", trackers=["mlflow"], timeout=200) as run:
            train(run, 5)
            eventually(lambda: state(run).state == "delivered")
            server.stop()
            try:
                train(run, 5)
                eventually(lambda: state(run).error)
            finally:
                server.start()
            train(run, 5)
        assert (place.stored().status, place.stored().series) == ("running", points(15))
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ
