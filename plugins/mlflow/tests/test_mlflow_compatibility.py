"""What an earlier release stored, and an MLflow that lacks an internal."""

import builtins
import json
import time
from pathlib import Path
from unittest import mock

import mlflow
import pytest
from fixed_attempts import FIRST, SECOND, THIRD, deliver
from mlflow.entities import Metric, Param
from mlflow_support import Place, differences, file, forget_delivery, new_database, read_back, sync
from released import unpack
from trackhub_mlflow import MLflowTracker

import trackhub

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def place(tmp_path):
    return Place(new_database(tmp_path), "demo")


@pytest.mark.parametrize("format", ["format-1", "format-3"])
@pytest.mark.parametrize("again", [[], [FIRST, SECOND]])
def test_a_stored_run_goes_on_and_nothing_is_sent_twice(place, again, format):
    client, held = place.client, json.loads((FIXTURES / format / "run.json").read_bytes())
    run_id = client.create_run(client.create_experiment("demo"), tags=held["tags"]).info.run_id
    params = [Param(*each) for each in held["params"].items()]
    client.log_batch(run_id, [Metric(*each) for each in held["metrics"]], params)
    client.set_terminated(run_id, held["status"])
    state = {} if again else json.loads((FIXTURES / format / "state.json").read_bytes()) | {"run_id": run_id}
    # The database would hide a point that is sent twice.
    with mock.patch.object(mlflow.MlflowClient, "log_batch", side_effect=client.log_batch) as log_batch:
        for attempt in again:
            deliver(MLflowTracker(tracking_uri=place.uri), state, **attempt)
    assert [call for call in log_batch.call_args_list if any(call.args[1:3])] == []
    # The fixture has no files, so a delivery that starts over restores the newest checkpoint.
    assert place.run.info.status == "FAILED"
    assert [place.content(path) for path in place.paths("checkpoints")] == [b"2000"] * bool(again)
    deliver(MLflowTracker(tracking_uri=place.uri), state, **THIRD)

    stored = place.stored()
    assert stored.series["loss"] == [(1, 1000), (2, 1000), (3, 1000), (3, 2000), (4, 2000), (5, 3000)]
    assert (stored.status, stored.params, len(stored.series)) == ("finished", {"lr": "3000.0"}, 2)
    assert [place.content(path) for path in place.paths("checkpoints")] == [b"3000"]


def test_a_run_of_format_1_is_converted_once(place):
    tags = {
        "trackhub.id": "job",
        "trackhub.attempt": "1.0",
        "trackhub.sent.a": "3",
        "old": "true",
        "by": "me",
    }
    place.client.create_run(place.client.create_experiment("demo"), tags=tags)
    (run := place.start(id="job", tags=["new"])).finish()
    tags = place.run.data.tags
    assert not {"trackhub.attempt", "trackhub.sent.a"} & tags.keys()
    assert (tags["mlflow.trackhub.attempt"], tags["mlflow.trackhub.sent"]) == (repr(run.started), '{"a":3}')
    assert sorted(read_back(run).tags) == ["new", "old"]


def test_a_run_of_format_2_is_read_as_it_is_and_converted_when_it_is_written_to():
    unpack("behind")
    place, run = Place(f"sqlite:///{Path.cwd()}/mlflow.db", "demo"), trackhub.read("job")
    before = place.run.data.tags
    assert ("notes.txt", None) in read_back(run).artifacts
    assert place.run.data.tags == before
    assert sync(run)
    assert differences(run) == []
    keys = {key.removeprefix("mlflow.trackhub.") for key in place.run.data.tags if "mlflow.trackhub." in key}
    assert keys == {"attempt", "sent", "notes", "files", "has_media"}


def test_a_tag_that_format_2_stored_under_a_repaired_key_becomes_a_pair(place):
    described = json.dumps({"name": "0", "tags": {"stage_prod-05040bfc": "stage=prod"}})
    tags = {"mlflow.trackhub.attempt": "1.0", "mlflow.trackhub.described": described}
    tags |= {"trackhub.id": "job", "stage_prod-05040bfc": "true"}
    place.client.create_run(place.client.create_experiment("demo"), tags=tags)
    place.start(id="job", tags=["stage=prod"]).finish()
    assert {key: value for key, value in place.run.data.tags.items() if "stage" in key} == {"stage": "prod"}


def hide(monkeypatch, module):
    """Take a module away from the plugin only, since MLflow itself still needs it."""
    real = builtins.__import__

    def without(name, globals=None, *arguments, **options):
        if name == module and (globals or {}).get("__name__", "").startswith("trackhub_mlflow"):
            raise ModuleNotFoundError(name=name)
        return real(name, globals, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", without)


def test_without_a_way_to_the_artifact_store_only_files_wait(place, monkeypatch, caplog):
    hide(monkeypatch, "mlflow.store.artifact.artifact_repository_registry")
    with place.start(timeout=0) as run:
        run.log_artifact(file("notes.txt", b"notes"))
        run.step({"loss": 1})
    assert (place.stored().status, place.stored().series) == ("finished", {"loss": [(1, 1)]})
    assert f"notes.txt is not stored yet (mlflow {mlflow.__version__} lacks" in caplog.text


def test_without_a_safe_way_to_create_a_database_the_run_is_refused(place, monkeypatch):
    hide(monkeypatch, "mlflow.store.tracking.sqlalchemy_store")
    state = place.start({"tracking_uri": "sqlite:///new.db"}).finish()["mlflow"]
    assert state.state == "refused" and f"mlflow {mlflow.__version__} lacks" in state.error
    assert not Path("new.db").exists()


def test_ending_a_run_leaves_the_users_asynchronous_logging_working(place):
    other = place.client.create_run("0").info.run_id
    place.client.log_metric(other, "before", 1, synchronous=False)
    place.start().finish()
    place.client.log_metric(other, "after", 2, synchronous=False).wait()
    place.client.set_terminated(other)
    assert place.client.get_run(other).data.metrics == {"before": 1, "after": 2}


def test_a_file_of_format_1_gives_way_only_to_a_newer_one(place):
    """Format 1 ranked versions by their times, and its list of tables could be cut short by the server."""
    with place.start() as run:
        run.log_artifact(file("notes.txt", b"first"))
        run.step({"loss": 1})
        run.log_artifact(file("notes.txt", b"second"))
        run_id, tag = place.run.info.run_id, "mlflow.trackhub.files"
        ((key, pointer),) = json.loads(place.run.data.tags[tag]).items()
        pointer["logged"] = [run.started, time.time() + 900]
        place.client.set_tag(run_id, tag, json.dumps({key: pointer}))
        place.client.set_tag(run_id, "mlflow.loggedArtifacts", '[{"path": "a", "type": "table"}, {"path": "b')
        run.step({"samples": trackhub.Table([[1]], columns=["a"])})
        run.log_artifact(file("notes.txt", b"after the clock went back"))
    assert place.stored().files == {"notes.txt": [b"after the clock went back"]}
    assert len(json.loads(place.run.data.tags["mlflow.loggedArtifacts"])) == 2

    # Only the older versions can be sent again once the newest has been cleaned.
    place.client.set_tag(run_id, tag, json.dumps({key: pointer | {"step": 2}}))
    next(path for path in run.dir.glob("files/*/*") if b"clock" in path.read_bytes()).unlink()
    forget_delivery(run)
    sync(run)
    assert place.stored().files == {"notes.txt": [b"after the clock went back"]}
