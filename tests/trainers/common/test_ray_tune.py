"""Real Ray Tune experiments: a run for each, and a child run per trial."""

from ray_cluster import local_ray

# isort: split
import json
import os
import pickle
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import tensorboard_store
from any_adapter import break_, check_version_warning, from_yaml
from internals import hide
from pages import run_page
from pickles import load, pickled, public_copy, users_run
from ray import tune
from scripts import python

import trackhub
from trackhub.callbacks import Limit
from trackhub.integrations.ray import TrackhubCallback, _reports

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_ray_tune.py"
INLINE = {"tensorboard": {"inline": True}}

# The workers cannot import a test module.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def cluster():
    with local_ray(cpus=1):
        yield


@pytest.fixture(autouse=True)
def _own_signal_handlers():
    """Tune leaves its handlers in place."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def descend(config):
    """Gradient descent on a parabola, with a checkpoint at every second step."""
    done, weight = 0, 1.0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done, weight = json.loads(Path(folder, "state.json").read_bytes())
    for step in range(done + 1, config.get("steps", 4) + 1):
        if step == config.get("fails_at") and not done:
            raise ValueError("diverged")
        weight -= config["lr"] * 2 * weight
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text(json.dumps([step, weight]), encoding="utf-8")
            tune.report(
                {"val": {"loss": weight**2}, "resumed_at": done, "sizes": [1, 2]},
                checkpoint=None if step % 2 else tune.Checkpoint.from_directory(folder),
            )


def tuner_of(space, *callbacks, trainable=descend, tuning=None, **options):
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(reuse_actors=True, **tuning or {}),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(Path.cwd() / "results"),
            callbacks=list(callbacks),
            verbose=0,
            **options,
        ),
    )


def stored():
    """The experiment's run, and the trials' in their order."""
    runs = sorted(tensorboard_store.stored_runs(Path.cwd()), key=lambda run: run.name)
    *trials, parent = runs
    return parent, trials


def only_trial():
    (trial,) = (run for run in map(trackhub.read, Path(".trackhub").glob("*/")) if run.name != "sweep")
    return trial


class Interrupter(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        if (result["training_iteration"], result["resumed_at"]) == (3, 0):
            os.kill(os.getpid(), signal.SIGINT)


def test_a_run_per_trial_through_a_worker(cluster, warnings):
    callback = TrackhubCallback("project", trackers=["tensorboard"], metric="val/loss", mode="min")
    space = {"lr": tune.grid_search([0.1, 0.25, 0.01])}
    results = tuner_of(space, callback).fit()
    parent, trials = stored()
    for run, result in zip(trials, results, strict=True):
        history = result.metrics_dataframe
        assert (run.status, run.params, sorted(run.series)) == (
            "finished",
            result.config,
            ["resumed_at", "val/loss"],
        )
        assert run.series["val/loss"] == [
            (step, pytest.approx(loss))
            for step, loss in zip(history["training_iteration"], history["val/loss"], strict=True)
        ]
        assert Path(result.checkpoint.path, "state.json").read_bytes() in run.files["state.json"]
        assert run.summary["best_step/val/loss"] == 4
    assert (parent.name, parent.status, len(parent.series["val/loss"])) == ("sweep", "finished", 3)
    assert parent.summary == {"best/val/loss": 0.5**8, "best_trial": trials[1].name}
    assert callback.run.id == parent.id and warnings() == []


def test_a_retried_trial_keeps_its_run_and_a_lost_one_fails(cluster, warnings):
    space = {"lr": 0.1, "fails_at": tune.grid_search([4, 1])}
    callback = TrackhubCallback(trackers=INLINE, checkpoints=False)
    tuner_of(space, callback, failure_config=tune.FailureConfig(max_failures=1)).fit()
    parent, (retried, lost) = stored()
    assert (parent.status, retried.status, lost.status) == ("finished", "finished", "failed")
    assert trackhub.read(retried.id).series("resumed_at") == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert lost.summary == {"error": "ValueError: diverged"} and retried.files == {}
    assert warnings() == []


def test_a_trials_stop_ends_it_and_the_experiments_stop_ends_an_endless_search(cluster):
    with trackhub.start(name="sweep", trackers=INLINE, plugins=[Limit(steps=2)]) as run:
        callback = TrackhubCallback(run, trial_plugins=[Limit(steps=2)])
        tuning = {"num_samples": -1, "max_concurrent_trials": 1}
        tuner_of({"lr": 0.1, "steps": 10**6}, callback, tuning=tuning).fit()
        assert trackhub.read(run.id).status == "running"
    parent, trials = stored()
    assert "stop_reason" in parent.summary
    assert [(run.status, len(run.series["val/loss"])) for run in trials] == [("finished", 3)] * 2


def test_outside_the_main_thread_the_experiments_stop_cuts_trials_short(cluster):
    callback = TrackhubCallback(trackers=INLINE, checkpoints=False, plugins=[Limit(steps=1)])
    space = {"lr": 0.1, "steps": tune.grid_search([2, 10**6])}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tuner_of(space, callback, tuning={"max_concurrent_trials": 1}).fit).result()
    assert [(run.status, len(run.series["val/loss"])) for run in stored()[1]] == [
        ("finished", 2),
        ("finished", 1),
    ]


@pytest.mark.parametrize("whose", ["own", "the user's"])
def test_a_restored_experiment_continues_its_runs(cluster, whose, warnings):
    run = None if whose == "own" else trackhub.start(name="sweep", trackers=INLINE)
    callback = TrackhubCallback(run) if run else TrackhubCallback(trackers=INLINE)
    tuner_of({"lr": 0.1}, callback, Interrupter()).fit()
    if run:
        run.finish("killed")
    parent, (trial,) = stored()
    assert (parent.status, trial.status) == ("killed", "killed")

    shutil.copytree("results/sweep", "results/job-2")
    tune.Tuner.restore(str(Path.cwd() / "results/job-2"), descend).fit()
    again, (trial,) = stored()
    assert (again.id, again.status, trial.status) == (parent.id, "finished", "finished")
    assert trackhub.read(trial.id).series("resumed_at") == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert warnings() == []


def test_an_error_in_the_driver_fails_the_runs(cluster):
    with pytest.raises(tune.TuneError, match="absent"):
        tuner_of(
            {"lr": 0.1}, TrackhubCallback(trackers=INLINE), tuning={"metric": "absent", "mode": "min"}
        ).fit()
    parent, (trial,) = stored()
    assert (parent.status, trial.status) == ("failed", "failed")


def test_population_based_training_keeps_each_trials_past(cluster, warnings):
    class Climber(tune.Trainable):
        def setup(self, config):
            self.height = 0

        def step(self):
            self.height += self.config["lr"]
            return {"height": self.height}

        def save_checkpoint(self, folder):
            return {"height": self.height}

        def load_checkpoint(self, state):
            self.height = state["height"]

        def reset_config(self, config):
            self.height = 0
            return True

    class Counter(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            heard.setdefault(str(trial), []).append(result["height"])

    heard = {}
    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration", "height", "max", 2, hyperparam_mutations={"lr": [1, 2, 8]}, synch=True
    )
    callbacks = TrackhubCallback(trackers=INLINE, checkpoints=False), Counter()
    options = {"trainable": Climber, "tuning": {"scheduler": scheduler}, "stop": {"training_iteration": 5}}
    results = tuner_of({"lr": tune.grid_search([1, 8])}, *callbacks, **options).fit()
    assert scheduler._num_perturbations
    for run, result in zip(stored()[1], results, strict=True):
        recorded = trackhub.read(run.id)
        assert recorded.series("height") == list(enumerate(heard[run.name], 1))
        assert (recorded.status, recorded.params) == ("finished", result.config)
    assert warnings() == []


def test_the_results_survive_the_loss_of_the_trials_internals(cluster, monkeypatch, warnings):
    internals = ("latest_checkpoint_result", "stopping_criterion", "run_metadata", "pickled_error_file")
    for internal in internals:
        hide(monkeypatch, tune.experiment.Trial, internal)
    callback = TrackhubCallback(trackers=[], trial_plugins=[Limit(steps=1)])
    tuner_of({"lr": 0.1, "fails_at": 3}, callback).fit()
    trial = only_trial()
    assert (trial.status, len(trial.series("val/loss")), trial.artifacts[0].slot) == ("failed", 2, "last")
    for internal, warning in zip(internals, warnings(), strict=True):
        assert internal in warning and f"ray {ray.__version__}" in warning


def test_the_adapters_own_faults_cost_a_warning(cluster, monkeypatch, warnings):
    break_(monkeypatch, _reports, "log_checkpoint")
    tuner_of({"lr": 0.1}, from_yaml(TrackhubCallback)).fit()
    trial = only_trial()
    assert (trial.project, trial.status, len(trial.series("val/loss"))) == ("yaml", "finished", 4)
    assert ["ZeroDivisionError" in warning for warning in warnings()] == [True]


def test_an_unsupported_release_costs_one_warning(monkeypatch, warnings):
    check_version_warning(monkeypatch, warnings, ray, TrackhubCallback)


def test_a_callback_restored_without_its_journal_keeps_the_users_project(cluster):
    with trackhub.start("mine", group="group", tags=["a"], trackers=[]) as run:
        saved = pickle.dumps(TrackhubCallback(run))
    shutil.rmtree(".trackhub")
    tuner_of({"lr": 0.1, "steps": 1}, callback := pickle.loads(saved)).fit()
    again = callback.run
    assert (again.id, again.project, again.group, again.tags) == (run.id, "mine", "group", ("a",))


def test_the_page(cluster, monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    config = run_page("ray.md", containing="TrackhubCallback")["config"]
    tuner_of({"lr": 0.25, "steps": 1}, *config.callbacks).fit()
    parent, (trial,) = stored()
    assert parent.summary == {"best/val/loss": 0.25, "best_trial": trial.name}


def test_the_example(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(EXAMPLE)
    runs = tensorboard_store.stored_runs(Path.cwd())
    trials = {run.params["lr"]: run for run in runs if run.params}
    (parent,) = (run for run in runs if not run.params)
    assert [len(run.series["train/loss"]) for run in trials.values()] == [5, 5]
    assert parent.summary["best_trial"] == trials[0.1].name


@pytest.mark.parametrize("when", ["fresh", "trained", "restored", "users-run"])
def test_a_released_pickle_tunes(cluster, when):
    callback = public_copy(load("2/ray-tune-fresh" if when == "fresh" else f"ray-tune-{when}"))
    if when == "users-run":
        users_run().finish("killed")
    elif when == "trained":
        # As Tuner.restore() does, since the callback's own pickle holds no run.
        callback.set_state(load("ray-tune-callback-states")[0])
    tuner_of({"lr": 0.1, "steps": 2}, callback).fit()
    runs = {each.name: each for each in map(trackhub.read, Path(".trackhub").glob("*/"))}
    parent = runs.pop(callback.run.name)
    [trial] = runs.values()
    assert (parent.project, parent.status, trial.status) == ("project", "finished", "finished")
    assert [step for step, _ in trial.series("val/loss")] == [1, 2]
    assert (parent.id.encode() in pickled("ray-tune-callback-states")) == (when in ("trained", "restored"))
    assert (parent.id == "users") == (when == "users-run")
