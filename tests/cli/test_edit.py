import json
import shutil
from pathlib import Path

import pytest
from cli_support import cli, files_in, start, write

import trackhub


def held(folder="store"):
    return json.loads(Path(folder, "one.json").read_bytes())


def shown():
    return cli("show", "one", "--json").json[0]


def test_an_edit_reaches_the_journal_and_the_tracker_and_changes_nothing_else(keeper):
    with pytest.raises(ZeroDivisionError), start(name="old", tags=["a", "b"], trackers=["keeper"]) as run:
        run.step({"loss": 1})
        raise ZeroDivisionError
    before, stored = shown(), held()
    outcome = cli("edit", "old", "--name", "new", "--tag", "c", "--untag", "a", "--note", "why\nnot")
    assert (outcome.status, outcome.lines[0]) == (0, "one: edited")
    assert shown() == before | {"name": "new", "tags": ["b", "c"], "note": "why\nnot"}
    assert "ZeroDivisionError" in before["error"]
    assert held() == stored | {"edits": [["new", ["b", "c"], "why\nnot"]]}
    assert trackhub.read("new").note == "why\nnot"
    assert [each.id for each in trackhub.runs(tags=["c"])] == ["one"]
    assert cli("show", "old").is_refusal("There is no run")


def test_a_note_stays_until_it_is_removed_and_a_repeat_adds_nothing():
    start().finish()
    cli("edit", "one", "--note", "first")
    cli("edit", "one", "--tag", "x")
    assert "Note first" in cli("show", "one").lines
    journal = files_in(".trackhub/one/journal")
    assert cli("edit", "one", "--note", "first", "--tag", "x").lines == ["one: nothing to change"]
    assert files_in(".trackhub/one/journal") == journal
    cli("edit", "one", "--note", "")
    assert trackhub.read("one").note is None


def test_a_live_run_takes_an_edit_and_keeps_it_when_resumed(keeper):
    with start(name="old", trackers=["keeper"]) as run:
        for _ in range(500):
            run.step({"loss": 1})
        trackhub.read("one")
        outcome = cli("edit", "old", "--name", "new", "--note", "looks good")
        assert (outcome.status, trackhub.read("new").status) == (0, "running")
        assert "passes the edit on to keeper" in outcome.out
        run.step({"loss": 2})
        state = run.state_dict()
    assert held()["edits"] == [["new", [], "looks good"]]
    start(resume=state, trackers=["keeper"]).finish()
    recorded = trackhub.read("new")
    assert (recorded.note, len(recorded.series("loss"))) == ("looks good", 501)
    assert cli("verify", "one").status == 0


def test_an_edit_waits_for_a_tracker_that_is_down_and_spares_one_that_takes_none(keeper):
    start(trackers={"keeper": {}, "scalars-only": {}}).finish()
    write("store/down", "")
    outcome = cli("edit", "one", "--name", "new")
    assert (outcome.status, trackhub.read("one").name) == (1, "new")
    assert "scalars-only stays as it is" in outcome.err and "the store is down" in outcome.err
    Path("store/down").unlink()
    assert cli("sync").status == 0
    assert held()["edits"] == [["new", [], None]]


def test_an_edit_sends_nothing_that_the_user_kept_from_a_tracker(keeper):
    start(trackers=["keeper"]).finish()
    moved = shutil.copytree(".trackhub/one", "moved")
    with start() as run:
        run.step({"private": 1})
    stored = held()
    for reference, reason in (("one", "later attempts did not use it"), (moved, "has moved")):
        outcome = cli("edit", reference, "--name", "new")
        assert (outcome.status, trackhub.read(reference).name, held()) == (1, "new", stored)
        assert reason in outcome.err and "--to keeper" in outcome.err


def test_a_child_shows_its_parents_new_name():
    with start() as run:
        run.child("trial").finish()
    cli("edit", "one", "--name", "sweep")
    assert "parent sweep" in cli("show", "trial", "--all").lines


def test_an_imported_run_keeps_its_edit_when_it_grows():
    write("log/metrics.csv", "step,loss\n1,0.5\n2,0.4\n")
    id = cli("import", "log/metrics.csv", "--json").json["runs"][0]["id"]
    cli("edit", id[:5], "--name", "baseline", "--note", "from last year")
    assert cli("import", "log/metrics.csv", "--json").json["runs"][0]["outcome"] == "unchanged"
    write("log/metrics.csv", "step,loss\n1,0.5\n2,0.4\n3,0.3\n")
    cli("import", "log/metrics.csv")
    recorded = trackhub.read("baseline")
    assert (recorded.note, recorded.series("loss")) == ("from last year", [(1, 0.5), (2, 0.4), (3, 0.3)])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Say what to change"),
        (["--name", " "], "--name cannot be empty"),
        (["--untag", "swep"], "Did you mean 'sweep'?"),
        (["--tag", "sweep", "--untag", "sweep"], "Choose one"),
        (["--note", "x" * 5001], "up to 5,000 characters"),
    ],
)
def test_a_bad_request_changes_nothing(arguments, words):
    start(tags=["sweep"]).finish()
    journal = files_in(".trackhub/one/journal")
    assert cli("edit", "one", *arguments).is_refusal(words)
    assert files_in(".trackhub/one/journal") == journal
