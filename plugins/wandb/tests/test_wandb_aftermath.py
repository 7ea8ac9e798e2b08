"""The console, a traceback, provenance, edits, audio and video, and fetching."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from scripts import command, python
from wandb_store import STEP, contents, offline_runs
from wandb_stub import Stub
from wandb_support import as_if_synced, cursor, environment, file, pointing_at

SCRIPT = """
import numpy as np, trackhub
sent = {"send_console": True, "send_diff": True}
with trackhub.start("demo", id="job", name="one", tags=["old", "kept"], trackers=["wandb"], **sent) as run:
    print("épo 1")
    run.step({"loss": 0.5})
    picture = trackhub.Image(np.zeros((2, 3, 3), "uint8"), caption="black")
    run.log({
        "tone": trackhub.Audio(np.zeros(80), sample_rate=8000, caption="quiet"),
        "clip": trackhub.Video(np.zeros((2, 3, 4, 4), "uint8")),
        "film": trackhub.Video(b"RIFF\\0\\0\\0\\0AVI LIST" + bytes(40)),
        "table": trackhub.Table([[1, picture], [2, picture]], columns=["n", "picture"]),
    })
    run.log_artifact("data", name="data")
    run.log_artifact("one", name="one")
    run.log_checkpoint("last.pt", metric="loss", mode="min")
    raise KeyError("lost")
"""
EDIT = ("edit", "job", "--name", "two", "--untag", "old", "--tag", "new", "--note", "Why")
RUN = SimpleNamespace(dir=".trackhub/job")


def train():
    Path("data/inner").mkdir(parents=True)
    Path("one").mkdir()
    for name in ("data/a.txt", "data/inner/b.txt", "one/only.txt", "last.pt"):
        file(name, name)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run(["git", *words], check=True)
    file("last.pt", "weights")
    python(file("train.py", SCRIPT), status=1, env=environment())


def assert_fetched():
    with as_if_synced():
        assert "freed" in command("clean", env=environment()).stdout
    for name in ([], ["data"], ["one"]):
        command("fetch", "job", *name, "--out", "got", env=environment())
    got = {path.relative_to("got").as_posix(): path.read_bytes() for path in Path("got").rglob("*.*")}
    assert got == {"last.pt": b"weights"} | {
        name: name.encode() for name in ("data/a.txt", "data/inner/b.txt", "one/only.txt")
    }


def assert_hosted(hosted):
    assert [hosted.fields[key] for key in ("displayName", "tags", "notes")] == ["two", ["kept", "new"], "Why"]
    assert (hosted.state, hosted.summary["loss"], hosted.series("loss")) == ("failed", 0.5, [(1, 0.5)])
    assert "loss" in {metric["1"] for metric in hosted.config["_wandb"]["m"]}
    assert (hosted.logs.count("épo 1"), hosted.logs.count("KeyError: 'lost'")) == (1, 1)
    assert b"\nwandb==" in hosted.files["requirements.txt"] and b"+weights" in hosted.files["diff.patch"]
    assert hosted.config["_trackhub"]["git_dirty"] is True
    assert hosted.files[hosted.summary["tone"]["path"]].startswith(b"RIFF")


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offline")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("TRACKHUB_SEND_CONSOLE", "true")
        train()
        command(*EDIT, env=environment())
        cursor(RUN).unlink()
        command("sync", "job", env=environment())
        return offline_runs()["job"], folder


def test_delivered_twice_and_edited_it_has_each_line_once_and_its_status(offline):
    stored, _ = offline
    assert (stored.console.count("épo 1\n"), stored.console.count("KeyError: 'lost'\n")) == (1, 1)
    assert stored.config["_trackhub"]["error"].rstrip().endswith("KeyError: 'lost'")
    header = stored.header
    assert (header.display_name, list(header.tags), header.notes) == ("two", ["kept", "new"], "Why")
    assert (stored.exit_code, stored.axes["loss"]) == (1, STEP)


def test_audio_video_and_images_in_tables(offline):
    stored, _ = offline
    tone, clip, film = (stored.summary[name] for name in ("tone", "clip", "film"))
    assert (tone["_type"], tone["caption"], stored.file(tone)[:4]) == ("audio-file", "quiet", b"RIFF")
    assert (clip["_type"], stored.file(clip)[:3], film["path"][-4:]) == ("video-file", b"GIF", ".avi")
    (files,) = (contents(each) for each in stored.artifacts if each.type == "run_table")
    first, second = json.loads(files["table.table.json"])["data"]
    assert (first[1]["_type"], first[1]["caption"], first[1]) == ("image-file", "black", second[1])
    assert files[first[1]["path"]].startswith(b"\x89PNG")


def test_wandb_sync_leaves_the_edited_run_whole(offline):
    stub = Stub()
    try:
        python("-m", "wandb", "sync", str(offline[1] / "wandb"), env=environment(**pointing_at(stub)))
    finally:
        stub.stop()
    assert_hosted(stub.runs["job"])


def test_an_offline_run_is_fetched_from(offline, monkeypatch):
    monkeypatch.chdir(offline[1])
    assert_fetched()


@pytest.mark.slow
def test_online_an_edit_does_not_open_the_run(stub):
    train()
    hosted = stub.runs["job"]
    hosted.fields["tags"].append("from the page")
    stub.operations.clear()
    command(*EDIT, env=environment())
    assert set(stub.operations) == {"TrackhubRun", "TrackhubLabel"}
    hosted.fields["tags"].remove("from the page")
    assert_hosted(hosted)
    report = command("verify", "job", env=environment()).stdout
    assert "matches" in report and "unchecked" not in report
    assert_fetched()
    command("edit", "job", "--untag", "kept", "--untag", "new", "--note", "", env=environment())
    assert (hosted.fields["tags"], hosted.fields["notes"]) == ([], "")
