"""A run that is reopened by its id, to add to it or to train again."""

import sys

import pytest
from cli_support import cli
from probe import Seen
from scripts import script

import trackhub
from trackhub.integrations._shared.tracking import Tracking


@pytest.fixture
def open_as(site, monkeypatch):
    def start(program, inline=True):
        monkeypatch.setattr(sys, "orig_argv", [program])
        return trackhub.start(id="run", trackers={"probe": {"inline": inline}})

    with pytest.raises(ZeroDivisionError), start("train.py") as run:
        run.step({"loss": 1.0})
        raise ZeroDivisionError
    return start


def outcome():
    """The status and the command, which the journal and the tracker must agree on."""
    [shown], seen = cli("show", "run", "--json").json, Seen()
    stored = seen.statuses[-1], seen.of("open")[-1]["environment"]["command"]
    assert (shown["status"], shown["environment"]["command"]) == stored
    return stored


def test_adding_a_score_or_a_file_keeps_the_status_and_the_command(open_as):
    for program in ("score.py", "upload.py"):
        with open_as(program) as run:
            run.log_summary({program: 0.9})
            run.log_artifact(__file__)
            run.log({"note": trackhub.Text("looks fine")})
        assert outcome() == ("failed", "train.py")
    script("trackhub.start(id='run', trackers=[]).log_summary({'late': 1}); os._exit(1)", status=1)
    assert cli("sync", "run", "--to", "probe").status == 0
    assert outcome() == ("failed", "train.py")
    assert {each["environment"]["command"] for each in Seen().of("open")} == {"train.py"}
    assert Seen().summary == {"score.py": 0.9, "upload.py": 0.9, "late": 1}


@pytest.mark.parametrize(
    ("action", "inline"),
    [
        (lambda run: run.step({"loss": 2.0}), False),
        (lambda run: run.epoch_start(1), True),
        (lambda run: run.child("trial").finish(), True),
    ],
    ids=["a step", "an epoch", "a child run"],
)
def test_an_attempt_that_trains_takes_the_run_over(open_as, action, inline):
    with open_as("again.py", inline) as run:
        run.log_summary({"first": 1})
        run.wait()
        native = inline and run.native("probe")
        action(run)
        run.wait()
        assert native is (inline and run.native("probe"))
    seen = Seen("run")
    assert (seen.statuses, len(seen.of("summary"))) == (["failed", "finished"], 1)
    assert seen.of("open")[-1]["environment"]["command"] == "again.py"
    assert trackhub.read("run").status == "finished"
    assert seen.calls[seen.calls.index(seen.of("open")[-1]) + 1]["hook"] == "pretrain_routine_start"


def test_a_job_that_never_trains_can_succeed_at_its_second_try():
    for status in ("failed", "finished"):
        trackhub.start(id="prepare", trackers=[]).finish(status)
        assert trackhub.read("prepare").status == status


def test_an_adapters_evaluation_can_fail_its_run_and_cannot_mend_it():
    tracking = Tracking(None, {"trackers": []})
    tracking.begin().step({"loss": 1.0})
    tracking.close()
    for error in (KeyError(), None):
        run = tracking.open()
        tracking.close(error)
        assert trackhub.read(run.id).status == "failed"


def test_a_crash_of_the_scoring_script_does_not_count_and_an_explicit_status_does():
    with trackhub.start(id="run", trackers=[]) as run:
        run.step({"loss": 1.0})
    with pytest.raises(KeyError), trackhub.start(id="run", trackers=[]):
        raise KeyError
    assert trackhub.read("run").status == "finished"
    trackhub.start(id="run", trackers=[]).finish("failed")
    assert trackhub.read("run").status == "failed"
