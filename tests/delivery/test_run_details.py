"""The console, the traceback, the provenance and edits on their way to a tracker."""

import shutil
import subprocess
from pathlib import Path

import pytest
from cli_support import cli, write
from probe import Seen
from released import unpack
from scripts import eventually, install, running, script

import trackhub
from trackhub._journal.edits import add_edit
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Edit
from trackhub.testing import Recorder

pytestmark = pytest.mark.usefixtures("sending_the_console")


@pytest.fixture(autouse=True)
def _listener(site):
    install(site, "listener", {"listener": "aftermath:Listener", "uploader": "aftermath:ConsoleUploader"})


def start(tracker="listener", **arguments):
    return trackhub.start(trackers={tracker: {"inline": True}}, **{"id": "job", **arguments})


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def test_the_console_arrives_while_the_run_lives_and_after_kill_9():
    source = """
        run = trackhub.start(id="job", trackers=["listener"])
        print("first", flush=True)
        input()
        print("last\\n50%", end="", flush=True)
        os.kill(os.getpid(), 9)
    """
    with running(source) as process:
        eventually(lambda: Seen().of("console"))
        process.communicate(b"\n")
    eventually(lambda: Seen().statuses == ["killed"])
    calls = Seen().of("console")
    assert calls[0]["text"] == "first\n"
    assert calls[-1]["text"] == "".join(call["new"] for call in calls) == "first\nlast\n50%\n"
    assert (calls[-1]["position"], calls[-1]["is_whole"]) == (15, True)


def test_a_resume_adds_to_the_console_and_another_machine_says_so():
    with start() as run:
        print("one")
    for out, journals in {"here": ".trackhub", "there": "elsewhere"}.items():
        with trackhub.start(
            resume=run.state_dict(),
            dir=journals,
            trackers={"listener": {"inline": True, "out": out}},
        ):
            print("two")
    here, there = (Seen(out=out).of("console")[-1] for out in ("here", "there"))
    assert (here["text"], here["is_whole"]) == ("one\ntwo\n", True)
    assert (there["text"], there["is_whole"]) == ("two\n", False)


def test_a_console_that_cannot_be_stored_holds_up_nothing_and_sync_sends_it():
    broken = Path(write("uploads/broken-console", ""))
    run = start("uploader", timeout=0)
    print("hello")
    run.step({"loss": 1.0})
    assert run.finish()["uploader"].state == "pending"
    assert (Seen().series("loss"), Seen().statuses) == ([(1, 1.0)], ["finished"])
    broken.unlink()
    assert cli("sync").status == 0
    assert Path("uploads/stored").read_text(encoding="utf-8").endswith("console: hello\n")


def test_a_traceback_is_masked_and_bounded_and_comes_before_the_end(monkeypatch):
    monkeypatch.setenv("API_KEY", "very-secret")
    recorder = Recorder()
    with pytest.raises(ValueError, match="very-secret"), start(plugins=[recorder]) as run:
        run.step()
        raise ValueError("\x1b[31mbad\x1b[0m very-secret\n" + "é" * 99 + "\n" * 50_000 + "the end")
    [error] = Seen().of("error")
    assert error["traceback"].startswith("Traceback") and error["traceback"].endswith("\nthe end\n")
    assert "ValueError: bad ***\n" in error["traceback"] and len(error["traceback"].encode()) <= 20_000
    assert error["step"] == 1 and recorder.hooks[-4:-2] == ["on_error", "on_run_end"]


@pytest.mark.parametrize(
    "opening",
    [
        "trackhub.start(**arguments)",
        "from trackhub.integrations._shared.tracking import Tracking; t = Tracking(None, arguments); t.begin()",
    ],
    ids=["bare", "adapter"],
)
def test_an_uncaught_exception_outside_a_with_is_recorded(opening):
    arguments = "arguments = {'trackers': {'listener': {'inline': True}}, 'send_diff': True}"
    done = script(f"{arguments}\n{opening}\n1 / 0", status=1)
    assert Seen().of("error")[0]["traceback"].endswith("ZeroDivisionError: division by zero\n")
    assert " failed. See trackhub show " in done.stderr.splitlines()[-1]


def test_only_an_exception_that_decides_the_status_is_recorded():
    run = start()
    run.step()
    try:
        raise KeyError("handled")
    except KeyError:
        run.finish("failed")
    with start() as run:
        run.step()
    with pytest.raises(OSError, match="scoring"), start():
        raise OSError("scoring went wrong")
    assert [call["traceback"].splitlines()[-1] for call in Seen().of("error")] == ["KeyError: 'handled'"]


def test_provenance_has_packages_and_a_diff_that_is_sent_only_on_request():
    def provenance(id, **arguments):
        with start(id=id, **arguments):
            pass
        [call] = Seen(id).of("provenance")
        return call

    outside = provenance("outside")
    assert outside["dirty"] is None
    assert {f"pytest=={pytest.__version__}", "listener==1.0"} < set(outside["packages"])
    git("init")
    git("add", write("model.py", "depth = 1\n"))
    git("commit", "-m", "Begin")
    Path("model.py").touch()
    assert provenance("clean", send_diff=True)["dirty"] is False
    write("model.py", "depth = 2\napi_key='abc'\n" + "# filler\n" * 100_000)
    kept = provenance("kept")
    assert (kept["dirty"], kept["diff"]) == (True, None)
    assert b"+depth = 2" in Path(".trackhub/kept/journal/0001.diff").read_bytes()
    diff = provenance("sent", send_diff=True)["diff"]
    assert "+depth = 2\n+api_key='***'\n" in diff and diff.endswith("left out]\n") and len(diff) < 501_000


@pytest.mark.early_provenance
@pytest.mark.parametrize("trains", [False, True])
def test_another_script_replaces_the_provenance_only_if_it_trains(trains, monkeypatch):
    with start() as run:
        run.step()
    monkeypatch.setattr("sys.orig_argv", ["python", "score.py"])
    with start() as run:
        eventually(lambda: b"send_diff" in (run.dir / "journal/0002.journal").read_bytes())
        run.step() if trains else run.log_summary({"score": 1})
    assert len(Seen().of("provenance")) == 1 + trains


@pytest.mark.parametrize("tracker", ["listener", "probe"])
def test_an_edit_fires_nothing_else_and_outlasts_a_resume(tracker):
    with start(tracker, name="old", tags=["a"]) as run:
        run.step()
    before, folder = Seen().calls, RunFolder(run.dir)
    edit = Edit("new", ("b",), "a note")
    add_edit(folder, folder.newest()[1], edit, status="finished", ended=12.5, warn=pytest.fail)
    assert cli("sync", "job", "--to", tracker).status == 0
    added = Seen().calls[len(before) :]
    if tracker == "probe":
        assert added == []
    else:
        assert sorted(call["hook"] for call in added) == ["edit", "open", "run_end", "time"]
        assert [added[1][key] for key in ("tags", "note", "seen")] == [["b"], "a note", ["new", True]]
        assert (Seen().statuses[-1], Seen().of("time")[-1]["time"]) == ("finished", 12.5)
    for arguments in ({}, {"name": "old", "tags": ["a"]}):
        with start(tracker, resume=run.state_dict(), **arguments) as resumed:
            assert (resumed.name, resumed.tags) == ("new", ("b",))
    with start(tracker, name="newer") as renamed:
        assert renamed.name == "newer"


def test_files_false_keeps_files_out_of_one_tracker():
    trackers = {"listener": {"inline": True, "files": False}, "probe": {"inline": True, "out": "all"}}
    with trackhub.start(id="job", trackers=trackers) as run:
        run.log_artifact(write("model.pt", "weights"))
        run.log_checkpoint("model.pt")
        run.step({"note": trackhub.Text("kept")})
    assert (len(Seen().of("artifact")), len(Seen().of("media")), len(Seen(out="all").slots)) == (0, 1, 2)
    with pytest.raises(trackhub.SetupError, match="True or False"):
        trackhub.start(trackers={"probe": {"files": "no"}})


def test_a_run_shows_its_config_summary_and_links_and_a_sweep_stays_brief(capsys):
    with start(config={"model": {"depth": 1}}) as run:
        run.log_summary({"best": 2})
        run.config["model"]["depth"] = 5
        with pytest.raises(TypeError):
            run.summary["best"] = 3
    with start(config={"lr": 0.1}) as run:
        assert (run.config, run.summary) == ({"model": {"depth": 1}, "lr": 0.1}, {"best": 2})
        assert run.links == {"listener": "probe://job"}
    assert capsys.readouterr().err.splitlines()[1:] == [
        "trackhub: run job finished. See trackhub show job | listener: probe://job",
        "trackhub: run job has started",
        "trackhub: run job finished. See trackhub show job",
    ]


def test_a_journal_with_these_records_still_opens():
    """Never write the fixture again."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/aftermath", ".trackhub/aftermath")
    assert cli("sync", "aftermath", "--to", "listener").status == 0
    seen = Seen()
    assert (seen.series("loss"), seen.statuses) == ([(1, 4.0)], ["failed", "failed"])
    assert seen.of("console")[-1]["text"] == "starting\n 2/9\n"
    assert seen.of("error")[0]["traceback"] == "ArithmeticError: the loss is nan\n"
    provenance, edit = seen.of("provenance")[0], seen.of("edit")[0]
    assert list(provenance.values())[-3:] == [["numpy==2.0.0", "torch==2.5.1"], True, None]
    assert (edit["name"], edit["tags"], edit["note"]) == ("after", ["a", "b"], "Too high a rate.")


def test_a_run_goes_on_sending_its_console_as_it_last_did(monkeypatch):
    monkeypatch.delenv("TRACKHUB_SEND_CONSOLE")
    for text, choice in [("a", None), ("b", True), ("c", None), ("d", False), ("e", None)]:
        with start(send_console=choice):
            print(text)
    assert Seen().of("console")[-1]["text"] == "b\nc\n"
    assert trackhub.read("job").console == "a\nb\nc\nd\ne\n"


def test_a_run_of_the_release_that_sent_every_console_goes_on_sending(monkeypatch):
    monkeypatch.delenv("TRACKHUB_SEND_CONSOLE")
    unpack("killed")
    with start():
        print("resumed")
    assert Seen().of("console")[-1]["text"].endswith("\nresumed\n")
