"""`trackhub sync`: after a crash, beside other processes, and on another machine."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from probe import Seen
from scripts import command, descendants, eventually, have_ended, running

import trackhub

pytestmark = pytest.mark.usefixtures("site")


def undelivered(out="probe", options=None, **arguments):
    """Return a finished run whose tracker was down throughout, and is up now."""
    Path(out).mkdir(exist_ok=True)
    Path(out, "refuse").touch()
    with trackhub.start(
        trackers={"probe": {"out": out, "inline": True, **(options or {})}}, **arguments
    ) as run:
        for _ in range(50):
            run.step({"loss": 1.0})
        Path("a.txt").write_text("inside", encoding="utf-8")
        run.log_artifact("a.txt")
        run.log_artifact("a.txt", name="uncopied", copy=False)
    Path(out, "refuse").unlink()
    return run


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_after_the_death_of_everything_sync_completes_the_run_once():
    source = """
        run = trackhub.start(trackers=["probe"])
        for step in range(20_000):
            run.step({"loss": 1.0})
            if step == 10:
                run.wait()
        print(flush=True)
        input()
    """
    with running(source) as trainer:
        workers = descendants(trainer.pid)
        for process in (trainer, *workers):
            process.kill()
    eventually(lambda: have_ended(workers))
    assert "delivered to probe" in command("sync").stdout
    assert [step for step, _ in Seen().series("loss")] == list(range(1, 20_001))
    assert Seen().statuses == ["killed"]
    before = contents(".")
    assert command("sync").stdout == "Nothing is pending.\n"
    assert contents(".") == before


def test_two_syncs_at_once_deliver_once():
    undelivered()
    syncs = [subprocess.Popen([sys.executable, "-m", "trackhub", "sync"]) for _ in range(2)]
    assert [sync.wait() for sync in syncs] == [0, 0]
    assert (len(Seen().series("loss")), Seen().statuses) == (50, ["finished"])


def test_a_sync_leaves_a_live_run_to_its_workers():
    with trackhub.start(trackers=["probe"]) as run:
        run.step({"loss": 1.0})
        assert "still running" in command("sync").stderr
        command("sync", run.id, "--to", "probe", status=1)
        run.step({"loss": 2.0})
    assert (Seen().series("loss"), Seen().statuses) == ([(1, 1.0), (2, 2.0)], ["finished"])


def test_sync_from_another_folder_goes_where_the_run_was_meant_to(tmp_path):
    run = undelivered(out="chosen")
    Path("elsewhere").mkdir()
    command("sync", run.dir, cwd="elsewhere")
    assert Seen(out="chosen").slots == {("a.txt", None): "inside", ("uncopied", None): "inside"}
    assert list(Path("elsewhere").iterdir()) == []


def test_a_run_is_found_by_name_and_brings_its_children():
    with trackhub.start(name="sweep", trackers=[]) as run:
        child = run.child("trial")
    trackhub.start(trackers=[]).finish()
    command("sync", "sweep", "--to", "Probe")
    assert {path.stem for path in Path("probe").iterdir()} == {run.id, child.id}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["twni"], "Did you mean 'twin'"),
        (["twin"], "2 runs are called 'twin'"),
        (["a", "--to", "prob"], "Did you mean 'probe'"),
        (["--to", "probe"], "Say which run"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    for id in "ab":
        trackhub.start(id=id, name="twin", trackers=[]).finish()
    done = command("sync", *arguments, status=None)
    [line] = done.stderr.splitlines()
    assert done.returncode != 0 and message in line


def test_secrets_come_back_from_the_settings_at_sync(monkeypatch):
    undelivered(options={"token": "FAKE123", "uri": "https://me:FAKE456@host"})
    Path("pyproject.toml").write_text("[tool.trackhub.trackers.probe]\ntoken = 'FAKE123'", encoding="utf-8")
    monkeypatch.setenv("SOME_URI", "https://me:FAKE456@host")
    command("sync")
    assert [each[::-1] for each in Seen().of("open")[0]["secrets"]] == ["FAKE123", "https://me:FAKE456@host"]


def test_a_moved_run_takes_this_machines_settings_and_keeps_its_times():
    run = undelivered(out="theirs")
    shutil.copytree(run.dir, "here/received")
    done = command("sync", "received", cwd="here")
    seen = Seen(out="here/probe")
    assert len(seen.series("loss")) == 50
    assert run.started < seen.of("row")[-1]["time"] < Path("a.txt").stat().st_mtime + 1
    assert seen.slots == {("a.txt", None): "inside"}
    assert "did not move with the run" in done.stderr
    assert Path("theirs", f"{run.id}.jsonl").read_text(encoding="utf-8") == ""


def test_a_moved_run_that_was_delivered_is_not_sent_again_unasked():
    with trackhub.start(trackers=["probe"]) as run:
        run.step({"loss": 1.0})
    shutil.copytree(".trackhub", "here/.trackhub")
    assert command("sync", cwd="here").stdout == "Nothing is pending.\n"
    command("sync", run.id, "--to", "probe", cwd="here")
    assert Seen(out="here/probe").series("loss") == [(1, 1.0)]


def test_a_strangers_run_reaches_no_file_and_no_code_outside_it():
    run = undelivered()
    received = Path(shutil.copytree(run.dir, "here/received"))
    Path("private.txt").write_text("hidden", encoding="utf-8")
    [snapshot] = received.glob("files/*/a.txt")
    snapshot.unlink()
    snapshot.symlink_to(Path("private.txt").absolute())
    assert "is a link" in command("sync", "received", cwd="here", status=1).stderr
    snapshot.unlink()

    (received / "probe.py").write_text("raise SystemExit(open('ran', 'w'))", encoding="utf-8")
    saved = received / "trackers/probe/target.json"
    target = json.loads(saved.read_text(encoding="utf-8"))
    target["choice"]["plugin"] = "received.probe:Probe"
    saved.write_text(json.dumps(target), encoding="utf-8")
    assert "No tracker called" in command("sync", "received", cwd="here", status=1).stderr
    assert [path.name for path in Path("here").iterdir()] == ["received"]


def test_a_tracker_whose_store_was_lost_is_filled_again_on_request():
    with trackhub.start(trackers=["probe"]) as run:
        run.step({"loss": 1.0})
    shutil.rmtree("probe")
    assert "already has" in command("sync", run.id, "--to", "probe").stdout
    command("sync", run.id, "--to", "probe", "--again")
    assert Seen().series("loss") == [(1, 1.0)]


def test_a_damaged_note_of_the_destination_is_no_success():
    run = undelivered()
    (run.dir / "trackers/probe/target.json").write_bytes(b"")
    assert "--to probe" in command("sync", status=1).stderr
    command("sync", run.id, "--to", "probe")
    assert len(Seen().series("loss")) == 50


def test_a_damaged_cursor_only_means_starting_over():
    with trackhub.start(trackers=["probe"]) as run:
        run.step({"loss": 1.0})
    (run.dir / "trackers/probe/cursor.json").write_bytes(b"\0\0")
    command("sync")
    assert (Seen().series("loss"), Seen().statuses) == ([(1, 1.0)], ["finished"])
