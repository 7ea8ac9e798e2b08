"""Real studies: a run for each, and a child run per trial."""

import json
import math
import pickle
import threading
from pathlib import Path

import optuna
import pytest
import tensorboard_store
from any_adapter import break_, check_version_warning, check_what_passes_the_guard, from_yaml
from pages import run_page
from pickles import finished_steps, load, pickled, public_copy
from scripts import python, running, script
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard
from trackhub.integrations import optuna as adapter_module
from trackhub.integrations._shared.tracking import Tracking
from trackhub.integrations.optuna import TrackhubTracker, run_of

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_optuna.py"
INLINE = {"tensorboard": {"inline": True}}


def descend(trial):
    rate, weight = trial.suggest_float("lr", 0.01, 0.4), 1.0
    for step in range(3):
        weight -= rate * 2 * weight
        trial.report(weight**2, step)
    return weight**2


def new_study(**options):
    return optuna.create_study(study_name="study", sampler=optuna.samplers.RandomSampler(0), **options)


def stored():
    runs = tensorboard_store.stored_runs(Path.cwd())
    assert len({run.name for run in runs}) == len(runs)
    return {run.name: run for run in runs}


def approx(points):
    return [(step, pytest.approx(value)) for step, value in points]


def test_the_study_and_each_trial_reach_a_tracker_through_a_worker(warnings):
    study, tracker = new_study(), TrackhubTracker("project", trackers=["tensorboard"])
    assert tracker.run is None
    tracker.optimize(study, descend, n_trials=4)
    runs = stored()
    assert sorted(runs) == ["study", "trial-0", "trial-1", "trial-2", "trial-3"]
    assert {run.status for run in runs.values()} == {"finished"}
    for trial in study.trials:
        run = runs[f"trial-{trial.number}"]
        assert run.params == trial.params
        assert run.series == {"intermediate_value": approx(enumerate(trial.intermediate_values.values(), 1))}
        assert run.summary == {"value": pytest.approx(trial.value), "state": "complete"}
    parent, values = runs["study"], [trial.value for trial in study.trials]
    assert parent.series["value"] == approx(enumerate(values, 1))
    assert parent.series["best_so_far/value"] == approx((n, min(values[:n])) for n in range(1, 5))
    assert parent.summary["best/value"] == pytest.approx(study.best_value)
    assert parent.summary["best_trial"] == study.best_trial.number
    assert json.loads(parent.summary["best_params"]) == study.best_params
    assert (parent.params["direction/value"], parent.params["sampler"]) == ("minimize", "RandomSampler")
    assert warnings() == []


def test_tracking_does_not_change_the_search():
    plain, tracked, heard = new_study(), new_study(), []
    plain.optimize(descend, 3)
    TrackhubTracker(trackers=[]).optimize(
        tracked, descend, 3, callbacks=[lambda _, t: heard.append(t.number)]
    )
    assert [(t.params, t.intermediate_values) for t in tracked.trials] == [
        (t.params, t.intermediate_values) for t in plain.trials
    ]
    assert heard == [0, 1, 2]


def test_pruned_and_failed_trials(warnings):
    def objective(trial):
        trial.set_user_attr("seed", 7)
        trial.set_user_attr("shape", [1, 2])
        descend(trial)
        if trial.number < 2:
            raise (optuna.TrialPruned(), ValueError("no memory"))[trial.number]
        return math.nan if trial.number == 2 else 0.5

    TrackhubTracker(trackers=INLINE).optimize(new_study(), objective, 4, catch=ValueError)
    runs = stored()
    trials = [runs[f"trial-{number}"] for number in range(4)]
    assert [(run.status, run.summary["state"]) for run in trials] == [
        ("finished", "pruned"),
        ("failed", "fail"),
        ("failed", "fail"),
        ("finished", "complete"),
    ]
    assert trials[0].summary == {"state": "pruned", "user_attrs/seed": 7}
    assert trials[1].summary["error"] == "ValueError: no memory"
    assert all("lr" in run.params and len(run.series["intermediate_value"]) == 3 for run in trials)
    assert (runs["study"].status, runs["study"].series["value"]) == ("finished", [(4, 0.5)])
    assert warnings() == []


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_an_error_that_ends_the_study(error, status):
    def objective(trial):
        if trial.suggest_int("n", 1, 1) == trial.number:
            raise error
        return 1.0

    with pytest.raises(error):
        TrackhubTracker(trackers=INLINE).optimize(new_study(), objective, 3)
    runs = stored()
    assert {name: run.status for name, run in runs.items()} == {
        "study": status,
        "trial-0": "finished",
        "trial-1": status,
    }
    assert runs["trial-1"].params == {"n": 1} and runs["study"].summary["best_trial"] == 0


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("names", [None, ["error", "size"]])
def test_several_objectives(names):
    study, pairs = new_study(directions=["minimize", "maximize"]), [(1, 1), (2, 2), (3, 1)]
    if names:
        study.set_metric_names(names)
    TrackhubTracker(trackers=[]).optimize(study, lambda trial: pairs[trial.number], 3)
    first, second = names or ["value_0", "value_1"]
    parent = trackhub.read("study")
    assert parent.summary == {"best_trials": "0, 1"}
    assert parent.params["direction"] == {first: "minimize", second: "maximize"}
    assert parent.series(second) == [(1, 1), (2, 2), (3, 1)]
    assert trackhub.read("trial-2").summary == {first: 3, second: 1, "state": "complete"}


def test_trials_in_threads_keep_their_own_runs(warnings):
    together = threading.Barrier(3, timeout=120)

    def objective(trial):
        run = run_of(trial)
        together.wait()
        run.step({"number": trial.number})
        return descend(trial)

    study = new_study()
    TrackhubTracker(trackers=INLINE).optimize(study, objective, 9, n_jobs=3)
    runs = stored()
    for trial in study.trials:
        run = runs[f"trial-{trial.number}"]
        assert (run.series["number"], run.params) == ([(1, trial.number)], trial.params)
    assert sorted(runs["study"].series["value"]) == approx((t.number + 1, t.value) for t in study.trials)
    assert runs["study"].summary["best_trial"] == study.best_trial.number
    assert warnings() == []


@pytest.mark.parametrize("plugin", [Limit(steps=3), EarlyStopping("value", mode="min", patience=2)])
def test_a_stop_ends_the_study(plugin):
    study = new_study()
    TrackhubTracker(trackers=[], plugins=[plugin]).optimize(study, lambda trial: trial.number, 50)
    assert len(study.trials) == 3
    assert trackhub.read("study").status == "finished" and "stop_reason" in trackhub.read("study").summary


def test_a_trials_run_serves_another_adapter_and_stops_alone(warnings):
    def objective(trial):
        adapter = Tracking(run_of(trial), {})
        run = adapter.begin()
        for epoch in run.epochs(3):
            run.log({"loss": math.nan if trial.number == 0 else 1.0})
            trial.report(0.5, epoch)
        adapter.close()
        return 0.5

    TrackhubTracker(trackers=[], trial_plugins=[NanGuard()]).optimize(new_study(), objective, 2)
    stopped, whole = trackhub.read("trial-0"), trackhub.read("trial-1")
    assert len(stopped.series("loss")) == 1 and "stop_reason" in stopped.summary
    assert [step for step, _ in whole.series("loss")] == [1, 2, 3]
    assert whole.series("intermediate_value") == [(1, 0.5), (2, 0.5), (3, 0.5)]
    assert len(warnings()) == 1


@pytest.mark.filterwarnings("ignore:The reported value is ignored")
def test_a_report_is_logged_at_once_and_once_and_the_trial_still_pickles():
    def objective(trial):
        trial.report(1.0, 0)
        trial.report(2.0, 0)
        public_copy(trial).report(3.0, 1)
        assert trackhub.read("trial-0").series("intermediate_value") == [(1, 1.0), (2, 3.0)]
        return 0.0

    study = new_study(storage="sqlite:///study.db")
    TrackhubTracker(trackers=[]).optimize(study, objective, 1)
    assert study.trials[0].intermediate_values == {0: 1.0, 1: 3.0}


def test_a_trial_that_takes_no_attribute_has_its_reports_logged_at_its_end(monkeypatch, warnings):
    class Slotted:
        __slots__ = ("trial",)

        def __init__(self, trial):
            self.trial = trial

        def __getattr__(self, name):
            return object.__getattribute__(self if name == "__dict__" else self.trial, name)

    study = new_study()
    optimize = study.optimize
    monkeypatch.setattr(
        study, "optimize", lambda func, *a, **k: optimize(lambda t: func(Slotted(t)), *a, **k)
    )
    TrackhubTracker(trackers=[]).optimize(study, descend, 2)
    reports = study.trials[1].intermediate_values.values()
    assert trackhub.read("trial-1").series("intermediate_value") == [*enumerate(reports, 1)]
    (warning,) = warnings()
    assert f"optuna {optuna.__version__}" in warning and "run_of()" in warning


def test_the_best_trial_can_be_run_again_outside_the_study(warnings):
    def objective(trial):
        with_run = run_of(trial)
        with_run.step({"loss": 1.0})
        return with_run.global_step

    study = new_study()
    TrackhubTracker(trackers=[]).optimize(study, objective, 1)
    assert objective(study.best_trial) == 1
    assert len(list(Path(".trackhub").glob("*/journal"))) == 2 and "left out" in warnings()[0]


def test_the_users_run_stays_open_and_takes_two_studies():
    with trackhub.start(name="mine", trackers=INLINE) as run:
        tracker = TrackhubTracker(run)
        tracker.optimize(new_study(), lambda trial: 1.0, 2)
        tracker.optimize(optuna.create_study(study_name="finer"), lambda trial: 2.0, 1)
        run.log_summary({"test/acc": 0.5})
    runs = stored()
    assert sorted(runs) == ["finer-trial-0", "mine", "trial-0", "trial-1"]
    assert (
        runs["mine"].series["value"] == [(1, 1), (2, 1), (3, 2)] and runs["mine"].summary["test/acc"] == 0.5
    )


def test_a_second_optimize_adds_to_the_run():
    study, tracker = new_study(), TrackhubTracker(trackers=INLINE)
    for _ in range(2):
        tracker.optimize(study, lambda trial: trial.number, 2)
    assert sorted(stored()) == ["study", "trial-0", "trial-1", "trial-2", "trial-3"]
    assert stored()["study"].series["value"] == [(1, 0), (2, 1), (3, 2), (4, 3)]


def test_a_study_loaded_after_a_kill_continues_its_run():
    script(
        """
        import optuna
        from trackhub.integrations.optuna import TrackhubTracker

        study = optuna.create_study(study_name="study", storage="sqlite:///study.db")
        tracker = TrackhubTracker("project", trackers={"tensorboard": {"inline": True}})
        tracker.optimize(study, lambda trial: trial.number if trial.number < 2 else os.kill(os.getpid(), 9))
        """,
        status=-9,
    )
    study = optuna.load_study(study_name="study", storage="sqlite:///study.db")
    TrackhubTracker("project", trackers=INLINE).optimize(study, lambda trial: trial.number, 2)
    parent = stored()["study"]
    assert (parent.status, parent.series["value"]) == ("finished", [(1, 0), (2, 1), (4, 3), (5, 4)])
    assert trackhub.read("trial-2").status == "killed"


def test_a_second_process_of_a_study_gets_a_run_of_its_own(warnings):
    first = """
        import optuna
        from trackhub.integrations.optuna import TrackhubTracker

        study = optuna.create_study(study_name="study", storage="sqlite:///study.db")
        TrackhubTracker(trackers=[]).optimize(study, lambda trial: print(flush=True) or input(), 1)
    """
    with running(first):
        study = optuna.load_study(study_name="study", storage="sqlite:///study.db")
        saved, tracker = study.user_attrs["trackhub"], TrackhubTracker(trackers=[])
        tracker.optimize(study, lambda trial: 1.0, 1)
    assert tracker.run.id != saved["run"]["id"] and tracker.run.group == saved["run"]["group"] == "study"
    assert trackhub.read(tracker.run.id).series("value") == [(2, 1.0)]
    assert study.user_attrs["trackhub"] == saved and warnings() == []


def test_a_damaged_attribute_costs_a_warning(warnings):
    study = new_study()
    study.set_user_attr("trackhub", "?")
    TrackhubTracker(trackers=[]).optimize(study, descend, 1)
    assert trackhub.read("study").id == study.user_attrs["trackhub"]["run"]["id"] and len(warnings()) == 1


@pytest.mark.parametrize(("broken", "logged"), [("plain", 2), ("_TrialLog", 2), ("_saved_state", None)])
def test_the_adapters_own_faults_cost_a_warning_and_the_search_goes_on(broken, logged, monkeypatch, warnings):
    break_(monkeypatch, adapter_module, broken)
    study, tracker = new_study(), TrackhubTracker(trackers=[])
    tracker.optimize(study, descend, 2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 2
    assert logged == (tracker.run and len(trackhub.read(tracker.run.id).series("value")))
    assert ["ZeroDivisionError" in warning for warning in warnings()] == [True]
    if logged:
        check_what_passes_the_guard(
            lambda **options: TrackhubTracker(trackers=[], **options).optimize(new_study(), descend, 1)
        )


def test_an_unsupported_release_costs_one_warning(monkeypatch, warnings):
    check_version_warning(monkeypatch, warnings, optuna, TrackhubTracker)


def test_an_adapter_from_yaml_searches():
    tracker = from_yaml(TrackhubTracker)
    tracker.optimize(new_study(), lambda trial: 1.0, 1)
    assert (tracker.run.project, tracker.run.tags, trackhub.read("trial-0").status) == (
        "yaml",
        ("a",),
        "finished",
    )


def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    run_page("optuna.md", study=new_study(), objective=descend)
    assert len(stored()["study"].series["value"]) == 10


def test_the_example(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(EXAMPLE)
    runs = stored()
    study = optuna.load_study(study_name="iris-sgd", storage="sqlite:///optuna.db")
    assert len(runs) == 9 and runs["iris-sgd"].summary["best/value"] == pytest.approx(study.best_value)
    assert [step for step, _ in runs["trial-0"].series["train/acc"]] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "expected"), [("optuna-fresh", [1]), ("optuna-trained", [3]), ("2/optuna-trained", [2])]
)
def test_a_released_pickle_trains(name, expected):
    adapter = load(name)
    adapter.optimize(new_study(), descend, 1)
    trial = trackhub.read("trial-0" if name.endswith("fresh") else "study-trial-0")
    assert len(trial.series("intermediate_value")) == 3
    assert finished_steps(name, adapter, "value") == expected


def test_a_pickled_study_of_format_1_continues_its_run():
    tracker = TrackhubTracker(trackers=[])
    tracker.optimize(load("optuna-study"), descend, 1)
    assert tracker.run.id.encode() in pickled("optuna-study")
    assert [step for step, _ in trackhub.read(tracker.run.id).series("value")] == [3]


def test_a_pickled_trial_of_format_1_reports_to_its_run():
    trial = load("optuna-trial")
    with trackhub.start(id="4d901b223dc8", trackers=[]) as owner:
        trial.report(2.0, 1)
        run_of(trial).log({"loss": 0.5}, step=2)
    recorded = trackhub.read(owner.id)
    assert (recorded.series("intermediate_value"), recorded.series("loss")) == ([(2, 2.0)], [(2, 0.5)])


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        Path("saved").mkdir(exist_ok=True)
        file = Path("saved/study.pickle")
        study = pickle.loads(file.read_bytes()) if file.exists() else new_study()
        save = [lambda *_: file.write_bytes(pickle.dumps(study))]
        TrackhubTracker(**arguments).optimize(study, lambda _: 1.0, 12 - len(study.trials), callbacks=save)

    check_which_run(job, "value")


def test_a_copy_of_a_study_under_another_name_is_a_fork():
    storage = optuna.storages.InMemoryStorage()
    (first := TrackhubTracker(trackers=[])).optimize(new_study(storage=storage), descend, 2)
    optuna.copy_study(from_study_name="study", from_storage=storage, to_storage=storage, to_study_name="copy")
    for _ in range(2):
        copy = optuna.load_study(study_name="copy", storage=storage)
        TrackhubTracker(trackers=[]).optimize(copy, descend, 1)
    fork = trackhub.read("copy")
    assert (fork.forked_from, len(fork.series("value"))) == ((first.run.id, 2), 4)
    assert len(trackhub.read("study").series("value")) == 2
