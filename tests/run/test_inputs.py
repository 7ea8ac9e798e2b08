"""`use_artifact()`, and the lineage that `show` finds."""

import threading
import time
from pathlib import Path

import pytest
from cli_support import cli

import trackhub
from trackhub._base import files
from trackhub.plugin import Input, digest
from trackhub.testing import Recorder


def start(**arguments):
    return trackhub.start("demo", trackers=[], **arguments)


def file(name, content=b"1,2"):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def slow_disk(monkeypatch):
    """No digest is ready until the test sets this event."""
    released = threading.Event()
    monkeypatch.setattr(files, "digest", lambda path: released.wait() and "f" * 64)
    yield released
    released.set()


def test_an_input_is_recorded_once_with_its_digest_and_not_copied():
    data, recorder = file("data/train.csv"), Recorder()
    with start(plugins=[recorder]) as run:
        run.use_artifact("data/train.csv")
        run.use_artifact(data)
        run.use_artifact("data", name="all", type="corpus")
    folder = Input(name="all", type="corpus", uri=str(data.parent), digest=digest(data.parent))
    one = Input(name="train.csv", type="dataset", uri=str(data), digest=digest(data))
    assert trackhub.read(run.id).inputs == (one, folder)
    assert [call.arguments["input"] for call in recorder.calls if call.hook == "on_input"] == [
        one,
        one,
        folder,
    ]
    assert not (run.dir / "files").exists()


def test_a_uri_is_kept_as_text_without_its_secrets():
    with start() as run:
        run.use_artifact("https://me:hunter2secret@127.0.0.1:9/sets/cats.tar?v=2", digest="etag-1")
        run.use_artifact("models:/base@prod", type="model")
    cats, base = trackhub.read(run.id).inputs
    assert (cats.name, cats.digest) == ("cats.tar", "etag-1")
    assert "hunter2secret" not in cats.uri
    assert base == Input(name="base@prod", type="model", uri="models:/base@prod")


@pytest.mark.parametrize(("given", "words"), [("typo.csv", "no file or folder"), (None, "a path or a URI")])
def test_what_is_no_input_is_named_in_a_warning(given, words, caplog):
    with start() as run:
        run.use_artifact(given)
    assert words in caplog.text
    assert trackhub.read(run.id).inputs == ()


def test_training_goes_on_while_a_folder_is_hashed(slow_disk):
    with start() as run:
        run.use_artifact(file("data/a").parent)
        run.step({"loss": 1})
        assert [each.digest for each in trackhub.read(run.id).inputs] == [None]
        slow_disk.set()
    assert [each.digest for each in trackhub.read(run.id).inputs] == ["f" * 64]


@pytest.mark.usefixtures("slow_disk")
def test_a_run_that_is_cut_short_still_names_its_input():
    run = start(plugins=[recorder := Recorder()])
    run.use_artifact(file("data/a").parent)
    run.finish("killed")
    assert [(each.name, each.digest) for each in trackhub.read(run.id).inputs] == [("data", None)]
    assert recorder.hooks.count("on_input") == 1


def test_an_input_that_changes_meanwhile_gets_no_digest(slow_disk, caplog):
    with start() as run:
        run.use_artifact(file("data/a").parent)
        time.sleep(0.03)  # A file's time is coarse.
        file("data/a", b"other")
        slow_disk.set()
    assert [each.digest for each in trackhub.read(run.id).inputs] == [None]
    assert "changed while it was read" in caplog.text


def test_show_names_the_run_that_logged_the_bytes():
    for name in ("pretrain", "same-size"):
        with start(name=name, id=name) as run:
            run.log_checkpoint(file(f"{name}.pt", name[:8].encode()), name="net")
    with start(name="finetune") as run:
        run.use_artifact("pretrain.pt", type="model")
        run.use_artifact(file("train.csv"))
    origins = [each["logged_by"] for each in cli("show", "finetune", "--json").json[0]["inputs"]]
    assert origins == [{"id": "pretrain", "name": "pretrain", "artifact": "net:last"}, None]
    assert "net:last of pretrain" in cli("show", "finetune").out
    assert "net:last of pretrain" in cli("show", "finetune", "--all").out
