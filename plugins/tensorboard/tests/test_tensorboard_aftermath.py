"""The console, the traceback, provenance, edits and fetching."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from cli_support import cli
from scripts import script
from tensorboard_store import notes, read_run, values_in
from trackhub_tensorboard import TensorBoardTracker

import trackhub

pytestmark = pytest.mark.usefixtures("sending_the_console")

FOLDER = Path("runs/p/n@job")


def shown(folder, topic):
    return [
        value.tensor.string_val[0].decode() for _, value in values_in(folder) if value.tag == f"_run/{topic}"
    ]


def opened(started):
    run = SimpleNamespace(id="job", project="p", name="n", group=None, tags=(), parent=None, created=100.0)
    vars(run).update(started=started, environment={}, state={}, warn=print, edit_only=False)
    tracker = TensorBoardTracker()
    tracker.on_open(run)
    return tracker, run


def test_a_failed_run_is_explained_renamed_and_fetched_from():
    source = """
    with trackhub.start("p", name="n", id="job", tags=["old"], trackers=["tensorboard"]) as run:
        with run.child("trial") as child:
            child.step({"loss": 2})
        run.step({"loss": 1})
        open("w.pt", "w").write("weights")
        run.log_checkpoint("w.pt", score=1, mode="max")
        print("<b>so</b> far")
        raise ValueError("*bad*")
    """
    script(source, status=1)
    assert "<b>so</b> far\n" in (FOLDER / "console.log").read_text("utf-8")
    assert "&lt;b&gt;so&lt;/b&gt; far" in shown(FOLDER, "console")[-1]
    assert "ValueError: *bad*" in shown(FOLDER, "error")[0]
    assert "pluggy==" in shown(FOLDER, "provenance")[0]
    before = notes(FOLDER, "info")[-1]

    assert cli("edit", "job", "--name", "best/one", "--untag", "old", "--note", "a | b").status == 0
    renamed = Path("runs/p/best_one@job")
    del before["tags"]
    assert notes(renamed, "info")[-1] == before | {"name": "best/one", "note": "a | b"}
    assert not FOLDER.exists() and read_run(next(renamed.glob("trial@*"))).series == {"loss": [(1, 2)]}
    history = notes(renamed, "info")
    assert cli("sync", "job", "--to", "tensorboard", "--again").status == 0
    assert notes(renamed, "info") == history and len(shown(renamed, "error")) == 1
    assert cli("verify", "job").status == 0

    shutil.rmtree(".trackhub/job/files")
    assert cli("fetch", "job", "--out", "out").status == 0
    assert Path("out/w.pt").read_bytes() == b"weights"
    with trackhub.start("p", id="job", trackers={"tensorboard": {"inline": True}}) as run:
        run.log({"loss": 0.5}, step=2)
    assert read_run(renamed).series == {"loss": [(1, 1), (2, 0.5)]}
    assert notes(renamed, "info")[-1]["note"] == "a | b"


def test_a_long_console_is_shown_ever_more_rarely_and_at_the_end():
    tracker, _ = opened(100.0)
    text = ""
    for minute in range(1, 301):
        text += f"minute {minute}\n"
        tracker.on_console(text, 100.0, 100.0 + 60 * minute)
        tracker.on_flush()
        assert (FOLDER / "console.log").read_text("utf-8") == text
    tracker.on_run_end("finished", 20_000.0, False)
    pages = shown(FOLDER, "console")
    assert len(pages) < 60 and pages[-1].endswith("minute 300</code></p>") and pages[-1].count("minute") == 20


def test_an_old_attempt_from_another_machine_overwrites_nothing():
    for started, word in ((200.0, "new"), (100.0, "old")):
        tracker, run = opened(started)
        tracker.on_console(f"{word}\n", started, started + 1)
        tracker.on_provenance([f"{word}==1"], True, word)
        tracker.on_error(word, started + 2)
        tracker.on_edit(word, [word], word)
        tracker.on_run_end("failed", started + 3, False)
    held = TensorBoardTracker().on_read_back(run)
    assert (held.console, held.packages, held.error) == ("old\nnew\n", ["new==1"], "new")
    assert (held.name, held.tags, held.note) == ("new", ["new"], "new")
    assert Path("runs/p/new@job/diff.patch").read_bytes() == b"new"


def test_a_child_goes_on_when_its_parent_is_renamed():
    with trackhub.start("p", name="n", id="job", trackers={"tensorboard": {"inline": True}}) as run:
        child = run.child("trial")
        child.step({"a": 1})
        child.flush()
        FOLDER.rename("runs/p/other@job")
        child.step({"a": 2})
        child.finish()
    [folder] = Path("runs/p").glob("*/trial@*")
    assert read_run(folder).series == {"a": [(1, 1), (2, 2)]} and not FOLDER.exists()
