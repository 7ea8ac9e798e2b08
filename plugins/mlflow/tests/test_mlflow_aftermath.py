"""What explains a run, edits, fetching, plain names, and what MLflow's page shows."""

import contextlib
import io
import json
import math
import sqlite3
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
from mlflow_support import (
    Place,
    deliver_again,
    differences,
    edit,
    fetch,
    file,
    forget_delivery,
    new_database,
    paused,
    read_back,
    sync,
)
from trackhub_mlflow._format import tags
from trackhub_mlflow._store import bulk

import trackhub
from trackhub.plugin import digest

pytestmark = pytest.mark.usefixtures("sending_the_console")


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return new_database(tmp_path_factory.mktemp("database"))


@pytest.fixture
def place(database, tmp_path):
    return Place(database, tmp_path.name)


def test_a_failure_is_explained_until_a_resume_succeeds(place):
    with pytest.raises(ValueError, match="diverged"), place.start(id="job") as run:
        print("epoch 1")
        raise ValueError("the loss diverged\nat step 3")
    assert place.run.data.tags["trackhub.error"] == "ValueError: the loss diverged\nat step 3"
    logs = {Path(path).name: place.content(path).decode() for path in place.paths("logs")}
    assert logs["traceback.txt"].startswith("Traceback") and "epoch 1\n" in logs["console.log"]
    assert f"pytest=={pytest.__version__}" in logs["requirements.txt"].splitlines()
    with place.start(id="job") as run:
        print("epoch 2")
    deliver_again(run)
    assert "trackhub.error" not in place.run.data.tags
    assert all(line in place.content("logs/console.log") for line in (b"epoch 1\n", b"epoch 2\n"))
    assert differences(run) == []


def test_an_edit_changes_only_what_is_ours(place):
    with pytest.raises(KeyboardInterrupt), place.start(name="first", tags=["keep", "drop!"]) as run:
        raise KeyboardInterrupt
    place.client.set_tag(place.run.info.run_id, "reviewed", "true")
    before = place.run
    edit(run, name="second", tag=["new"], untag=["drop!"], note="Too *slow*")
    deliver_again(run)
    info, tags = place.run.info, place.run.data.tags
    assert (info.run_name, tags["mlflow.note.content"]) == ("second", "Too *slow*")
    assert {key for key in tags if "." not in key} == {"keep", "new", "reviewed"}
    assert (info.status, info.start_time, info.end_time) == (
        "KILLED",
        before.info.start_time,
        before.info.end_time,
    )
    assert tags["trackhub.command"] == before.data.tags["trackhub.command"] and differences(run) == []
    edit(run, note="")
    assert "mlflow.note.content" not in place.run.data.tags


def test_a_tag_with_a_value_is_a_pair(place):
    with place.start(tags=["stage=prod", "url=http://a/?b=c", "data=a", "data=b"]) as run:
        pass
    assert {"stage": "prod", "url": "http://a/?b=c", "data": "a"}.items() <= place.run.data.tags.items()
    edit(run, tag=["stage=old"], untag=["stage=prod", "url=http://a/?b=c"])
    assert place.run.data.tags["stage"] == "old"
    assert "url" not in place.run.data.tags
    assert sorted(read_back(run).tags) == ["data=a", "data=b", "stage=old"]


def test_a_run_that_the_user_made_keeps_its_name_until_ours_is_changed(place):
    id = place.client.create_run(place.client.create_experiment(place.project), run_name="mine").info.run_id
    (run := place.start({"run_id": id})).finish()
    edit(run, tag=["new"])
    assert place.run.info.run_name == "mine"
    edit(run, name="renamed")
    assert place.run.info.run_name == "renamed"


def test_models_are_fetched_and_the_page_shows_no_bookkeeping(place):
    with place.start(config={"lr": 0.1}) as run:
        for step in (1, 2):
            run.step({"loss": step})
            run.log_checkpoint(file("last.pt", b"%d" % step), score=step, mode="min")
        run.log_artifact(file("net/a#1.bin", b"net").parent, name="net.v1", type="model", aliases=["prod"])
    deliver_again(run)
    assert place.client.search_logged_models([place.run.info.experiment_id]) == []
    shown = {key for key in place.run.data.tags if not key.startswith(("mlflow.", "trackhub.alias."))}
    assert shown == {f"trackhub.{name}" for name in ("id", "command", "cwd", "host", "pid", "python")}

    assert fetch(run, "checkpoint-min", "best", Path("best")) and Path("best").read_bytes() == b"1"
    assert fetch(run, "net.v1", None, Path("folder")) and digest(Path("folder")) == digest(Path("net"))
    assert not fetch(run, "other", None, Path("other"))


def test_every_run_has_the_same_few_bookkeeping_keys(place):
    for number in range(2):
        for _ in range(2):
            with place.start({"plain_names": True}, id=f"job-{number}") as run:
                run.step({f"loss({number})": 1})
                run.log_artifact(file(f"notes-{number}.txt", b"notes"))
                run.log_artifact(file("model.bin", b"model"), type="model")
    keys = [{key for key in each.data.tags if key.startswith("mlflow.trackhub.")} for each in place.runs()]
    assert keys == [{f"mlflow.trackhub.{name}" for name in ("attempt", "sent", "notes", "files")}] * 2


def test_bookkeeping_that_outgrows_a_tag_goes_on_in_the_next(place):
    with place.start() as run:
        for name in [*range(14), 0]:
            run.log_artifact(file("notes.txt", b"%d" % run.global_step), name=f"{name}{'n' * 200}")
            run.step({"loss": 1})
    assert "mlflow.trackhub.files.2" in place.run.data.tags
    assert differences(run) == []


def test_a_change_parses_only_the_tags_that_it_touches():
    stored = tags.with_entries({}, tags.FILES, {f"file-{number}": number for number in range(200)}, 100)
    with mock.patch.object(tags, "json", wraps=json) as counted:
        stored |= tags.with_entries(stored, tags.FILES, {"file-7": "x" * 50}, 100)
        found = tags.entry(stored, tags.FILES, "file-7")

    assert len(stored) > 20
    assert counted.loads.call_count == 3
    assert found == "x" * 50
    assert tags.entries(stored, tags.FILES) == {f"file-{n}": n for n in range(200)} | {"file-7": found}


def test_delivering_again_changes_nothing(place, database):
    for attempt in range(2):
        with place.start({"register_models": True}, id="job", config={"lr": attempt}, tags=["a=b"]) as run:
            for _ in range(3):
                run.step({"loss": -(step := run.global_step + 1)})
                run.log_summary(
                    {"score": step, "peak": math.inf, "either": "text" if step % 3 == 0 else step}
                )
                run.log_checkpoint(file("last.pt", b"%d" % step), metric="loss", mode="min")

    def everything():
        with contextlib.closing(sqlite3.connect(database.removeprefix("sqlite:///"))) as connection:
            return {*connection.iterdump(), *place.paths()}

    before = everything()
    deliver_again(run)
    assert everything() == before


def test_clips_moving_images_and_images_in_tables(place):
    frames = np.random.default_rng(0).random((3, 3, 4, 4))
    sound, film = trackhub.Audio(np.zeros(80), sample_rate=8000, caption="hush"), trackhub.Video(frames)
    image = trackhub.Image(frames[0])
    table = trackhub.Table([[image, image], [image, None]], columns=["all", "some"])
    with place.start() as run:
        run.step({"val/said": sound, "walk": film, "moving": trackhub.Image(film.data), "seen": table})
    deliver_again(run)
    for folder, data in (("audio", sound.data), ("video", film.data), ("captions", b"hush")):
        assert list(map(place.content, place.paths(folder))) == [data]
    assert [PIL.Image.open(io.BytesIO(place.content(path))).n_frames for path in place.paths("images")] == [
        3,
        3,
    ]
    (first, second) = json.loads(place.content(*place.paths("tables")))["data"]
    assert second[0]["type"] == "image" and place.content(second[0]["compressed_filepath"]) == image.data
    assert place.content(first[1].removeprefix("[image] ")) == image.data
    assert differences(run) == []


def test_plain_names_line_up_with_ultralytics_and_never_merge(place):
    values = {"metrics/mAP50(B)": 1, "ab": 2, "a(b)": 3, "c@d": 4, "c#d": 5, "cd": 6, "()": 7}
    with place.start({"plain_names": True}, id="job", config={"lr(0)": 1}, tags=["verdict"]) as run:
        run.step(values)
        run.log_summary({"ab": -1, "test/acc": -2, "best(x)": "good", "verdict": "fine"})
        run.step({"test/acc": 8})
    deliver_again(run)
    with place.start(id="job") as run:
        run.log({"metrics/mAP50(B)": 9}, step=3)
    data = place.run.data
    plain = {"metrics/mAP50B": 9, "ab": 2, "cd": 4, "summary/ab": -1, "test/acc": -2}
    assert plain.items() <= data.metrics.items() and len(data.metrics) == 10
    assert (data.params, data.tags["bestx"], data.tags["summary/verdict"]) == ({"lr0": "1"}, "good", "fine")
    assert read_back(run).series["metrics/mAP50(B)"] == [(1, 1), (3, 9)]
    assert differences(run) == []


def test_plain_names_takes_a_bool(place):
    with pytest.raises(trackhub.plugin.SetupError, match="true or false"):
        place.start({"plain_names": "no"})


def test_points_in_bulk_are_stored_as_mlflows_own_client_stores_them(place, database, monkeypatch):
    odd = [math.nan, math.inf, -math.inf, -0.5]
    rows = [{"a": odd[number % 4], "b": number, "c": -number} for number in range(bulk.FEW)]
    with paused(), place.start() as run:
        for number, row in enumerate([*rows, *rows, {f"m{each}": each for each in range(1000)}]):
            run.log(row, step=number % len(rows) * 7 % 20)

    def tables():
        assert sync(run)
        id = place.run.info.run_id
        with sqlite3.connect(database.removeprefix("sqlite:///")) as connection:
            query = (
                "SELECT key, step, timestamp, value, is_nan FROM {} WHERE run_uuid = ? ORDER BY 1, 2, 3, 4"
            )
            found = [
                connection.execute(query.format(name), [id]).fetchall()
                for name in ("metrics", "latest_metrics")
            ]
        connection.close()
        return found

    in_bulk = tables()
    place.client.rename_experiment(place.run.info.experiment_id, "in bulk")
    forget_delivery(run)
    monkeypatch.setattr(bulk, "can_insert", lambda path: False)
    assert in_bulk == tables() and len(in_bulk[0]) > 1100
