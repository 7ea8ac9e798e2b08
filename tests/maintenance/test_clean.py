import json
import os
import shutil
import time
from pathlib import Path

import pytest
from cli_support import cli, files_in, flip_a_byte, install_trackers, start, tampering, write, write_newer_run

import trackhub
from trackhub._maintenance import cleaning
from trackhub.plugin import locked

EVERYTHING = ("clean", "--older-than", "0")


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    return install_trackers(tmp_path / "site", monkeypatch)


def record(id="one", trackers=("store",)):
    with start(id, trackers=trackers) as run:
        run.log_artifact(write("notes.txt", "x" * 1000))
        run.log_checkpoint(write("last.pt", "y" * 2000))
        for _ in range(10):
            run.step({"loss": 1})
    return run


def snapshots(id="one"):
    return sorted(path.name for path in Path(".trackhub", id).glob("files/*/*"))


def test_delivered_snapshots_are_freed_and_the_run_stays_whole():
    run = record()
    before = files_in(".")
    assert cli("clean", "--dry-run").lines == ["one: would free 2 snapshots (3 kB)", "Would free 3 kB."]
    assert files_in(".") == before

    assert cli("clean").lines == ["one: freed 2 snapshots (3 kB)", "Freed 3 kB."]
    assert {path.parent.parent.name for path in before.keys() - files_in(".").keys()} == {"files"}
    assert not list((run.dir / "files").iterdir())
    assert cli("clean").lines == ["Freed nothing."]
    assert cli("sync").lines == ["Nothing is pending."]
    assert "notes.txt file 0 1 kB cleaned" in cli("show", "one", "--all").lines
    with start(trackers=["store"]) as again:
        again.step({"loss": 2})
    assert len(trackhub.read("one").series("loss")) == 11


def test_verify_still_checks_the_files_that_were_freed():
    record()
    cli("clean")
    assert cli("verify", "one", "--strict").status == 0
    with tampering() as held:
        held["artifacts"][0][2] = "0" * 64
    assert "different artifact notes.txt" in cli("verify", "one").lines[2]


def test_after_force_verify_says_that_it_cannot_check_the_files():
    record()
    cli("clean", "--force")
    outcome = cli("verify", "one")
    assert outcome.status == 0
    assert "unchecked artifact notes.txt: its snapshot was cleaned" in outcome.lines


def test_a_tracker_chosen_later_gets_the_rest_and_is_said_to_lack_the_files():
    record(trackers={"first": {"plugin": "store", "dir": "first"}})
    cli("clean")
    assert "2 records set aside" in cli("sync", "one", "--to", "store").out
    lines = cli("verify", "one").lines
    assert "missing artifact notes.txt: the tracker lacks it, and its snapshot was cleaned" in lines
    assert not any("series" in line for line in lines)


def test_a_run_is_as_old_as_its_last_join(monkeypatch):
    real_time = time.time
    with monkeypatch.context() as past:
        past.setattr(time, "time", lambda: real_time() - 40 * 86400)
        record()
    trackhub.join("one", role="evaluator").finish()
    assert "would remove the run" not in cli("clean", "--older-than", "30d", "--dry-run").out
    assert "would remove the run" in cli("clean", "--older-than", "0d", "--dry-run").out


def test_a_fork_stays_whole_when_its_parent_is_removed():
    with start("base", trackers=["store"]) as base:
        base.step({"loss": 1})
        state = base.state_dict()
        base.step({"loss": 2})
    with start("fork", fork=state, trackers=[]) as fork:
        fork.step({"loss": 3})
    cli(*EVERYTHING)
    assert not base.dir.exists()
    with start("fork", resume=fork.state_dict(), trackers=["store"]) as fork:
        fork.step({"loss": 4})
    assert trackhub.read("fork").series("loss") == [(1, 1), (2, 3), (3, 4)]
    assert cli("verify", "fork", "--strict").status == 0
    assert "forked from base at step 1" in cli("show", "fork").lines[1]


def test_only_old_runs_are_removed(monkeypatch):
    real_time = time.time
    with monkeypatch.context() as past:
        past.setattr(time, "time", lambda: real_time() - 40 * 86400)
        record("old")
        record("continued")
    record("continued")
    record("new")
    before = files_in(".")
    assert "old: would remove the run" in cli("clean", "--older-than", "30d", "--dry-run").out
    assert files_in(".") == before
    assert cli("clean", "--older-than", "30d").status == 0
    assert sorted(path.name for path in Path(".trackhub").iterdir()) == [".gitignore", "continued", "new"]
    assert Path("store/old.json").exists()


def test_only_the_named_runs_are_cleaned():
    record("a")
    record("b")
    cli("clean", "a")
    assert (snapshots("a"), snapshots("b")) == ([], ["last.pt", "notes.txt"])


def no_tracker():
    record(trackers=[])


def one_tracker_pending():
    write("second/down", "")
    record(trackers={"store": {}, "second": {"plugin": "store", "dir": "second"}})


def tracker_takes_no_files():
    record(trackers=["scalars-only"])


def tracker_cannot_be_read_back():
    record(trackers=["write-only"])


def tracker_cannot_read_the_bytes():
    record()
    with tampering() as held:
        held["artifacts"] = [[name, slot, None] for name, slot, _ in held["artifacts"]]


def tracker_rejected_the_files():
    record(trackers={"store": {"rejects_files": True}})


def tracker_lost_the_run():
    record()
    shutil.rmtree("store")


def tracker_is_down():
    record()
    write("store/down", "")


def tracker_was_switched_off():
    record()
    with tampering() as held:
        held.update(series=None, params=None, status=None, artifacts=None, summary=None, media=None)


def tracker_has_only_an_outbox():
    record()
    with tampering() as held:
        held["limits"] = ["outbox"]


def tracker_joined_only_earlier():
    start(trackers=["write-only"]).finish()
    record(trackers=[])


def journal_is_damaged():
    record()
    flip_a_byte()


def run_has_moved():
    record(trackers=["write-only"])
    shutil.copytree(Path(".trackhub").rename("before"), ".trackhub")


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (no_tracker, "it has no tracker"),
        (one_tracker_pending, "delivery to second is pending"),
        (tracker_takes_no_files, "not found in any tracker"),
        (tracker_cannot_be_read_back, "no on_read_back hook"),
        (tracker_cannot_read_the_bytes, "not found in any tracker"),
        (tracker_rejected_the_files, "not found in any tracker"),
        (tracker_lost_the_run, "not found in any tracker"),
        (tracker_is_down, "store: ConnectionError"),
        (tracker_was_switched_off, "not found in any tracker"),
        (tracker_has_only_an_outbox, "store: its copy only waits to be uploaded"),
        (tracker_joined_only_earlier, "not found in any tracker"),
        (journal_is_damaged, "is damaged"),
        (run_has_moved, "not found in any tracker"),
    ],
)
def test_an_only_copy_stays_unless_forced(prepare, reason):
    prepare()
    before = files_in(".")
    outcome = cli(*EVERYTHING)
    assert (outcome.status, files_in(".")) == (0, before)
    assert reason in outcome.out
    assert "one: removed the run" in cli(*EVERYTHING, "--force").out
    assert not Path(".trackhub/one").exists()


def test_a_file_whose_stored_bytes_differ_stays_alone():
    record()
    with tampering() as held:
        held["artifacts"][0][2] = "0" * 64
    assert "one: kept notes.txt: not found in any tracker" in cli(*EVERYTHING).lines
    assert snapshots() == ["notes.txt"]


def test_an_older_version_goes_only_if_a_tracker_still_holds_it():
    with start(trackers=["store"]) as run:
        for version in "abc":
            run.log_artifact(write(f"{version}.pt", version), name="model", type="model")
    with tampering() as held:
        del held["artifacts"][0]
    assert "one: kept model: not found in any tracker" in cli("clean").lines
    assert snapshots() == ["a.pt"]


def test_a_journal_stays_if_it_has_what_no_tracker_holds():
    record("point")
    with tampering("point") as held:
        held["series"]["loss"].pop()
    with start("media", trackers=["store"]) as run:
        run.log({"note": trackhub.Text("hello")})
        run.log_summary({"test/acc": 0.9})
    with tampering("media") as held:
        # What a tracker declares that it does not store, it has not got.
        held.update(media=[], summary={}, kinds=["scalars", "status"])
    write(record("own").dir / "my-weights.pt", "z")
    assert {
        "point: kept the run: no tracker was seen to hold all of its scalars",
        "media: kept the run: no tracker was seen to hold all of its summary or rich values",
        "own: kept the run: its folder also holds my-weights.pt",
    } <= set(cli(*EVERYTHING).lines)
    assert len(cli("runs", "--json").json) == 3


def test_the_users_own_files_are_never_touched():
    with start(trackers=["store"]) as run:
        run.log_artifact(write("mine.bin", "x"), copy=False)
    write(".trackhub/other/journal/diary.txt", "x")
    cli(*EVERYTHING, "--force")
    assert not run.dir.exists()
    assert Path("mine.bin").exists()
    assert Path(".trackhub/other/journal/diary.txt").exists()


def test_not_even_force_touches_a_run_in_use():
    delivering = record("delivering")
    with start(trackers=["store"]) as run, locked(delivering.dir / "trackers/store/lock"):
        run.log_artifact(write("notes.txt", "x"))
        with run.child("trial") as child:
            child.step({"x": 1})
        before = files_in(".")
        assert {
            "one: left alone, since it is still running",
            f"{child.id}: left alone, since its parent is still running",
            "delivering: left alone, since it is being delivered",
        } <= set(cli(*EVERYTHING, "--force").lines)
        assert files_in(".") == before


@pytest.mark.parametrize("ends", [False, True])
def test_a_run_that_resumes_while_its_trackers_are_asked_is_left_alone(ends, monkeypatch):
    record()
    spare, resumed = cleaning._keep_only_copies, []

    def resume_meanwhile(*arguments):
        spare(*arguments)
        resumed.append(start())
        if ends:
            resumed[0].finish()

    monkeypatch.setattr(cleaning, "_keep_only_copies", resume_meanwhile)
    assert "left alone" in cli(*EVERYTHING).out
    resumed[0].finish()
    assert (snapshots(), trackhub.read("one").status) == (["last.pt", "notes.txt"], "finished")


def test_a_parent_stays_with_its_child():
    with start(trackers=["store"]) as run, run.child("trial") as child:
        child.step({"x": 1})
    held = Path("store", f"{child.id}.json").rename("aside")
    assert "one: kept the run: a child run stays" in cli(*EVERYTHING, "one").lines
    held.rename(Path("store", f"{child.id}.json"))
    cli(*EVERYTHING, "one")
    assert cli("runs", "--json").json == []


def test_a_run_that_cannot_be_read_is_reported_and_the_others_are_cleaned():
    write_newer_run("newer")
    write("outside/data", "x")
    (record("linked").dir / "files/link").symlink_to(Path("outside").absolute())
    record()
    outcome = cli(*EVERYTHING, "--force")
    assert outcome.status == 1
    assert "Upgrade trackhub" in outcome.err
    assert "is a link" in outcome.err
    assert sorted(path.name for path in Path(".trackhub").iterdir()) == [".gitignore", "linked", "newer"]
    assert Path("outside/data").exists()


@pytest.mark.parametrize("age", ["30", "-1d", "soon", ""])
def test_an_age_needs_a_unit(age):
    assert cli("clean", f"--older-than={age}").is_refusal("as in 30d")


def test_a_run_without_files_stays_while_its_only_copy_is_in_an_outbox():
    with start(trackers=["store"]) as run:
        run.step({"loss": 1})
    with tampering() as held:
        held["limits"] = ["outbox"]
    assert "its copy only waits to be uploaded" in cli(*EVERYTHING).out
    assert run.dir.exists()


def import_old_log(steps):
    log = write("log.csv", "step,loss\n" + "".join(f"{step},{1 / step}\n" for step in range(1, steps + 1)))
    os.utime(log, (1e9 + steps, 1e9 + steps))
    assert cli("import", log, "--to", "store").status == 0


def test_an_old_log_that_is_imported_cleaned_and_imported_again_arrives_once():
    import_old_log(3)
    assert cli("clean", "--older-than", "30d", "--force").lines == ["Freed nothing."]
    assert "from sending it twice" in cli(*EVERYTHING).out
    import_old_log(5)
    [stored] = Path("store").iterdir()
    assert [step for step, _ in json.loads(stored.read_bytes())["series"]["loss"]] == [1, 2, 3, 4, 5]
    os.remove("log.csv")
    assert "removed the run" in cli(*EVERYTHING).out


@pytest.mark.parametrize("command", [("clean",), EVERYTHING])
def test_the_next_clean_removes_what_a_killed_one_left(command, monkeypatch):
    record()
    with monkeypatch.context() as patch:
        patch.setattr(cleaning.shutil, "rmtree", killed_at_once)
        cli(*command)
    assert list(Path(".trackhub").rglob("*.discarded"))
    cli("clean")
    assert not list(Path(".trackhub").rglob("*.discarded"))
    if command == EVERYTHING:
        assert os.listdir(".trackhub") == [".gitignore"]
    else:
        assert cli("verify", "one", "--strict").status == 0


def killed_at_once(path, *arguments, **options):
    raise SystemExit(137)


def test_what_other_killed_processes_left_goes_too():
    run = record(trackers=["write-only"])
    write(run.dir / "trackers/write-only/uploading/last.pt", "y")
    write(run.dir / ".0123456789ab.tmp", "{")
    write(".trackhub/older/journal.discarded/0001.journal", "")
    cli("clean")
    assert not (run.dir / "trackers/write-only/uploading").exists()
    assert not list(run.dir.glob(".*.tmp"))
    assert not Path(".trackhub/older").exists()


def test_bytes_that_a_tracker_shares_do_not_count_as_freed():
    run = record()
    os.link(next(run.dir.glob("files/*/last.pt")), "store/last.pt")
    assert cli("clean").lines[-1] == "Freed 1 kB."
