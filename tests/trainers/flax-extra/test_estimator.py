"""Plain tf.estimator, on the last TensorFlow that has it."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import estimator_parts
import pytest
import tensorflow as tf
from dvclive_store import stored_runs
from estimator_parts import Losses, Raise, cluster, data, estimator, steps, tf_config
from pages import run_page
from pickles import finished_steps, load, public_copy
from scripts import python, write_script
from state_files import saved_by
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard
from trackhub.integrations.estimator import TrackhubHook
from trackhub.integrations.estimator._model_dir import load_state
from trackhub.testing import Recorder

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_estimator.py"


def own(**arguments):
    return TrackhubHook("project", **{"trackers": [], **arguments})


def recorded(hook):
    return trackhub.read(hook.run.id)


def models(hook):
    return {each.slot: each for each in recorded(hook).artifacts}


def specs(max_steps, **evaluation):
    return (
        tf.estimator.TrainSpec(data, max_steps),
        tf.estimator.EvalSpec(data, steps=1, throttle_secs=0, **evaluation),
    )


def test_a_tracker_gets_the_estimators_own_numbers(warnings):
    recorder, losses, model = Recorder(), Losses(), estimator()
    hook = own(trackers={"dvclive": {"inline": True}}, plugins=[recorder, NanGuard()])
    assert hook.run is None
    assert hook.train(model, data, max_steps=3, hooks=[losses]) is model
    assert hook.run.extras["model"] is model
    assert recorder.hooks.index("on_train_start") < recorder.hooks.index("on_train_batch_end")
    results = hook.evaluate(model, data, steps=1)
    hook.evaluate(model, data, steps=1, name="test", final=True)

    [stored] = stored_runs(".")
    assert stored.status == "finished"
    assert stored.series == {
        "train/loss": list(enumerate(losses.values, 1)),
        "val/loss": [(3, results["loss"])],
        "val/distance": [(3, 1.0)],
    }
    assert stored.summary["test/loss"] == results["loss"]
    assert (stored.params["lr"], stored.params["estimator/max_steps"]) == (0.1, 3)
    assert stored.files["model.ckpt-3.index"] == [Path("model/model.ckpt-3.index").read_bytes()]
    assert warnings() == []


def test_train_and_evaluate_keeps_the_best_checkpoint_and_stops_early(warnings):
    class Exporter(tf.estimator.Exporter):
        name = "own"

        def export(self, **_):
            return "exported"

    stopping = EarlyStopping("val/distance", mode="min", patience=1)
    hook = own(metric="val/distance", mode="min", plugins=[stopping])
    results, exports = hook.train_and_evaluate(estimator(), *specs(20, exporters=[Exporter()]))
    assert (results["global_step"], exports) == (6, ["exported"])
    assert recorded(hook).series("val/distance") == [(2, 2.0), (4, 0.0), (6, 2.0)]
    assert recorded(hook).summary["best_step/val/distance"] == 4
    assert {slot: each.step for slot, each in models(hook).items()} == {"best": 4, "last": 6}

    shutil.rmtree("model")
    shutil.copytree(models(hook)["best"].path, "best")
    assert estimator("best").evaluate(data, steps=1)["global_step"] == 4
    assert warnings() == []


@pytest.mark.parametrize("whose", ["the hook's", "the user's"])
def test_a_loop_of_train_and_evaluate_is_one_run(whose):
    plugins = [EarlyStopping("val/distance", mode="min", patience=1)]
    run = trackhub.start(trackers=[], plugins=plugins) if whose == "the user's" else None
    options = {"metric": "val/distance", "mode": "min"}
    hook, model = TrackhubHook(run, **options) if run else own(plugins=plugins, **options), estimator()
    for _ in range(4):
        hook.train(model, data, steps=3)
        hook.evaluate(model, data, steps=1)
    assert steps(recorded(hook)) == [1, 2, 3, 4, 5, 6]
    assert recorded(hook).summary["best_step/val/distance"] == 3
    assert recorded(hook).status == ("running" if run else "finished")
    if run:
        run.finish()


@pytest.mark.parametrize(
    ("error", "status", "scheme"),
    [(RuntimeError(), "failed", ""), (KeyboardInterrupt(), "killed", "file://")],
)
def test_a_broken_training_resumes_from_its_model_dir(error, status, scheme, tmp_path, warnings):
    model_dir, first, second = f"{scheme}{tmp_path}/model", own(), own()
    with pytest.raises(type(error)):
        first.train(estimator(model_dir), data, max_steps=5, hooks=[Raise(error, after=3)])
    assert (recorded(first).status, steps(recorded(first))) == (status, [1, 2, 3])
    assert models(first)["last"].step == 2

    second.train(estimator(model_dir), data, max_steps=5)
    assert second.run.id == first.run.id
    assert (recorded(second).status, steps(recorded(second))) == ("finished", [1, 2, 3, 4, 5])
    assert warnings() == []


def test_only_a_checkpoint_continues_a_run():
    first, evaluating, second = own(), own(), own(checkpoints=False)
    first.train(estimator(), data, steps=1)
    evaluating.evaluate(estimator(), data, steps=1, name="holdout")
    assert steps(recorded(first), "holdout/loss") == [1]
    Path("model/checkpoint").unlink()
    second.train(estimator(), data, steps=1)
    assert second.run.id != first.run.id and not models(second)


def test_a_second_estimator_goes_on_along_the_axis_after_a_resume_too():
    hook = own()
    hook.train(estimator("first"), data, steps=2)
    hook.train(estimator("second"), data, steps=1)
    own().train(estimator("second"), data, steps=1)
    assert steps(recorded(hook)) == [1, 2, 3, 4]


def test_a_recovered_session_repeats_no_step():
    hook, lost = own(), tf.errors.AbortedError(None, None, "the session is lost")
    hook.train(estimator(), data, max_steps=4, hooks=[losses := Losses(), Raise(lost, after=3)])
    assert len(losses.values) == 5
    assert recorded(hook).series("train/loss") == list(enumerate(losses.values[:2] + losses.values[3:], 1))


def test_accumulated_batches_are_one_step():
    hook = own()
    hook.train(
        estimator(accumulate=2, config={"save_checkpoints_steps": None, "save_checkpoints_secs": None}),
        data,
        steps=3,
    )
    assert steps(recorded(hook)) == [1, 2, 3]


def test_a_broken_loss_is_seen_between_logged_steps():
    hook = own(every=2, plugins=[NanGuard()])
    hook.train(estimator(breaks_at=5, broken_loss=math.inf), data, steps=9)
    assert steps(recorded(hook)) == [2, 4, 5]
    assert recorded(hook).summary["stop_reason"] == "train/loss was inf at step 5"


def test_the_hook_alone_logs_to_the_users_run():
    with pytest.raises(trackhub.SetupError, match=r"hook\.train"):
        estimator().train(data, steps=1, hooks=[own()])
    with trackhub.start(trackers=[], plugins=[Limit(steps=3)]) as run:
        hook = TrackhubHook(run)
        estimator().train(data, steps=2, hooks=[hook]).train(data, steps=9, hooks=[hook])
        assert (recorded(hook).status, steps(recorded(hook))) == ("running", [1, 2, 3])


def test_a_wrong_metric_is_reported(warnings):
    with pytest.raises(ValueError, match="mode="):
        own(metric="val/loss")
    hook = own(metric="val/los", mode="min")
    hook.train_and_evaluate(estimator(), *specs(2))
    [warning] = warnings()
    assert "Did you mean 'val/loss'" in warning and set(models(hook)) == {"last"}


def test_workers_in_lockstep_stop_together():
    script = write_script("""
        import tensorflow as tf
        from estimator_parts import data, estimator
        from trackhub.callbacks import Limit
        from trackhub.integrations.estimator import TrackhubHook

        strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()
        hook = TrackhubHook(trackers=[], plugins=[Limit(steps=3)] if sys.argv[1] == "1" else [])
        model = estimator(config={"train_distribute": strategy})
        hook.train_and_evaluate(model, tf.estimator.TrainSpec(data, 50), tf.estimator.EvalSpec(data))
        print(hook.run.rank, hook.run.global_step)
    """)
    jobs, support = cluster(worker=2), os.path.dirname(estimator_parts.__file__)
    workers = [
        subprocess.Popen(
            [sys.executable, script, str(index)],
            env={**os.environ, "TF_CONFIG": tf_config(jobs, "worker", index), "PYTHONPATH": support},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        assert [worker.communicate()[0].split() for worker in workers] == [["0", "4"], ["1", "4"]]
    finally:
        for worker in workers:
            worker.kill()
    [journal] = Path(".trackhub").glob("*/journal")
    run = trackhub.read(journal.parent.name)
    assert (run.status, steps(run), [each.step for each in run.artifacts]) == ("finished", [1, 2, 3, 4], [4])


def test_the_example_resumes_in_a_new_process(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "dvclive")
    python(EXAMPLE, 20)
    python(EXAMPLE, 30)
    [stored] = stored_runs(".")
    assert [step for step, _ in stored.series["train/loss"]] == list(range(1, 31))
    assert [step for step, _ in stored.series["val/loss"]] == [10, 20, 30]
    assert stored.status == "finished" and "model.ckpt-30.index" in stored.files


def test_an_evaluation_before_training_begins_the_curve_and_a_fault_spares_the_rest(monkeypatch, warnings):
    monkeypatch.setattr("trackhub.integrations.estimator._model_dir.as_model_dir", lambda _: 1 / 0)
    hook, model = TrackhubHook(project="p", trackers=[], plugins=[Limit(steps=2)]), estimator()
    hook.evaluate(model, data, steps=1)
    hook.train_and_evaluate(model, *specs(9))
    assert (hook.run.project, steps(recorded(hook))) == ("p", [1, 2])
    assert recorded(hook).series("val/distance") == [(0, 4.0), (2, 2.0)]
    [warning] = warnings()
    assert "ZeroDivisionError" in warning and Path("model/trackhub-state.json").exists()


def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    train_spec, eval_spec = specs(2)
    given = {"train_spec": train_spec, "eval_spec": eval_spec, "test_input_fn": lambda: data().take(1)}
    hook = run_page("estimator.md", estimator=estimator(), **given)["hook"]
    assert {"test/loss", "best/val/loss"} <= recorded(hook).summary.keys()


def test_a_state_file_of_format_1_is_read():
    saved = load_state(str(saved_by("estimator")))
    state, offset = saved.trackhub, saved.step_offset
    assert (state["run"]["id"], state["clock"]["step"], offset) == ("a71b336bbc68", 6, 0)


@pytest.mark.parametrize("name", ["estimator-fresh", "2/estimator-fresh", "3/estimator-fresh"])
def test_a_released_pickle_trains(name):
    hook = public_copy(load(name))
    hook.train_and_evaluate(estimator(), *specs(2))
    assert finished_steps(name, hook, "train/loss") == [1, 2]
    assert recorded(hook).summary["best_step/val/distance"] == 2


def test_a_graph_that_lists_no_loss_costs_a_warning(warnings):
    class Forget(tf.estimator.SessionRunHook):
        def begin(self):
            tf.compat.v1.get_default_graph().clear_collection(tf.compat.v1.GraphKeys.LOSSES)

    with trackhub.start(trackers=[]) as run:
        estimator().train(data, steps=2, hooks=[Forget(), TrackhubHook(run)])
    [warning] = warnings()
    assert f"{tf.__version__}, so train/loss is not logged" in warning and run.global_step == 2


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        own(checkpoints=False, **arguments).train(estimator(), data, max_steps=8)

    check_which_run(job, "train/loss", saves_every=2, preemptions=3, folder="model")


def test_an_evaluation_under_another_name_leaves_the_trained_run_alone():
    (trained := own(name="base")).train(estimator(), data, max_steps=2)
    (scoring := own(name="score")).evaluate(estimator(), data, steps=1)
    assert (recorded(trained).name, recorded(scoring).forked_from) == ("base", (trained.run.id, 2))
