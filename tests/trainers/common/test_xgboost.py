"""The XGBoost adapter, on real boosters."""

import os
import pickle
from pathlib import Path

import dvclive_store
import numpy as np
import pytest
import xgboost
from any_adapter import break_, check_version_warning, check_what_passes_the_guard, from_yaml
from internals import hide, rename
from pages import run_page
from pickles import finished_steps, load, users_run
from scripts import python, script, side_by_side, write_script
from sklearn.model_selection import GridSearchCV
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit
from trackhub.integrations._shared import boosting
from trackhub.integrations.xgboost import TrackhubCallback
from trackhub.testing import Recorder

ROOT = Path(__file__).parents[3]
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 3))
Y = (X[:, 1] + RANDOM.normal(size=120) > 0).astype(int)
TRAIN, VAL = (
    xgboost.DMatrix(X[rows], Y[rows], feature_names=list("abc")) for rows in (slice(80), slice(80, None))
)
PARAMS = {"objective": "binary:logistic", "eta": 0.4, "max_depth": 3, "nthread": 1}


class Crash(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        if epoch == 6:
            raise RuntimeError


def own(*plugins, **options):
    return TrackhubCallback("project", trackers=[], plugins=plugins, **options)


def train(*callbacks, rounds=4, params=PARAMS, **options):
    evals = [(TRAIN, "train"), (VAL, "val")]
    return xgboost.train(
        params, TRAIN, rounds, evals=evals, verbose_eval=False, callbacks=callbacks, **options
    )


def steps(run, name="val/logloss"):
    return [step for step, _ in trackhub.read(run.id).series(name)]


def all_runs():
    return [trackhub.read(folder) for folder in Path(".trackhub").glob("*/")]


def test_a_tracker_holds_the_history_the_best_round_and_the_model(warnings):
    recorder, history = Recorder(), {}
    callback = TrackhubCallback("project", trackers={"dvclive": {"inline": True}}, plugins=[recorder])
    assert callback.run is None
    booster = train(callback, rounds=50, early_stopping_rounds=3, evals_result=history)
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.status, warnings()) == ("finished", [])
    assert stored.series == {f"{name}/logloss": [*enumerate(history[name]["logloss"], 1)] for name in history}
    expected = {"learning_rate": 0.4, "max_depth": 3, "subsample": 1, "objective": "binary:logistic"}
    assert stored.params.items() >= (expected | {"num_boost_round": 50, "early_stopping_rounds": 3}).items()
    summary = trackhub.read(callback.run.id).summary
    assert (summary["best_iteration"], summary["best/val/logloss"]) == (
        booster.best_iteration,
        booster.best_score,
    )
    assert summary["best_step"] == booster.best_iteration + 1 == booster.num_boosted_rounds() - 3
    assert stored.files["model.ubj"] == [booster.save_raw()]
    assert booster.save_raw() == train(rounds=50, early_stopping_rounds=3).save_raw()
    (table,) = [call.arguments["media"].value for call in recorder.calls if call.hook == "on_media"]
    assert table.rows[0] == [
        "b",
        booster.get_score(importance_type="total_gain")["b"],
        booster.get_fscore()["b"],
    ]
    assert "feature_importance" in stored.media
    assert [hook for hook in recorder.hooks if "train" in hook][1:3] == [
        "on_pretrain_routine_end",
        "on_train_start",
    ]


def test_the_last_round_arrives_when_an_earlier_callback_stops():
    callback, history = own(), {}
    booster = train(
        xgboost.callback.EarlyStopping(rounds=2, save_best=True), callback, rounds=50, evals_result=history
    )
    recorded = trackhub.read(callback.run.id)
    assert recorded.series("val/logloss") == [*enumerate(history["val"]["logloss"], 1)]
    assert recorded.summary["best_step"] == booster.num_boosted_rounds()


@pytest.mark.parametrize("stopper_is_first", [True, False])
def test_the_logged_model_is_the_one_that_save_best_returns(stopper_is_first):
    callbacks = [callback := own(), xgboost.callback.EarlyStopping(rounds=2, save_best=True)]
    booster = train(*callbacks[:: -1 if stopper_is_first else 1], rounds=50)
    (artifact,) = trackhub.read(callback.run.id).artifacts
    assert artifact.path.read_bytes() == booster.save_raw()
    assert booster.num_boosted_rounds() == callback.run.global_step - 2


@pytest.mark.parametrize("booster", ["gblinear", "dart"])
def test_other_boosters_and_no_evaluation(booster, warnings):
    callback = own()
    xgboost.train({"booster": booster, "nthread": 1}, TRAIN, 2, callbacks=[callback])
    recorded = trackhub.read(callback.run.id)
    assert (recorded.params["booster"], callback.run.global_step, warnings()) == (booster, 2, [])
    assert [artifact.name for artifact in recorded.artifacts] == ["model"]


@pytest.mark.parametrize(("plugins", "options"), [([Limit(steps=3)], {}), ([], {"early_stopping_rounds": 2})])
def test_cv_logs_means_and_deviations(plugins, options, warnings):
    callback = own(*plugins)
    results = xgboost.cv(PARAMS, TRAIN, 50, nfold=2, callbacks=[callback], **options)
    recorded, rounds = trackhub.read(callback.run.id), len(results)
    assert recorded.series("test/logloss")[:rounds] == [*enumerate(results["test-logloss-mean"], 1)]
    assert recorded.series("train/logloss-std")[:rounds] == [*enumerate(results["train-logloss-std"], 1)]
    assert rounds == (recorded.summary["best_step"] if options else 3)
    assert (recorded.status, recorded.params["nfold"], recorded.artifacts, warnings()) == (
        "finished",
        2,
        (),
        [],
    )


def test_the_users_run_stays_open_and_a_second_training_adds_to_it():
    with trackhub.start(trackers=[]) as run:
        callback = TrackhubCallback(run, checkpoints=False)
        train(callback, rounds=2)
        booster = train(callback, rounds=2)
        recorded = trackhub.read(run.id)
        assert (recorded.status, recorded.artifacts, steps(run)) == ("running", (), [1, 2, 3, 4])
        assert run.extras["model"] is booster


def test_early_stopping_watches_each_round():
    callback = own(EarlyStopping("val/logloss", mode="min", patience=2, min_delta=10))
    assert train(callback, rounds=50).num_boosted_rounds() == 3
    assert "val/logloss" in trackhub.read(callback.run.id).summary["stop_reason"]


def test_a_model_whose_training_was_stopped_continues_its_run():
    first, second = own(Limit(steps=3)), own()
    train(first, rounds=50).save_model("stopped.json")
    train(second, rounds=2, xgb_model="stopped.json")
    assert (second.run.id, steps(first.run)) == (first.run.id, [1, 2, 3, 4, 5])


@pytest.mark.parametrize("saver_is_first", [True, False])
def test_a_checkpoint_continues_its_run(saver_is_first, warnings):
    with pytest.raises(RuntimeError), trackhub.start("project", trackers=[]) as run:
        callbacks = [TrackhubCallback(run), xgboost.callback.TrainingCheckPoint(".", interval=4)]
        train(*callbacks[:: -1 if saver_is_first else 1], Crash(), rounds=9)
    train(own(), rounds=4, xgb_model="model_4.ubj")
    history = {}
    train(rounds=9, evals_result=history)
    (recorded,) = all_runs()
    assert dict(recorded.series("val/logloss")) == pytest.approx(
        dict(enumerate(history["val"]["logloss"], 1))
    )
    assert (steps(run), recorded.status, warnings()) == ([*range(1, 10)], "finished", [])


def test_a_finished_model_begins_a_new_run_unless_told_otherwise():
    first, new, same = own(id="job"), own(), own(id="job")
    booster = train(first, rounds=2)
    for callback in (new, same):
        train(callback, rounds=2, xgb_model=booster)
    assert (steps(new.run), steps(first.run)) == ([3, 4], [1, 2, 3, 4])


def test_a_damaged_state_in_the_model_costs_a_warning(warnings):
    booster, callback = train(), own()
    booster.set_attr(trackhub="{")
    train(callback, rounds=1, xgb_model=booster)
    assert (steps(callback.run), len(warnings())) == ([5], 1)


def test_without_xgboosts_internals_only_some_params_are_lost(monkeypatch, warnings):
    hide(monkeypatch, xgboost.training._PackedBooster, "cvfolds")
    rename(monkeypatch, xgboost.cv, "cv")
    callback = own()
    xgboost.cv(PARAMS, TRAIN, 2, nfold=2, callbacks=[callback])
    assert steps(callback.run, "test/logloss") == [1, 2]
    arguments, folds = warnings()
    assert "num_boost_round" in arguments and "cvfolds" in folds and f"xgboost {xgboost.__version__}" in folds


def test_without_xgboosts_list_of_callbacks_the_model_is_logged_whole(monkeypatch, warnings):
    rename(monkeypatch, xgboost.train, "train")
    booster = train(callback := own(), rounds=50, early_stopping_rounds=2)
    assert trackhub.read(callback.run.id).artifacts[0].path.read_bytes() == booster.save_raw()
    assert "rounds after the best" in warnings()[1]


def test_the_adapters_own_faults_cost_a_warning(monkeypatch, warnings):
    break_(monkeypatch, boosting, "log_importance", "log_best")
    booster = train(callback := own(), rounds=50, early_stopping_rounds=2)
    recorded = trackhub.read(callback.run.id)
    assert (len(steps(recorded)), recorded.status) == (booster.num_boosted_rounds(), "finished")
    assert [artifact.name for artifact in recorded.artifacts] == ["model"]
    assert ["ZeroDivisionError" in warning for warning in warnings()] == [True]
    check_what_passes_the_guard(lambda plugins=(), **options: train(own(*plugins, **options)))


def test_an_unsupported_release_costs_one_warning(monkeypatch, warnings):
    check_version_warning(monkeypatch, warnings, xgboost, TrackhubCallback)


def test_an_adapter_from_yaml_trains():
    train(callback := from_yaml(TrackhubCallback), rounds=1)
    assert (callback.run.project, callback.run.tags, steps(callback.run)) == ("yaml", ("a",), [1])


def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    run_page("boosting.md", containing="xgboost", params=PARAMS, train=TRAIN, val=VAL)
    (recorded,) = all_runs()
    assert (steps(recorded), recorded.status) == ([*range(1, 101)], "finished")


def test_a_training_that_raises_has_failed_even_if_the_script_goes_on():
    script("""
        import contextlib, numpy, xgboost
        from trackhub.integrations.xgboost import TrackhubCallback

        callback = TrackhubCallback(trackers=[], name="job")
        with contextlib.suppress(ZeroDivisionError):
            xgboost.train({}, xgboost.DMatrix(numpy.eye(2), [0, 1]), obj=lambda *_: 1 / 0, callbacks=[callback])
    """)
    assert trackhub.read("job").status == "failed"


def test_a_fitted_estimator_pickles_without_its_run():
    callback = own(config={"note": "not for the pickle"})
    estimator = xgboost.XGBClassifier(n_estimators=3, n_jobs=1, callbacks=[callback])
    estimator.fit(X, Y, eval_set=[(X, Y)], verbose=False)
    history = estimator.evals_result()["validation_0"]["logloss"]
    assert trackhub.read(callback.run.id).series("validation_0/logloss") == [*enumerate(history, 1)]
    pickled = pickle.dumps(estimator)
    assert b"not for the pickle" not in pickled
    assert pickle.loads(pickled).fit(X, Y).predict(X).tolist() == estimator.predict(X).tolist()
    assert (len(all_runs()), steps(callback.run, "validation_0/logloss")) == (1, [1, 2, 3])


def search(callback, **options):
    estimator = xgboost.XGBClassifier(n_estimators=2, n_jobs=1, callbacks=[callback])
    grid = GridSearchCV(estimator, {"max_depth": [1, 2]}, cv=2, refit=False, error_score="raise", **options)
    grid.fit(X, Y)


def test_each_clone_is_a_run_of_its_own():
    search(own(id="job"))
    assert sorted((run.params["max_depth"], run.status) for run in all_runs()) == [
        (depth, "finished") for depth in (1, 1, 2, 2)
    ]


@pytest.mark.parametrize("processes", [1, 2])
def test_clones_are_children_of_the_users_run(processes):
    with trackhub.start("search", trackers=[]) as run:
        search(TrackhubCallback(run), n_jobs=processes)
        fits = [each for each in all_runs() if each.id != run.id]
        assert [(fit.project, fit.status) for fit in fits] == [("search", "finished")] * 4
    assert sorted(fit.params["max_depth"] for fit in fits) == [1, 1, 2, 2]


def test_two_workers_give_one_run_and_stop_together():
    job = write_script("""
        import numpy, xgboost
        from trackhub.callbacks import Limit
        from trackhub.integrations.xgboost import TrackhubCallback

        with xgboost.collective.CommunicatorContext(dmlc_tracker_uri="127.0.0.1", dmlc_tracker_port=int(sys.argv[1])):
            callback = TrackhubCallback(trackers=[], plugins=[Limit(steps=3)] * xgboost.collective.get_rank())
            data = xgboost.DMatrix(numpy.eye(8), numpy.arange(8))
            booster = xgboost.train({"nthread": 1}, data, 9, evals=[(data, "train")], callbacks=[callback])
            assert booster.num_boosted_rounds() == 3
    """)
    tracker = xgboost.RabitTracker(n_workers=2, host_ip="127.0.0.1")
    tracker.start()
    port = str(tracker.worker_args()["dmlc_tracker_port"])
    side_by_side([job, port], [{}, {}])
    tracker.wait_for()
    (recorded,) = all_runs()
    assert (steps(recorded, "train/rmse"), recorded.status) == ([1, 2, 3], "finished")
    assert "another worker" in recorded.summary["stop_reason"]


def test_the_example_reaches_a_tracker_through_its_worker():
    python(ROOT / "examples/trainers/train_xgboost.py", env=os.environ | {"TRACKHUB_TRACKERS": "dvclive"})
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.status, len(stored.files["model.ubj"])) == ("finished", 1)
    assert len(stored.series["val/logloss"]) == stored.summary["best_step"] + 5


def test_released_pickles_train():
    # Once it has trained, a callback is pickled as one that logs nothing.
    assert train(load("xgboost-trained")).num_boosted_rounds() == 4
    fitted = load("xgboost-estimator-trained")
    assert fitted.predict(X).tolist() == fitted.fit(X, Y).predict(X).tolist()
    assert all_runs() == []

    train(callback := load("xgboost-fresh"), rounds=2)
    assert finished_steps("xgboost-fresh", callback, "val/logloss", seed=0) == [1, 2]
    train(callback := load("2/xgboost-fresh"), rounds=2)
    assert finished_steps("2/xgboost-fresh", callback, "val/logloss", seed=0) == [1, 2]
    [callback] = load("xgboost-estimator-fresh").fit(X, Y, eval_set=[(X, Y)], verbose=False).callbacks
    assert finished_steps("xgboost-estimator-fresh", callback, "validation_0/logloss", seed=0) == [1, 2, 3]

    with users_run() as run:
        train(load("xgboost-users-run"), rounds=2)
        train(clone := load("xgboost-clone"), rounds=3)
    assert (steps(run), steps(clone.run), clone.run.parent.id) == ([1, 2], [1, 2, 3], run.id)


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    class Save(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            Path("saved").mkdir(exist_ok=True)
            model.save_model("saved/model.ubj")

    def job(**arguments):
        model = xgboost.Booster(model_file="saved/model.ubj") if Path("saved").exists() else None
        rounds = 12 - (model.num_boosted_rounds() if model else 0)
        train(TrackhubCallback(**arguments), Save(), rounds=rounds, xgb_model=model)

    check_which_run(job, "val/logloss")
