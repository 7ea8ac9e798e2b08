"""An attempt changes a run's curves and status only once it trains, and then takes back all that came later."""

import math
import multiprocessing
from pathlib import Path

import pytest
from all_stores import STORES, only_run
from cli_support import cli
from probe import Seen

import trackhub
from trackhub.integrations._shared.tracking import Tracking


def train(run, losses, keep=1):
    """Save a checkpoint that holds its loss at each step, and return the states."""
    states = []
    for loss in losses:
        run.step({"loss": loss})
        states.append(run.state_dict())
        Path("weights").write_text(str(loss), encoding="utf-8")
        run.log_checkpoint("weights", metric="loss", mode="min", keep=keep)
    return states


def slots(run):
    return {each.slot: each.path.read_text(encoding="utf-8") for each in trackhub.read(run.id).artifacts}


def test_scoring_an_early_checkpoint_hides_nothing(start):
    with start() as run:
        states = train(run, [5, 4, 3, 2])
    with start(resume=states[1]) as scoring:
        scoring.log({"test": 0.5})
        scoring.log({"bleu": 0.1}, step=9)
    recorded = trackhub.read(run.id)
    assert len(recorded.series("loss")) == 4
    assert recorded.series("test") == [(2, 0.5)]
    assert slots(run) == {"best": "2", "last": "2"}
    assert Seen().of("rewind") == []


@pytest.mark.parametrize("by", ["id", "resume"])
def test_a_failed_run_that_is_scored_stays_failed(start, by):
    with pytest.raises(ZeroDivisionError), start() as run:
        states = train(run, [5, 4])
        raise ZeroDivisionError
    with start(**{by: run.id if by == "id" else states[-1]}) as scoring:
        scoring.log({"test": 0.5}, step=1)
    recorded = trackhub.read(run.id)
    assert (recorded.status, Seen().statuses) == ("failed", ["failed", "failed"])
    assert "ZeroDivisionError" in recorded.error


def test_a_job_that_was_killed_after_its_last_epoch_finishes_when_it_comes_back(start):
    run = start()
    list(run.epochs(2))
    state = run.state_dict()
    run.finish("killed")
    with start(resume=state) as run:
        list(run.epochs(2))
    assert trackhub.read(run.id).status == "finished"


def test_with_nothing_to_take_back_there_is_no_rewind(start):
    with start(id="new") as run, run.child("trial") as child:
        for each in (run, child):
            for _ in each.epochs(1):
                each.step({"loss": 1})
        state = run.state_dict()
    with start(resume=state) as run:
        run.step({"loss": 1})
    assert Seen("new").of("rewind") + Seen(child.id).of("rewind") == []
    assert "resumed" not in cli("show", "new").out


@pytest.mark.slow
def test_a_second_training_under_an_id_has_its_own_best_in_every_tracker():
    for losses in ([3, 2, 1], [9, 8]):
        with trackhub.start(id="job", trackers=list(STORES)) as run:
            for _ in run.epochs(1):
                train(run, losses)
    assert trackhub.read("job").summary == {"best/loss": 8, "best_step/loss": 2}
    assert slots(run) == {"best": "8", "last": "8"}
    for tracker, stored in only_run().items():
        assert stored.summary["best/loss"] == 8, tracker
    assert cli("verify", "job").status == 0


def test_a_training_from_scratch_takes_back_the_earlier_ones_step_zero():
    for value in (1, 2):
        with trackhub.start(id="loop", trackers=[]) as run:
            run.log({"val": value, "sample": trackhub.Text(str(value))}, step=0)
            for _ in run.epochs(1):
                run.step({"val": value})
        tracking = Tracking(None, {"id": "adapter", "trackers": []})
        run = tracking.begin(counts_steps=True)
        run.log({"val": value, "sample": trackhub.Text(str(value))})
        run.step({"val": value})
        tracking.close()
    for recorded in map(trackhub.read, ("loop", "adapter")):
        assert recorded.series("val") == [(0, 2), (1, 2)]
        assert len(recorded.media) == 1


def test_the_runner_up_becomes_the_best_again(start):
    with start() as run:
        states = train(run, [3, 2, 1], keep=2)
    with start(resume=states[1]) as run:
        run.step({"loss": 7})
    assert trackhub.read(run.id).summary == {"best/loss": 2, "best_step/loss": 2}
    assert slots(run) == {"best": "2"}
    assert [each["content"] for each in Seen().of("artifact") if each["slot"] == "best"][-1] == {
        "weights": "2"
    }
    assert len(list(run.dir.glob("files/*"))) == 1


def test_a_best_value_goes_with_its_checkpoint(start):
    with start() as run:
        states = train(run, [3, 2])
    with start(resume=states[0]) as run:
        run.step({"loss": 7})
        assert run.summary == {}
    assert (trackhub.read(run.id).summary, slots(run)) == ({}, {})
    assert math.isnan(Seen().summary["best/loss"])


def test_of_several_copies_that_train_only_the_first_rewinds():
    with trackhub.start(trackers=[]) as run:
        states = train(run, [5, 4, 3])
    with trackhub.start(resume=states[0], trackers=[]) as run:
        for name in "ab":
            copy = multiprocessing.get_context("fork").Process(target=run.step, args=({name: 1},))
            copy.start()
            copy.join()
        run.step({"loss": 9})
    recorded = trackhub.read(run.id)
    assert [recorded.series(name) for name in ("a", "b", "loss")] == [[(2, 1)], [(2, 1)], [(1, 5), (2, 9)]]


def test_an_adapter_that_scores_a_checkpoint_and_then_trains_rewinds():
    with trackhub.start(trackers=[]) as run:
        states = train(run, [5, 4, 3])
    tracking = Tracking(None, {"trackers": []})
    tracking.open(resume=states[0]).log({"test": 1})
    tracking.close()
    tracking.begin(step=1).step({"loss": 9})
    tracking.close()
    assert trackhub.read(run.id).series("loss") == [(1, 5), (2, 9)]
