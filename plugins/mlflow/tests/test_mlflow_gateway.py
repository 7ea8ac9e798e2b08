"""A real server behind a gateway that misbehaves. `nox -s servers` runs this file against an older server too."""

import base64
import math
import os
import threading

import PIL.Image
import pytest
from cli_support import cli
from mlflow_gateway import CUT, LOGIN_PAGE, Answer
from mlflow_support import Place, deliver_again, differences, file, forget_sent, paused, read_back, sync
from scripts import eventually

import trackhub

pytestmark = pytest.mark.usefixtures("mlflow_without_pauses")


@pytest.fixture
def place(mlflow_server, tmp_path):
    return Place(mlflow_server.uri, tmp_path.name)


@pytest.fixture
def start(place, gateway):
    return lambda options=(), **arguments: place.start(
        {"tracking_uri": gateway.uri, **dict(options)}, **{"timeout": 0, **arguments}
    )


def image():
    return trackhub.Image(PIL.Image.new("L", (2, 2)))


def points(count):
    return [(step, step) for step in range(1, count + 1)]


def train(run, steps):
    for _ in range(steps):
        run.step({"loss": run.global_step + 1})


@pytest.mark.parametrize(
    ("broken", "answer", "name", "fix"),
    [
        ("is_for_files", 500, "digit at step 2", "can be reached and written to"),
        pytest.param("is_upload", LOGIN_PAGE, "digit at step 2", "login page", marks=pytest.mark.slow),
        pytest.param("is_upload", 413, "digit at step 2", "written to", marks=pytest.mark.slow),
        ("is_for_registry", 403, "model.onnx", "access to the model registry"),
    ],
)
def test_files_and_the_registry_hold_up_no_number(place, gateway, start, caplog, broken, answer, name, fix):
    gateway.rule = lambda request: answer if getattr(request, broken) else None
    with start({"register_models": True}, config={"lr": 1, "prompt": "p" * 7000}) as run:
        train(run, 2)
        state = run.state_dict()
        run.log({"digit": image()})
        run.log_artifact(file("model.onnx", b"model"), type="model", aliases=["prod"])
        train(run, 1)
    caplog.clear()
    with start({"register_models": True}, resume=state, id=run.id, config={"lr": 2}) as run:
        run.log_checkpoint(file("last.pt", b"weights"), score=1, mode="min")
        run.log_summary({"score": 1})
        ended = run.finish()["mlflow"]

    stored = place.stored()
    assert (stored.status, stored.series, stored.summary["score"]) == ("finished", {"loss": points(3)}, 1)
    assert (stored.params["lr"], len(stored.params["prompt"]), place.versions()) == ("2", 6000, [])
    assert (ended.state, ended.rejected) == ("pending", 0) and ended.pending_uploads
    (warning,) = [each for each in caplog.messages if "is not stored yet" in each]
    assert name in warning and fix in warning
    assert not sync(run)

    gateway.heal()
    assert sync(run)
    assert differences(run) == []
    assert (len(place.versions()), len(place.paths("params"))) == (3, 2)
    assert not [path for path in place.paths() if "probe" in path]


def test_a_file_of_the_same_size_does_not_pass_for_its_successor(place, gateway, start):
    with start() as run:
        run.log_artifact(file("notes.txt", b"first"))
        gateway.rule = lambda request: LOGIN_PAGE if request.is_upload else None
        run.log_artifact(file("notes.txt", b"later"))
    assert not sync(run)
    gateway.heal()
    assert sync(run) and place.stored().files == {"notes.txt": [b"later"]}

    for is_fooled in (lambda path: path.endswith("notes.txt"), lambda path: "artifacts?" in path, bool):
        gateway.rule = lambda request, is_fooled=is_fooled: LOGIN_PAGE if is_fooled(request.path) else None
        with pytest.raises(trackhub.TrackhubError, match="login page"):
            read_back(run)


@pytest.mark.parametrize("answer", [LOGIN_PAGE, Answer(200, b"{}"), 413, 503, CUT])
def test_an_image_after_the_first_is_stored_only_when_the_server_shows_it(place, gateway, start, answer):
    with start() as run:
        run.step({"digit": image()})
        gateway.rule = lambda request: answer if request.is_upload else None
        run.step({"digit": image()})
        assert run.wait(0)["mlflow"].pending_uploads == 1
        gateway.heal()
        run.step({"digit": image()})
    assert sync(run) and sorted(place.stored().media["digit"]) == [1, 2, 3]


@pytest.mark.parametrize("answer", [LOGIN_PAGE, 400, Answer(413, b'{"message": "Too long"}'), CUT])
def test_batches_that_fail_for_a_while_lose_nothing(place, gateway, start, answer):
    with paused(), start(config={"lr": 1}) as run:
        train(run, 8)
    gateway.rule = lambda request: answer if request.is_batch else None
    assert not sync(run)
    # Then every request fails once.
    seen = set()

    def fail_once(request):
        if request.is_batch and request.body not in seen:
            seen.add(request.body)
            return answer

    gateway.rule = fail_once
    assert any(sync(run) for _ in range(8))
    assert (place.stored().series, place.stored().params) == ({"loss": points(8)}, {"lr": "1"})


def test_a_large_batch_keeps_its_odd_values(place, start):
    with start() as run:
        run.step({"nan": math.nan, "low": -math.inf} | {f"m{number}": number / 3 for number in range(100)})
    assert len(place.run.data.metrics) == 102 and differences(run) == []


def test_a_request_that_died_between_its_points_and_its_tag_comes_again(place, start):
    with start() as run:
        for value in (math.nan, math.inf, 1):
            run.step({"loss": value})
    forget_sent(place)
    deliver_again(run)
    assert differences(run) == []


def test_what_can_never_fit_is_set_aside_and_the_rest_arrives(place, gateway, start, caplog):
    batches = []

    def rule(request):
        batches.append(request.is_batch)
        if len(request.body) > 5000:
            return Answer(413, b'{"message": "Too long"}', "application/json")
        return 400 if request.is_batch and b"DROP TABLE" in request.body else None

    with paused(), start(config={"lr": 1, "prompt": "p" * 5500}) as run:
        run.log_artifact(file("huge.bin", bytes(6000)))
        run.log_artifact(file("small.bin", b"fits"))
        for step in range(1, 201):
            run.step({"loss": step, "DROP TABLE": step})
    gateway.rule = rule
    assert not sync(run)

    stored = place.stored()
    assert (stored.status, stored.series) == ("finished", {"loss": points(200)})
    assert (stored.params, stored.files) == ({"lr": "1"}, {"small.bin": [b"fits"]})
    assert sum(batches) < 200
    (verdict,) = cli("runs", "--json").json
    assert [(each["state"], each["rejected"]) for each in verdict["trackers"].values()] == [
        ("delivered", 202)
    ]
    assert differences(run) == [("series", "DROP TABLE"), ("params", "prompt"), ("artifacts", "huge.bin")]

    gateway.heal()
    deliver_again(run)
    assert differences(run) == []


@pytest.mark.slow
def test_a_worker_outlasts_expired_credentials_and_a_slow_upload(place, gateway, start, monkeypatch, caplog):
    accepted, uploading, uploaded = ["Bearer FAKE-first"], threading.Event(), threading.Event()

    def rule(request):
        if request.headers["Authorization"] not in accepted:
            return 401
        if request.is_upload and request.path.endswith("big.bin"):
            uploading.set()
            uploaded.wait(200)

    def arrives(count):
        train(run, 1)
        eventually(lambda: run.wait(0.1) and place.runs() and place.run.data.metrics.get("loss") == count)

    gateway.rule = rule
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "FAKE-first")
    monkeypatch.setenv("HOME", os.getcwd())
    with start({"inline": False}, timeout=200) as run:
        run.log_artifact(file("big.bin", b"weights"))
        assert uploading.wait(200)
        run.log({"digit": image()})
        arrives(1)
        eventually(lambda: place.stored().media)
        uploaded.set()
        assert run.wait(200)["mlflow"].state == "delivered"

        accepted[0] = "Bearer FAKE-second"
        train(run, 1)
        eventually(lambda: run.wait(0.1)["mlflow"].error)
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "FAKE-second")
        arrives(3)

        accepted[0] = f"Basic {base64.b64encode(b'me:FAKE-third').decode()}"
        train(run, 1)
        eventually(lambda: run.wait(0.1)["mlflow"].error)
        file(
            ".mlflow/credentials",
            b"[mlflow]\nmlflow_tracking_username = me\nmlflow_tracking_password = FAKE-third",
        )
        arrives(5)

    stored = place.stored()
    assert (stored.status, stored.series, stored.files) == (
        "finished",
        {"loss": points(5)},
        {"big.bin": [b"weights"]},
    )
    assert caplog.text.count("refused the credentials") == 1
