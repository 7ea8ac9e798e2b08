"""The LightGBM adapter, on real boosters."""

import os
import pickle
from pathlib import Path

import dvclive_store
import lightgbm
import numpy as np
import pytest
from any_adapter import break_, check_version_warning, check_what_passes_the_guard, from_yaml
from internals import rename
from pickles import finished_steps, load, users_run
from scripts import python, script
from which_run import launched

import trackhub
from trackhub.callbacks import Limit
from trackhub.integrations._shared import boosting
from trackhub.integrations.lightgbm import TrackhubCallback
from trackhub.testing import Recorder

ROOT = Path(__file__).parents[3]
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 3))
Y = (X[:, 1] + RANDOM.normal(size=200) > 0).astype(int)
PARAMS = {"objective": "binary", "learning_rate": 0.4, "num_threads": 1, "verbosity": -1}
LOSS = "val/binary_logloss"


def own(*plugins, **options):
    return TrackhubCallback("project", trackers=[], plugins=plugins, **options)


def train(*callbacks, rounds=4, params=PARAMS, **options):
    data = lightgbm.Dataset(X[:140], Y[:140], feature_name=list("abc"))
    sets = {"valid_sets": [data, data.create_valid(X[140:], Y[140:])], "valid_names": ["train", "val"]}
    return lightgbm.train(params, data, rounds, callbacks=list(callbacks), **sets, **options)


def steps(run):
    return [step for step, _ in trackhub.read(run.id).series(LOSS)]


def test_a_tracker_holds_the_history_the_best_round_and_the_model(warnings):
    recorder, history = Recorder(), {}
    callback = TrackhubCallback("project", trackers={"dvclive": {"inline": True}}, plugins=[recorder])
    assert callback.run is None
    booster = train(lightgbm.early_stopping(3), lightgbm.record_evaluation(history), callback, rounds=50)
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.status, warnings()) == ("finished", [])
    assert stored.series == {
        f"{name}/binary_logloss": [*enumerate(history[name]["binary_logloss"], 1)]
        for name in ("train", "val")
    }
    assert stored.params.items() >= (PARAMS | {"num_iterations": 50}).items()
    summary = trackhub.read(callback.run.id).summary
    assert (
        summary["best_iteration"]
        == summary["best_step"]
        == booster.best_iteration
        == len(stored.series[LOSS]) - 3
    )
    assert summary[f"best/{LOSS}"] == booster.best_score["val"]["binary_logloss"]
    (model,) = stored.files["model.txt"]
    assert lightgbm.Booster(model_str=model.decode()).predict(X).tolist() == booster.predict(X).tolist()
    assert booster.model_to_string() == train(lightgbm.early_stopping(3), rounds=50).model_to_string()
    (table,) = [call.arguments["media"].value for call in recorder.calls if call.hook == "on_media"]
    assert table.rows[0] == pytest.approx(
        ("b", booster.feature_importance("gain")[1], booster.feature_importance()[1])
    )
    assert [hook for hook in recorder.hooks if "train" in hook][1:3] == [
        "on_pretrain_routine_end",
        "on_train_start",
    ]
    assert callback.run.extras["model"] is booster


@pytest.mark.parametrize("patience", [2, 100], ids=["met", "not met"])
def test_early_stopping_in_the_params_finishes_the_run(patience):
    callback = own()
    booster = train(callback, rounds=30, params=PARAMS | {"early_stopping_round": patience})
    recorded = trackhub.read(callback.run.id)
    assert (recorded.status, recorded.summary["best_iteration"]) == ("finished", booster.best_iteration)
    assert len(steps(callback.run)) == min(30, booster.best_iteration + patience)


def test_other_callbacks_keep_their_order_and_are_called_once():
    calls = []
    callbacks = [lambda env: calls.append("a"), own(), lambda env: calls.append("b")]
    for _ in range(2):
        train(*callbacks, rounds=2)
    assert calls == ["a", "b"] * 4
    assert steps(callbacks[1].run) == [1, 2, 3, 4]


def test_no_evaluation(warnings):
    callback = own()
    lightgbm.train(PARAMS, lightgbm.Dataset(X, Y), 2, callbacks=[callback])
    recorded = trackhub.read(callback.run.id)
    assert (recorded.status, len(recorded.artifacts), callback.run.global_step, warnings()) == (
        "finished",
        1,
        2,
        [],
    )


@pytest.mark.parametrize("ours", [True, False], ids=["our stop", "its early stopping"])
def test_cv_logs_means_and_deviations(ours, warnings):
    callback = own(*[Limit(steps=3)] * ours)
    callbacks = [callback] if ours else [callback, lightgbm.early_stopping(2)]
    results = lightgbm.cv(PARAMS, lightgbm.Dataset(X, Y), 50, nfold=2, callbacks=callbacks)
    recorded, means = trackhub.read(callback.run.id), results["valid binary_logloss-mean"]
    assert recorded.series("valid/binary_logloss")[: len(means)] == [*enumerate(means, 1)]
    assert recorded.series("valid/binary_logloss-std")[0] == (1, results["valid binary_logloss-stdv"][0])
    assert len(means) == (3 if ours else recorded.summary["best_step"])
    assert (recorded.status, recorded.params["nfold"], recorded.artifacts, warnings()) == (
        "finished",
        2,
        (),
        [],
    )


def test_a_scikit_learn_class():
    callback = pickle.loads(pickle.dumps(own()))
    estimator = lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbosity=-1)
    estimator.fit(X, Y, eval_X=(X[:50],), eval_y=(Y[:50],), callbacks=[callback])
    recorded = trackhub.read(callback.run.id)
    history = estimator.evals_result_["valid_0"]["binary_logloss"]
    assert (recorded.status, recorded.series("valid_0/binary_logloss")) == (
        "finished",
        [*enumerate(history, 1)],
    )
    assert b"trackhub" not in pickle.dumps(estimator)


def test_a_stop_ends_the_training_and_leaves_the_users_run_open():
    with trackhub.start(trackers=[], plugins=[Limit(steps=3)]) as run:
        booster = train(TrackhubCallback(run, checkpoints=False), rounds=50)
        recorded = trackhub.read(run.id)
        assert (booster.num_trees(), steps(run), recorded.status, recorded.artifacts) == (
            3,
            [1, 2, 3],
            "running",
            (),
        )


def test_a_saved_model_continues_the_run_of_that_id():
    first, new = own(id="job"), own()
    train(first, rounds=5).save_model("model.txt", num_iteration=3)
    for callback in (new, own(id="job")):
        train(callback, rounds=3, init_model="model.txt")
    assert (steps(new.run), steps(first.run)) == ([4, 5, 6], [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, "failed"), (KeyboardInterrupt, "killed")])
def test_an_error_in_another_callback_gives_the_status(error, status):
    def crash(env):
        raise error

    callback = own()
    with pytest.raises(error):
        train(crash, callback)
    assert (trackhub.read(callback.run.id).status, steps(callback.run)) == (status, [1])


def test_a_training_that_raises_has_failed_even_if_the_script_goes_on():
    script("""
        import contextlib, lightgbm, numpy
        from trackhub.integrations.lightgbm import TrackhubCallback

        data, values = lightgbm.Dataset(numpy.eye(2), [0, 1]), [1.0]
        callback = TrackhubCallback(trackers=[], name="job")
        with contextlib.suppress(IndexError):
            metric = lambda *_: ("once", values.pop(), True)
            lightgbm.train({}, data, valid_sets=[data], feval=metric, callbacks=[callback])
    """)
    assert (trackhub.read("job").status, trackhub.read("job").series("training/once")) == (
        "failed",
        [(1, 1.0)],
    )


def test_a_wrapped_callback_says_what_it_cannot_see(warnings):
    callback = own()
    train(lambda env: callback(env))
    assert (steps(callback.run), trackhub.read(callback.run.id).status) == ([1, 2, 3, 4], "finished")
    assert ["early stop" in warning for warning in warnings()] == [True]


def test_without_lightgbms_list_of_callbacks_the_curves_remain(monkeypatch, warnings):
    rename(monkeypatch, lightgbm.train, "callbacks_after_iter")
    train(callback := own())
    assert (steps(callback.run), trackhub.read(callback.run.id).status) == ([1, 2, 3, 4], "finished")
    (warning,) = warnings()
    assert f"lightgbm {lightgbm.__version__}" in warning and "early stop" in warning


def test_the_adapters_own_faults_cost_a_warning_and_other_callbacks_still_work(monkeypatch, warnings):
    break_(monkeypatch, boosting, "log_importance")
    with monkeypatch.context() as patch:
        break_(patch, boosting, "scores_of")
        booster = train(callback := own(), lightgbm.early_stopping(2), rounds=50)
    recorded = trackhub.read(callback.run.id)
    assert booster.model_to_string() == train(lightgbm.early_stopping(2), rounds=50).model_to_string()
    assert (recorded.status, [artifact.name for artifact in recorded.artifacts]) == ("finished", ["model"])
    assert ["ZeroDivisionError" in warning for warning in warnings()] == [True]
    check_what_passes_the_guard(lambda plugins=(), **options: train(own(*plugins, **options)))


def test_an_unsupported_release_costs_one_warning(monkeypatch, warnings):
    check_version_warning(monkeypatch, warnings, lightgbm, TrackhubCallback)


def test_an_adapter_from_yaml_trains():
    train(callback := from_yaml(TrackhubCallback), rounds=1)
    assert (callback.run.project, callback.run.tags, steps(callback.run)) == ("yaml", ("a",), [1])


def test_the_example_reaches_a_tracker_through_its_worker():
    python(ROOT / "examples/trainers/train_lightgbm.py", env=os.environ | {"TRACKHUB_TRACKERS": "dvclive"})
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.status, len(stored.files["model.txt"])) == ("finished", 1)
    assert len(stored.series[LOSS]) == stored.summary["best_step"] + 5


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lightgbm-fresh", [1, 2]),
        ("lightgbm-trained", [5, 6]),
        ("2/lightgbm-trained", [3, 4]),
        ("3/lightgbm-trained", [3, 4]),
    ],
)
def test_a_released_pickle_trains(name, expected):
    train(adapter := load(name), rounds=2)
    assert finished_steps(name, adapter, LOSS) == expected


def test_a_pickle_of_format_1_logs_to_the_users_run():
    with users_run() as run:
        train(load("lightgbm-users-run"), rounds=2)
    assert steps(run) == [1, 2]


def test_a_preempted_job_with_an_id_is_one_run():
    """A LightGBM model has no room for the run's state, so any other resume is a new run."""

    def job(**arguments):
        done = (
            lightgbm.Booster(model_file="saved.txt").current_iteration() if Path("saved.txt").exists() else 0
        )
        callbacks = TrackhubCallback(id="job", **arguments), lambda env: env.model.save_model("saved.txt")
        train(*callbacks, rounds=12 - done, init_model="saved.txt" if done else None)

    for number in range(1, 12):
        run = launched(job, number + 1 if number < 11 else None, config={"job": number})
    assert (run.status, steps(run)) == ("finished", list(range(1, 13)))
