"""The journal decides what is newest, whatever the clock says."""

import time

import pytest
from mlflow_support import Place, deliver_again, differences, file, forget_sent, new_database, paused, sync


@pytest.fixture
def place(tmp_path):
    return Place(new_database(tmp_path), "demo")


@pytest.fixture
def step_back(monkeypatch):
    def step_back():
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() - 900)

    return step_back


def log_everything(run, value):
    run.log({"acc": value}, step=2)
    run.log_summary({"score": value, "verdict": f"v{value}", "either": value if value % 2 else "text"})
    run.log_params({"lr": value})
    run.log_checkpoint(file("last.pt", b"%d" % value), score=value, mode="min")
    run.log_artifact(file("notes.txt", b"%d" % value))
    run.log_artifact(file("model.onnx", b"%d" % value), type="model", aliases=["prod"])


def assert_shows(place, value):
    stored = place.stored()
    assert place.run.data.metrics["acc"] == value
    assert [stored.summary[key] for key in ("score", "best/score", "either")] == [value] * 3
    assert stored.summary["verdict"] == f"v{value}"
    assert (stored.params, stored.files["notes.txt"]) == ({"lr": str(value)}, [b"%d" % value])
    assert stored.series["acc"] == [(2, each) for each in range(-1, value - 1, -1)]
    for model, alias in (("demo-model.onnx", "prod"), ("demo-checkpoint-min", "best")):
        folder = place.client.get_model_version_by_alias(model, alias).tags["trackhub.folder"]
        assert place.content(*place.paths(folder)) == b"%d" % value
    assert place.run.info.end_time >= place.run.info.start_time


def test_a_clock_that_steps_back_within_an_attempt_and_between_nodes(place, step_back):
    with place.start({"register_models": True}) as first:
        state = first.state_dict()
        for value in (-1, -2, -3):
            log_everything(first, value)
            step_back()
    assert_shows(place, -3)
    deliver_again(first)
    assert_shows(place, -3)
    assert differences(first) == []

    with place.start({"register_models": True}, resume=state, dir="another node") as second:
        for value in (-4, -5):
            log_everything(second, value)
    for run in (first, second):
        assert_shows(place, -5)
        deliver_again(run)
    assert_shows(place, -5)
    assert place.run.data.tags["trackhub.rewind"] == "0"


def test_a_row_with_a_new_time_is_stored_once_if_its_request_dies_halfway(place, step_back):
    with place.start() as run:
        run.log({"acc": 2})
        step_back()
        run.log({"acc": 1})
    forget_sent(place)
    deliver_again(run)
    assert (place.stored().series, place.run.data.metrics) == ({"acc": [(0, 2), (0, 1)]}, {"acc": 1})


def test_a_late_attempt_ends_on_its_own_last_summary_values(place, step_back):
    with paused(), place.start(dir="old") as old:
        for value in (2, 1):
            old.log_summary({"own": value, "own text": f"v{value}", "shared": value})
            old.log_artifact(file("notes.txt", b"A file has what came before it flushed."))
            step_back()
        state = old.state_dict()
    with place.start(resume=state, dir="new") as new:
        new.log_summary({"shared": 0})
    assert sync(old)
    assert place.stored().summary == {"own": 1, "own text": "v1", "shared": 0}
