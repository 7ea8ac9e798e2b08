import json
import re

import pytest
from cli_support import cli, start

import trackhub
from trackhub.plugin import AxisValues, RecordId, Row, axis_of
from trackhub.testing import Recorder


def train(axis="tokens", **arguments):
    with start(**arguments) as run:
        for step in range(1, 5):
            run.define_axis("train/*", axis)
            run.step({"train/loss": 1 / step, "train/reward": step, "eval/acc": step, "tokens": 1000 * step})
    return run


@pytest.mark.parametrize(
    ("name", "axis"),
    [("loss", "epoch"), ("train/loss", "tokens"), ("train/lr", None), ("epoch", None), ("a[0]", "b")],
)
def test_the_closest_pattern_decides(name, axis):
    assert axis_of(name, {"train/lr": "step", "train/*": "tokens", "*": "epoch", "a[0]": "b"}) == axis


def follow(saved, step, **values):
    """Through a new instance, as after a worker's restart."""
    axes = AxisValues(saved)
    axes.define({"loss": "tokens"})
    return axes.follow(Row(id=RecordId("a", 0), step=step, epoch=None, time=0.0, values=values))


def test_a_late_point_gets_the_axis_of_its_own_step():
    saved = {}
    for step in range(2, 20_000, 2):
        follow(saved, step, tokens=100 * step)
    assert len(json.dumps(saved)) < 30_000
    assert follow(saved, 19_901, loss=1.0) == {"tokens": 1_990_000}
    assert follow(saved, 4000, loss=1.0) == {"tokens": pytest.approx(400_000)}
    assert follow(saved, 1, loss=1.0) == {}


def test_after_a_rewind_the_axis_forgets_its_later_values():
    saved = {}
    for step, tokens in ((1, 10), (3, 30), (2, 25)):
        follow(saved, step, tokens=tokens)
    assert follow(saved, 4, loss=1.0) == {"tokens": 25}


def test_an_axis_is_recorded_once_and_changes_no_step():
    train(id="abc", plugins=[recorder := Recorder()])
    assert [each.arguments for each in recorder.calls if each.hook == "on_axes"] == [
        {"axes": {"train/*": "tokens"}}
    ]
    assert trackhub.read("abc").axes == {"train/loss": "tokens", "train/reward": "tokens"}
    assert trackhub.read("abc").series("train/reward") == [(step, step) for step in range(1, 5)]


def test_show_draws_against_the_axis_unless_told_otherwise():
    train()
    assert "tokens 1" in cli("show", "one", "--metric", "train/loss").out
    assert "step 1" in cli("show", "one", "--metric", "train/loss", "--x", "step").out
    assert "step 1" in cli("show", "one", "--metric", "eval/acc").out


def test_runs_with_different_axes_are_compared_by_step():
    train()
    train("eval/acc", id="two")
    assert "step 1" in cli("show", "one", "two", "--metric", "train/loss").out


@pytest.mark.parametrize("command", [("show", "one"), ("runs",)])
def test_the_reward_leads(command):
    train()
    out = cli(*command).out
    assert 0 < out.index("reward") < out.index("acc")


@pytest.mark.parametrize("command", [("show", "one"), ("runs",)])
def test_the_reward_leads_in_a_grpo_run_with_evaluations(command):
    names = ["eval/num_tokens", "eval/entropy", "eval/loss", "train/loss", "num_tokens", "entropy", "reward"]
    with start() as run:
        for step in (1, 2):
            run.step(dict.fromkeys(names, step))
    assert re.search("reward|tokens|entropy|loss", cli(*command).out)[0] == "reward"


def test_an_axis_that_was_never_logged(caplog):
    train("token")
    assert "The axis 'token' was never logged" in caplog.text
    assert trackhub.read("one").axes == {}
    shown = cli("show", "one", "--metric", "train/loss")
    assert "step 1" in shown.out
    assert "has not logged its axis 'token', so the step stands in. Did you mean 'tokens'?" in shown.err


def test_steps_that_do_not_overlap():
    with start() as run:
        for step in (1, 2, 3):
            run.log({"a": step}, step=step)
            run.log({"b": step}, step=step + 100)
    shown = cli("show", "one", "--metric", "a", "--x", "b")
    assert "cannot be drawn against 'b': it is at steps 1 to 3, and 'b' at steps 101 to 103" in shown.err


@pytest.mark.parametrize("arguments", [("", "tokens"), ("loss", None), ("tokens", "train/*")])
def test_a_bad_definition_is_refused(arguments):
    with start() as run, pytest.raises(ValueError, match="takes a pattern and the name of one series"):
        run.define_axis(*arguments)
