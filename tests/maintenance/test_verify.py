import math
import shutil
import sqlite3
import struct
import sys
from contextlib import closing
from pathlib import Path

import pytest
from cli_support import cli, files_in, flip_a_byte, install_trackers, start, tampering, write

import trackhub


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    return install_trackers(tmp_path / "site", monkeypatch)


def record(id="one", trackers=("store",), **arguments):
    with start(id, trackers=trackers, config={"opt": {"lr": 0.1}, "seed": 1}, **arguments) as run:
        for step in range(1, 11):
            run.step({"loss": 1 / step, "recall@5": math.nan if step == 1 else step})
        run.log_artifact(write("notes.txt", "hello"))
        run.log_checkpoint(
            write("ckpt/weights", "w").rpartition("/")[0], metric="loss", mode="min", name="ckpt"
        )
    return run


def findings(*arguments, status):
    outcome = cli("verify", *(arguments or ["one"]), "--json")
    assert outcome.status == status, outcome
    return {
        (each["kind"], each["name"] or each["part"]): each["detail"]
        for run in outcome.json
        for tracker in run["trackers"].values()
        for each in tracker["findings"]
    }


def test_a_delivered_run_matches_and_nothing_is_changed():
    record()
    before = files_in(".")
    outcome = cli("verify", "one", "--strict")
    assert outcome.status == 0
    assert outcome.lines == [
        "one (one)",
        "store: matches (compared 20 points, 2 params, 2 summary values, status, 3 artifacts)",
    ]
    assert files_in(".") == before


def test_a_tracker_is_compared_only_in_the_kinds_that_it_declares():
    with start(trackers=["store"], config={"lr": 0.1}) as run:
        run.step({"loss": 1, "sample": trackhub.Image([[0]]), "note": trackhub.Text("hello")})
    with tampering() as held:
        held.update(kinds=["image"], series={}, params=None, status="running", media=[["sample", 1]])
    outcome = cli("verify", "one", "--strict")
    assert outcome.lines[1:] == ["store: matches (compared 1 rich value)"]
    assert outcome.status == 0
    with tampering() as held:
        held["media"] = []
    assert findings(status=1) == {("missing", "sample"): "1 value, at step 1"}


def test_what_is_missing_extra_or_different_is_named():
    record()
    with tampering() as held:
        loss = held["series"]["loss"]
        loss[0][1] = 7.0
        del loss[4]
        loss.append(loss[-1])
        held["series"]["[/b]\x1b"] = [[step, 0] for step in range(9)]
        held["params"] = {"opt/lr": 0.2, "stray": 1}
        held["status"] = "running"
        held["artifacts"] = [["notes.txt", None, "0" * 64], ["stray.bin", None, None], held["artifacts"][1]]
    outcome = cli("verify", "one", encoding="ascii")
    assert outcome.status == 1
    assert outcome.lines[1].startswith("store: differs")
    assert outcome.lines[2:] == [
        r"extra series [/b]\x1b: 9 points, at steps 0, 1, 2, ..., 8",
        "different series loss: 1 point, at step 1; the first is 7.0, and the journal has 1.0",
        "missing series loss: 1 point, at step 5",
        "extra series loss: 1 point, at step 10",
        "different param opt/lr: 0.2, and the journal has 0.1",
        "missing param seed: the journal has 1",
        "extra param stray: 1 was never logged",
        "different status: running, and the journal has finished",
        "different artifact notes.txt: its digest is 000000000000, and the logged file's 2cf24dba5fb0",
        "missing artifact ckpt (last): the tracker lacks it",
        "extra artifact stray.bin: it was never logged",
        "To send the run again: trackhub sync one --to store --again",
    ]


def test_a_limit_excuses_its_own_change_and_no_other():
    tenth = struct.unpack("f", struct.pack("f", 0.1))[0]
    cases = {
        "float32": ([(1, 0.1), (2, 1e39)], [(1, tenth), (2, math.inf)]),
        "no-infinity": ([(1, -math.inf)], [(1, -sys.float_info.max)]),
        "no-repeats": ([(1, 1.0), (1, 1.0)], [(1, 1.0)]),
        "last-per-step": ([(1, 1.0), (1, 2.0)], [(1, 2.0)]),
        "no-killed": ([(1, 1.0)], [(1, 1.0)]),
    }
    expected = {}
    for limit, (logged, stored) in cases.items():
        for variant, limits, points in [
            ("own", [limit], stored),
            ("none", [], stored),
            ("wrong", [limit], [*stored[:-1], (stored[-1][0], 0.75)]),
        ]:
            run = start(f"{limit}-{variant}", trackers=["store"])
            for step, value in logged:
                run.log({"x": value}, step=step)
            run.finish("killed")
            with tampering(run.id) as held:
                held.update(
                    series={"x": points}, limits=limits, status="failed" if limit == "no-killed" else "killed"
                )
            expected[run.id] = "matches" if variant == "own" else "differs"
    reports = cli("verify", *expected, "--json").json
    assert {run["id"]: run["trackers"]["store"]["result"] for run in reports} == expected


def test_params_may_come_back_as_strings_and_keep_a_replaced_key():
    with start(trackers=["store"], config={"a": [1, None], "b": math.nan, "opt": "sgd"}) as run:
        run.log_params({"opt": {"name": "adam"}})
    with tampering() as held:
        held["params"]["a"] = "[1, None]"
    assert findings(status=0) == {}


def resumed(trackers, *, elsewhere=False):
    with start(trackers=trackers, config={"early": 1}, dir="far" if elsewhere else None) as run:
        run.step({"loss": 1.0})
        state = run.state_dict()
        run.step({"loss": 2.0})
    with start(trackers=trackers, resume=state) as run:
        run.step({"loss": 3.0})


def test_out_of_date_points_are_extra_unless_the_tracker_cannot_rewind():
    resumed({"store": {"rewinds": False}})
    assert findings(status=0) == {}
    with tampering() as held:
        held["limits"] = []
    assert findings(status=1) == {("extra", "loss"): "1 point, at step 2"}


def test_attempts_on_another_machine_are_unchecked():
    resumed(["store"], elsewhere=True)
    found = findings(status=0)
    assert set(found) == {("unchecked", "loss"), ("unchecked", "early")}
    assert all("another machine" in detail for detail in found.values())
    with tampering() as held:
        held["series"]["loss"].append([2, 3.0])
    assert findings(status=1)["extra", "loss"] == "1 point, at step 2"


def test_a_tracker_is_compared_with_the_attempts_that_used_it():
    record()
    with start() as run:
        run.log({"late": 1})
    ((key, detail),) = findings(status=0).items()
    assert key == ("unchecked", "run")
    assert "later attempts" in detail


def record_versions():
    with start(trackers=["store"]) as run:
        for step, aliases in enumerate([["baseline"], [], []]):
            run.step({"note": trackhub.Text("hello")})
            run.log_artifact(write("model.pt", f"weights {step}"), type="model", aliases=aliases)
        run.log_summary({"test/acc": 0.9, "verdict": "good"})


def test_rich_values_the_summary_and_older_versions_are_compared():
    record_versions()
    assert "2 summary values, 3 rich values, status, 1 artifact, 2 older versions" in cli("verify", "one").out
    with tampering() as held:
        held["media"][1] = ["note", 1]
        held["summary"] = {"test/acc": 0.8}
        del held["artifacts"][:2]
    assert findings(status=1) == {
        ("missing", "note"): "1 value, at step 2",
        ("extra", "note"): "1 value, at step 1",
        ("different", "test/acc"): "0.8, and the journal has 0.9",
        ("missing", "verdict"): "the journal has 'good'",
        ("missing", "model.pt from step 1"): "the tracker lacks it",
        ("missing", "model.pt from step 2"): "the tracker lacks it",
    }


def test_a_tracker_that_drops_old_versions_must_still_keep_those_with_an_alias():
    record_versions()
    with tampering() as held:
        held["limits"] = ["no-old-models"]
        del held["artifacts"][:2]
    assert set(findings(status=1)) == {("missing", "model.pt from step 1")}


def test_what_a_tracker_cannot_tell_is_unchecked():
    record(trackers=["store", "scalars-only"])
    with tampering() as held:
        held.update(series=None, params=None, status=None)
        held["artifacts"][0][2] = None
    found = findings(status=0)
    assert set(found) == {("unchecked", name) for name in ("run", "series", "params", "status", "notes.txt")}
    assert "no on_read_back hook" in found["unchecked", "run"]
    assert cli("verify", "one", "--strict").status == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [("down", "no answer from http://user:***@localhost"), ("crashed", "ended with status 7")],
)
def test_a_failing_tracker_is_unchecked_and_holds_up_no_other(fault, words):
    record(trackers={"store": {}, "works": {"plugin": "store", "dir": "works"}})
    write(f"store/{fault}", "")
    outcome = cli("verify", "one")
    assert (outcome.status, outcome.lines[1]) == (0, "store: unchecked")
    assert words in outcome.lines[2]
    assert outcome.lines[3].startswith("works: matches")


def test_a_hung_tracker_is_given_up():
    record()
    write("store/hung", "")
    assert "did not answer within 1 s" in findings("one", "--timeout", "1", status=0)["unchecked", "run"]


def test_a_missing_plugin_or_sdk_is_unchecked(installed, monkeypatch):
    record()
    monkeypatch.setattr("cli_trackers.Store.requires", ("absent_sdk",), raising=False)
    assert "absent_sdk is not installed" in findings(status=0)["unchecked", "run"]
    write(installed / "entry_points.txt", "")
    assert "No tracker called 'store'" in findings(status=0)["unchecked", "run"]


def test_a_run_that_never_arrived_is_missing_even_if_the_tracker_is_down():
    write("store/down", "")
    record()
    assert "trackhub sync" in findings(status=1)["missing", "run"]
    Path("store/down").unlink()
    assert "the tracker has no such run at" in cli("verify", "one").out


def test_sending_the_run_again_mends_a_lost_store():
    record()
    shutil.rmtree("store")
    assert cli(*cli("verify", "one").lines[-1].partition("trackhub ")[2].split()).status == 0
    assert findings(status=0) == {}


def test_live_runs_and_runs_without_a_tracker_are_unchecked():
    with start(trackers=["store"]):
        assert findings(status=0) == {("unchecked", "run"): "it is still running"}
    start("bare").finish()
    assert "the run has no tracker" in cli("verify", "bare").out
    assert cli("verify", "bare", "--strict").status == 1


def test_children_are_verified_with_their_parent():
    with start(trackers=["store"]) as run, run.child("trial") as child:
        child.step({"x": 1})
    with tampering(child.id) as held:
        held["series"]["x"] = []
    assert findings(status=1) == {("missing", "x"): "1 point, at step 1"}


def test_a_damaged_journal_is_reported():
    with start(trackers=["store"]) as run:
        for _ in range(20):
            run.step({"x": 1})
    flip_a_byte()
    assert "is damaged" in findings(status=1)["unchecked", "run"]


def test_a_file_that_was_not_copied_is_checked_while_it_is_unchanged():
    with start(trackers=["store"]) as run:
        run.log_artifact(write("big.bin", "old"), copy=False)
    assert findings(status=0) == {}
    write("big.bin", "newer")
    assert "has changed since" in findings(status=0)["unchecked", "big.bin"]


def test_a_moved_run_is_compared_with_this_machines_trackers(monkeypatch):
    with start(trackers=["store"]) as run:
        run.step({"recall@5": 1})
        run.log_artifact(write("private", "x"), copy=False)
    shutil.copytree(run.dir, "there/.trackhub/one")
    monkeypatch.chdir("there")
    before = files_in(".")
    assert "as it is set up here" in findings(status=1)["missing", "run"]
    assert files_in(".") == before
    shutil.copytree("../store", "store")
    assert set(findings(status=0)) == {("unchecked", "private")}
    Path(".trackhub/one/files").symlink_to("..")
    assert cli("verify", "one").is_refusal("is a link")


def test_in_the_bundled_trackers_just_what_was_tampered_with_is_named():
    trackers = ("dvclive", "mlflow", "tensorboard", "wandb")
    record(trackers={name: {"inline": False} for name in trackers}, timeout=300)
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.execute("UPDATE metrics SET value = 9 WHERE key = 'loss' AND step = 3")
    table = next(Path("dvclive").rglob("loss.tsv"))
    table.write_bytes(b"".join(table.read_bytes().splitlines(keepends=True)[:-1]))
    write(next(Path("runs").glob("**/notes.txt/**/notes.txt")), "changed")
    write(next(path for path in Path("wandb").rglob("notes.txt") if path.is_file()), "changed")
    outcome = cli("verify", "one", "--json")
    named = {
        name: [(finding["kind"], finding["name"]) for finding in each["findings"]]
        for name, each in outcome.json[0]["trackers"].items()
    }
    assert outcome.status == 1
    assert named == {
        "dvclive": [("missing", "loss")],
        "mlflow": [("different", "loss")],
        "tensorboard": [("different", "notes.txt")],
        "wandb": [("different", "notes.txt")],
    }
