"""`trackhub import` of MLflow's databases, folders and servers."""

import contextlib
import math
import shutil
import sqlite3
import zipfile
from pathlib import Path

import all_stores
import numpy as np
import PIL.Image
import pytest
from cli_support import cli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from importing import identity, imported, media, report, snapshot, times
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, LoggedModelOutput, Metric
from mlflow_servers import Server
from mlflow_support import file, new_database
from trackhub_mlflow._format import database, mlruns
from trackhub_mlflow._format.decoder import Point

import trackhub
from trackhub.plugin import Input
from trackhub.sources import Damage, End, FoundRun

START = 1_600_000_000_000
OLD = Path(__file__).parent / "fixtures/importing/mlflow-1.20.2.zip"


def write(uri, artifacts=None):
    client = MlflowClient(uri)
    experiment = client.create_experiment("vision", artifacts)
    parent = client.create_run(experiment, START, run_name="sweep").info.run_id
    tags = {"mlflow.parentRunId": parent, "team": "a", "mlflow.note.content": "Why"}
    id = client.create_run(experiment, START + 1, tags, "first").info.run_id
    for key, value in {"lr": 0.1, "code": "007", "fast": True}.items():
        client.log_param(id, key, value)
    metrics = [Metric("val/loss", 1 / 2**step, START + 1000 * step, 10 * step) for step in range(3)]
    client.log_batch(id, [*metrics, Metric("bad", math.nan, START, 0)])
    client.log_text(id, "hello", "docs/a.txt")
    client.log_image(id, np.zeros((2, 3, 3), "uint8"), key="sample", step=10, synchronous=True)
    client.log_table(id, {"a": [1]}, "scores.json")
    model = client.create_logged_model(experiment, "net", id).model_id
    Path("model.pt").write_bytes(b"weights")
    client.log_model_artifact(model, "model.pt")
    client.log_outputs(id, [LoggedModelOutput(model, 0)])
    client.log_inputs(id, [DatasetInput(Dataset("cats", "0123", "s3", '{"uri": "s3://sets/cats"}'), [])])
    client.set_terminated(id, "FINISHED", START + 5000)
    client.delete_run(client.create_run(experiment).info.run_id)
    client.create_run(experiment, tags={"trackhub.id": "ours"})
    return client, id


def check(source):
    found = report(source)
    assert found["left_out"] == {"deleted runs": 1, "runs that trackhub wrote": 1}
    parent, run = (trackhub.read(each["id"]) for each in found["runs"])
    assert (parent.name, parent.status, identity(run).parent.id) == ("sweep", "killed", parent.id)
    assert (run.project, run.name, run.tags, run.status) == ("vision", "first", ("team=a",), "finished")
    assert (run.created, run.params) == ((START + 1) / 1000, {"lr": 0.1, "code": "007", "fast": True})
    assert run.note == "Why"
    assert run.series("val/loss") == [(0, 1), (10, 0.5), (20, 0.25)]
    assert times(run, "val/loss") == [START / 1000 + step for step in range(3)]
    assert run.inputs == (Input(name="cats", type="dataset", uri="s3://sets/cats", digest="0123"),)
    assert math.isnan(run.series("bad")[0][1])
    assert [(name, step) for name, step, _ in media(run)] == [("sample", 10), ("scores", 20)]
    files = {each.name: each for each in run.artifacts}
    assert set(files) == {"docs", "scores.json", "net", "notes.md"}
    assert (files["docs"].path / "a.txt").read_bytes() == b"hello"
    assert (files["net"].type, (files["net"].path / "model.pt").read_bytes()) == ("model", b"weights")
    return run


def store(kind, monkeypatch):
    top = Path("src").absolute()
    top.mkdir()
    if kind == "sqlite":
        return new_database(top), (top / "mlruns/1").as_uri()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return (top / "mlruns").as_uri(), None


@pytest.mark.parametrize("kind", ["sqlite", "folder"])
def test_todays_stores_are_read_whole_and_a_second_import_adds_what_is_new(kind, monkeypatch):
    uri, artifacts = store(kind, monkeypatch)
    client, id = write(uri, artifacts)
    before = snapshot("src")
    run = check("src")
    assert [each["outcome"] for each in report(uri)["runs"]] == ["unchanged"] * 2
    assert snapshot("src") == before
    client.log_metric(id, "val/loss", 9, START + 9000, 5)
    client.log_text(id, "more", "b.txt")
    shutil.move("src", "moved")
    grown = report("moved")["runs"][1]
    assert (grown["id"], grown["added"]) == (run.id, {"scalars": 1, "files": 1})


def test_clips_and_the_images_in_a_table_are_rich_values(monkeypatch):
    uri, artifacts = store("sqlite", monkeypatch)
    client = MlflowClient(uri)
    id = client.create_run(client.create_experiment("speech", artifacts)).info.run_id
    sound, film = trackhub.Audio(np.zeros(80), sample_rate=8000), trackhub.Video(np.zeros((2, 3, 4, 4)))
    for path, data in {"said.wav": sound.data, "walk.gif": film.data, "broken.mp3": b"no sound"}.items():
        client.log_artifact(id, file(path, data), "clips")
    client.log_table(id, {"seen": [PIL.Image.new("L", (3, 2))], "label": ["cat"]}, "seen.json")
    (run,) = imported("src")
    values = {each.name: each.value for each in run.media}
    assert set(values) == {"clips/said", "clips/walk", "seen"}
    assert (values["clips/said"].data, values["clips/walk"].data) == (sound.data, film.data)
    assert (values["seen"].images[0, 0].width, values["seen"].rows[0][1]) == (3, "cat")


@pytest.mark.slow
def test_a_servers_run_is_read_page_by_page_and_arrives_in_the_other_trackers(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("trackhub_mlflow._format.server.RUNS_PER_PAGE", 2)
    monkeypatch.setattr("trackhub_mlflow._format.server.POINTS_PER_PAGE", 2)
    folder = tmp_path_factory.mktemp("server")
    with Server(folder) as server:
        write(server.uri)
        assert "answered 404" in report(f"{server.uri}/nothing", status=1)["damage"][0]
        run = check(server.uri)
        again = report(server.uri, "--to", "dvclive", "--to", "wandb", "--to", "tensorboard")
    assert [each["outcome"] for each in again["runs"]] == ["unchanged"] * 2
    for tracker in ("dvclive", "wandb", "tensorboard"):
        stored = {each.id: each for each in all_stores.STORES[tracker].stored_runs(Path.cwd())}[run.id]
        assert stored.series["val/loss"] == run.series("val/loss")
        assert (float(stored.params["lr"]), stored.media["sample"]) == (0.1, [10])
        assert tracker == "tensorboard" or b"weights" in stored.files["model.pt"]
    assert cli("verify", run.id).status == 0
    from_database = report(folder, "--dry-run")["runs"][1]
    assert from_database["id"] == run.id and "scalars" not in from_database["added"]


@pytest.fixture
def old():
    """The folder of the run that the file store has."""
    zipfile.ZipFile(OLD).extractall("src")
    return next(Path("src").glob("mlruns/1/*/params/lr")).parents[1]


def test_both_stores_of_mlflow_1_are_read_and_not_upgraded(old):
    before = snapshot("src")
    runs = imported("src")
    assert snapshot("src") == before
    assert len(runs) == 2
    for run in runs:
        assert (run.project, run.name, run.status, run.params) == ("vision", "first", "failed", {"lr": 0.1})
        assert run.series("val/loss") == [(0, 1), (10, 1 / 2), (20, 1 / 3)]
        assert math.isnan(run.series("bad")[0][1])
        assert [each.path.read_bytes() for each in run.artifacts] == [b"hello"]
    for part in (old, old.parent, "src/mlflow.db"):
        assert [each["outcome"] for each in report(part)["runs"]] == ["unchanged"]


def test_a_write_ahead_log_is_read_and_no_file_appears_beside_it(old):
    with contextlib.closing(sqlite3.connect("src/mlflow.db", isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("UPDATE params SET value = '0.2'")
        shutil.copytree("src", "killed", ignore=shutil.ignore_patterns("*-shm"))
    for top in ("killed", "src"):
        Path(top, "mlflow.db").rename(f"{top}/team.db")
        with contextlib.suppress(FileNotFoundError):
            Path(top, "mlflow.db-wal").rename(f"{top}/team.db-wal")
        before = snapshot(top)
        assert imported(f"{top}/team.db")[0].params == {"lr": 0.2}
        assert snapshot(top) == before


def test_no_path_or_link_is_followed_out(old):
    shutil.move("src/artifacts", "outside")
    [far] = Path("outside").absolute().glob("1/*/artifacts")
    with contextlib.closing(sqlite3.connect("src/mlflow.db", isolation_level=None)) as db:
        db.execute("UPDATE runs SET artifact_uri = ?", [str(far)])
    (old / "params/far").symlink_to(far / "notes.txt")
    (old / "artifacts/far").symlink_to(far)
    first, second = report("src")["runs"]
    assert first["left_out"] == {"artifact folders that are not in the source": 1}
    assert second["left_out"] == {"links that lead out of the source": 2}
    assert ("files" in first["added"], second["added"]["files"], second["added"]["params"]) == (False, 1, 1)


def test_damaged_files_cost_only_themselves(old):
    Path("src/mlflow.db").write_bytes(b"")
    (old / "meta.yaml").write_bytes(b"a: [")
    (old / "metrics/odd").write_bytes(b"1 0.5\n2 1 3 set digest\n2 1 3\n" + b"1" * 20_000 + b"\n3 1 4\n4 0.")
    found = report("src", status=1)
    assert "mlflow.db cannot be read: it is empty" in found["damage"][0]
    [run] = [each for each in found["runs"] if each["name"] == "first"]
    assert trackhub.read(run["id"]).series("odd") == [(0, 0.5), (3, 1), (4, 1)]
    assert (len(run["damage"]), run["left_out"]) == (3, {"exact repeats of a point": 1})


POINTS = [Point(START + step, step, "loss", step / 8) for step in range(6)]
DATA = "".join(f"{p.milliseconds} {p.value} {p.step}\n" for p in POINTS).encode()
SEEDED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def read(data):
    Path("loss").write_bytes(data)
    found = list(mlruns.points(Path("loss"), "loss"))
    return [each for each in found if isinstance(each, Point)], any(isinstance(e, Damage) for e in found)


@SEEDED
@given(st.integers(0, len(DATA)))
def test_a_cut_costs_only_the_lines_after_it(size):
    assert read(DATA[:size]) == (POINTS[: DATA[:size].count(b"\n")], not DATA[:size].endswith(b"\n"))


@SEEDED
@given(st.integers(0, len(DATA) - 1), st.integers(0, 255) | st.sampled_from(b" \n"))
def test_an_altered_byte_costs_only_the_lines_that_it_touches(at, byte):
    data = bytearray(DATA)
    data[at] = byte
    first, last = DATA[:at].count(b"\n"), DATA[: at + 1].count(b"\n")
    assert {point for point in POINTS if not first <= point.step <= last} <= set(read(data)[0])


@SEEDED
@given(st.data())
def test_a_cut_or_altered_database_gives_runs_or_names_itself(choices):
    data = bytearray(zipfile.ZipFile(OLD).read("mlflow.db"))
    at = choices.draw(st.integers(0, len(data) - 1))
    at = len(data) - len(data[at:].lstrip(b"\0")) if any(data[at:]) else at  # Most of the file is free space.
    if choices.draw(st.booleans()):
        del data[at:]
    else:
        data[at] ^= choices.draw(st.integers(1, 255))
    Path("mlflow.db").write_bytes(data)
    for found in database.find(Path("mlflow.db"), lambda path: False):
        items = list(found.read()) if isinstance(found, FoundRun) else [found]
        assert all("mlflow.db" in item.message for item in items if isinstance(item, Damage))
        assert not isinstance(found, FoundRun) or isinstance(items[-1], (End, Damage))
