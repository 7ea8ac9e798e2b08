"""flax-extra's real loops and writers, with the stage after them."""

# ruff: noqa: E402

import itertools
from pathlib import Path

import jax
import numpy
import optax
import pytest
from dvclive_store import stored_runs
from flax import linen
from flax.training.checkpoints import restore_checkpoint
from pages import run_page
from pickles import finished_steps, load
from scripts import python
from which_run import check_which_run

import trackhub
from trackhub.callbacks import Limit
from trackhub.testing import Recorder

# flax-extra imports this name from where JAX used to have it.
jax.interpreters.xla.Device = jax.Device

from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    HighestCheckpointFileWriter,
    LowestCheckpointFileWriter,
)
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.training import TrainLoop, TrainTask

from trackhub.integrations.flax_extra import TrackhubWriter

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_flax_extra.py"
INPUTS = numpy.random.default_rng(0).normal(size=(8, 2)).astype("float32")
DATA = itertools.repeat((INPUTS, INPUTS @ numpy.array([[2.0], [-1.0]], "float32")))
MODEL = linen.Dense(1)


def error(outputs, targets):
    return ((outputs - targets) ** 2).mean()


METRICS = {"loss": error, "gain": lambda *arguments: -error(*arguments)}
evaluate = EvalLoop(EvalTask(MODEL.apply, METRICS, DATA), jax.random.PRNGKey(1))
save = CheckpointFileWriter("saved")


def loop(n_steps, resumes=True):
    init = CheckpointFileReader("saved", MODEL.init) if resumes else MODEL.init
    task = TrainTask(MODEL.apply, optax.sgd(0.1), error, DATA)
    return TrainLoop(init, task, jax.random.PRNGKey(0), n_steps_per_checkpoint=2, n_steps=n_steps)


def own(**arguments):
    return TrackhubWriter("project", **{"trackers": [], "output_dir": "saved", **arguments})


def train(writer, train_loop, save=save):
    with writer:
        return [writer(save(evaluate(checkpoint))) for checkpoint in writer.follow(train_loop)]


def steps(writer):
    return [step for step, _ in trackhub.read(writer.run.id).series("eval/loss")]


def models(writer):
    return {each.slot: each for each in trackhub.read(writer.run.id).artifacts}


def test_a_tracker_gets_both_groups_and_the_best_checkpoint(warnings):
    recorder = Recorder()
    writer = own(trackers={"dvclive": {"inline": True}}, metric="eval/loss", mode="max", plugins=[recorder])
    summaries = train(writer, loop(4))
    [stored] = stored_runs(".")
    assert stored.status == "finished" and stored.params["n_steps"] == 4
    assert [each.step for each in summaries] == [1, 3, 4]
    assert stored.series == {
        f"{group}/{name}": [(each.step, float(each.metrics[group][name])) for each in summaries]
        for group in ("train", "eval")
        for name in summaries[0].metrics[group]
    }
    restored = {slot: restore_checkpoint(each.path, None)["step"] for slot, each in models(writer).items()}
    assert restored == {"best": 1, "last": 4} and stored.summary["best_step/eval/loss"] == 1
    assert recorder.hooks.count("on_train_start") == recorder.hooks.count("on_train_end") == 1
    assert warnings() == []


def test_a_stop_takes_no_further_step_and_leaves_the_users_run_open():
    with trackhub.start(trackers=[], plugins=[Limit(steps=3)]) as run:
        train(writer := TrackhubWriter(run), train_loop := loop(9))
        assert (train_loop.step, steps(writer), trackhub.read(run.id).status) == (3, [1, 3], "running")


@pytest.mark.parametrize(("failure", "status"), [(RuntimeError, "failed"), (KeyboardInterrupt, "killed")])
def test_a_broken_loop_resumes_its_run(failure, status, warnings):
    with pytest.raises(failure), own() as first:
        for checkpoint in first.follow(loop(7)):
            summary = evaluate(checkpoint)
            first(save(summary) if summary.step < 5 else summary)
            if summary.step == 5:
                raise failure
    assert (trackhub.read(first.run.id).status, steps(first)) == (status, [1, 3, 5])

    with own() as second:
        for checkpoint in loop(7):
            summary = save(evaluate(checkpoint))
            assert second(summary) is summary
    assert (second.run.id, steps(second)) == (first.run.id, [1, 3, 5, 7])
    assert warnings() == []


def test_a_loop_that_starts_anew_gets_a_new_run_and_none_of_the_old_files():
    train(first := own(), loop(3))
    lowest = LowestCheckpointFileWriter("gain", output_dir="saved")
    train(second := own(), loop(3, resumes=False), save=lowest)
    assert second.run.id != first.run.id
    assert {each.path.name for each in trackhub.read(second.run.id).artifacts} == {"lowest_eval_gain_1"}


@pytest.mark.parametrize(("low", "high", "best"), [("loss", "gain", 4), ("gain", "loss", 1)])
def test_each_writer_of_the_best_has_a_criterion(low, high, best, warnings):
    lowest = LowestCheckpointFileWriter(low, output_dir="saved")
    highest = HighestCheckpointFileWriter(high, output_dir="saved")
    train(writer := own(), loop(4), save=lambda summary: highest(lowest(save(summary))))
    run = trackhub.read(writer.run.id)
    kept = {(each.name, each.slot): restore_checkpoint(each.path, None)["step"] for each in run.artifacts}
    assert kept[f"checkpoint-eval-{low}-min", "best"] == kept[f"checkpoint-eval-{high}-max", "best"] == best
    assert run.summary["best_step/eval/loss"] == run.summary["best_step/eval/gain"] == best
    assert (kept["checkpoint", "last"], warnings()) == (4, [])


def test_a_second_loop_goes_on_along_the_axis():
    writer = TrackhubWriter(trackers=[])
    for _ in range(2):
        train(writer, loop(3, resumes=False))
    assert steps(writer) == [1, 3, 4, 6]


def test_further_evaluations_of_a_checkpoint_add_to_its_step(warnings):
    other = EvalLoop(EvalTask(MODEL.apply, {"error": error}, DATA), jax.random.PRNGKey(1))
    with own() as writer:
        for checkpoint in writer.follow(loop(3)):
            writer(save(evaluate(checkpoint)))
            writer(other(checkpoint))
        final = writer(evaluate(checkpoint))
    run = trackhub.read(writer.run.id)
    for name in "train/loss", "eval/loss", "eval/error":
        assert [step for step, _ in run.series(name)] == [1, 3]
    assert run.summary["test/loss"] == final.metrics["eval"]["loss"] and not warnings()


def test_a_fault_of_the_adapters_does_not_end_the_loop(monkeypatch, warnings):
    monkeypatch.setattr(TrackhubWriter, "_written_at", lambda *_: 1 / 0)
    assert len(train(writer := TrackhubWriter(project="p", trackers=[], output_dir="saved"), loop(3))) == 2
    [warning] = warnings()
    assert (writer.run.project, steps(writer)) == ("p", [1, 3]) and "flax-extra 0.0.2" in warning


def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    given = {"train_loop": loop(3), "evaluate": evaluate, "save": CheckpointFileWriter("checkpoints")}
    writer = run_page("flax.md", containing="flax_extra", **given)["track"]
    assert steps(writer) == [1, 3] and "best/eval/loss" in trackhub.read(writer.run.id).summary


def test_mistakes_are_refused_at_the_first_step():
    checkpoint = next(loop(1))
    with pytest.raises(trackhub.SetupError, match="output_dir="):
        TrackhubWriter(metric="eval/loss", mode="min")
    with pytest.raises(trackhub.SetupError, match="with TrackhubWriter"):
        own()(evaluate(checkpoint))
    with pytest.raises(TypeError, match="after the EvalLoop"), own() as writer:
        writer(checkpoint)
    with pytest.raises(ValueError, match="eval/loss"), own(metric="loss", mode="min") as writer:
        writer(save(evaluate(checkpoint)))


def test_the_example(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "dvclive")
    python(EXAMPLE)
    [stored] = stored_runs(".")
    assert stored.status == "finished" and stored.files
    assert [step for step, _ in stored.series["eval/loss"]] == [1, 11, 21, 30]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("flax-extra-fresh", [1, 3]),
        ("flax-extra-trained", [4, 6]),
        ("2/flax-extra-trained", [4, 6]),
        ("3/flax-extra-trained", [4, 6]),
    ],
)
def test_a_released_pickle_trains(name, expected):
    train(adapter := load(name), loop(3))
    assert models(adapter)["last"].step == expected[-1]
    assert finished_steps(name, adapter, "eval/loss") == expected


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        task = TrainTask(MODEL.apply, optax.sgd(0.1), error, DATA)
        reader = CheckpointFileReader("saved", MODEL.init)
        train_loop = TrainLoop(reader, task, jax.random.PRNGKey(0), n_steps_per_checkpoint=1, n_steps=5)
        train(own(checkpoints=False, **arguments), train_loop)

    check_which_run(job, "eval/loss", preemptions=3)
