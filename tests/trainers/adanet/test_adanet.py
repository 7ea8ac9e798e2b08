"""Real AdaNet, and a parameter-server cluster on its TensorFlow."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import adanet
import estimator_parts
import pytest
import tensorflow as tf
from dvclive_store import stored_runs
from estimator_parts import Losses, Raise, cluster, data, steps, tf_config
from scripts import python

import trackhub
from trackhub.callbacks import Limit, NanGuard
from trackhub.integrations.estimator import TrackhubHook
from trackhub.integrations.estimator._adanet import Search
from trackhub.testing import Recorder

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_adanet.py"


class Linear(adanet.subnetwork.Builder):
    name = None

    def __init__(self, name, lr):
        self.name, self.lr = name, lr

    def build_subnetwork(
        self, features, logits_dimension, training, iteration_step, summary, previous_ensemble=None
    ):
        logits = features["x"] @ tf.compat.v1.get_variable("weights", initializer=tf.zeros((2, 1)))
        return adanet.Subnetwork(last_layer=features["x"], logits=logits, complexity=1.0)

    def build_subnetwork_train_op(
        self, subnetwork, loss, var_list, labels, iteration_step, summary, previous_ensemble
    ):
        return tf.compat.v1.train.GradientDescentOptimizer(self.lr).minimize(loss, var_list=var_list)


def named_data():
    return data().map(lambda inputs, targets: ({"x": inputs}, targets))


def search(model_dir="model", **config):
    return adanet.Estimator(
        head=tf.estimator.RegressionHead(),
        subnetwork_generator=adanet.subnetwork.SimpleGenerator([Linear("slow", 0.01), Linear("fast", 0.1)]),
        max_iteration_steps=4,
        config=tf.estimator.RunConfig(model_dir=model_dir, save_summary_steps=1, **config),
    )


def own(**arguments):
    return TrackhubHook("project", **{"trackers": [], **arguments})


def adanets_own_losses(folder):
    files = Path("model", folder).glob("events.*")
    events = (event for file in files for event in tf.compat.v1.train.summary_iterator(str(file)))
    values = [(event.step, each) for event in events for each in event.summary.value if each.tag == "loss"]
    return [float(tf.make_ndarray(each.tensor)) for _, each in sorted(values, key=lambda pair: pair[0])]


def test_iterations_are_one_run_with_a_series_for_each_candidate(warnings):
    recorder, losses, estimator = Recorder(), Losses(), search()
    hook = own(trackers={"dvclive": {"inline": True}}, plugins=[recorder, NanGuard()])
    hook.train(estimator, named_data, max_steps=8, hooks=[losses])
    assert recorder.hooks.count("on_train_start") == recorder.hooks.count("on_train_end") == 1
    assert "_create_iteration" not in vars(estimator)
    results = hook.evaluate(estimator, named_data, steps=1)

    [stored] = stored_runs(".")
    assert stored.status == "finished" and stored.params["adanet/max_iteration_steps"] == 4
    assert stored.series["train/loss"] == list(enumerate(losses.values, 1))
    assert stored.series["adanet/iteration"] == list(enumerate([0] * 4 + [1] * 4, 1))
    assert stored.series["val/loss"] == [(8, results["loss"])]
    assert stored.summary["adanet/architecture"] == "fast | fast"
    for iteration in range(2):
        for name in f"t{iteration}_slow", f"t{iteration}_fast":
            ensemble = f"{name}_grow_complexity_regularized"
            for ours, theirs in (
                (f"subnetwork/{name}",) * 2,
                (f"candidate/{ensemble}", f"ensemble/{ensemble}"),
            ):
                expected = list(enumerate(adanets_own_losses(theirs)[:4], 4 * iteration + 1))
                assert stored.series[f"{ours}/loss"][:4] == expected

    winner = stored.series["candidate/t0_fast_grow_complexity_regularized/loss"]
    assert [step for step, _ in winner] == list(range(1, 9))

    [model] = trackhub.read(stored.id).artifacts
    shutil.copytree(model.path, "restored")
    assert search("restored").evaluate(named_data, steps=1)["loss"] == results["loss"]
    assert warnings() == []


def test_a_failure_and_a_stop_at_an_iterations_end_are_resumed_without_a_gap(warnings):
    failing, stopping, last = own(), own(plugins=[Limit(steps=4)]), own()
    with pytest.raises(RuntimeError):
        crash = Raise(RuntimeError(), after=3)
        failing.train(search(save_checkpoints_steps=2), named_data, max_steps=6, hooks=[crash])
    assert trackhub.read(failing.run.id).status == "failed"

    stopping.train(search(), named_data, max_steps=6)
    run = trackhub.read(failing.run.id)
    assert (steps(run), run.summary["stop_reason"]) == ([1, 2, 3, 4], "reached the limit of 4 steps")

    last.train(search(), named_data, max_steps=6)
    run = trackhub.read(failing.run.id)
    assert (run.status, steps(run)) == ("finished", [1, 2, 3, 4, 5, 6])
    assert warnings() == []


class Overflowing(Linear):
    """Its logits are finite, and their squared error is not."""

    def build_subnetwork(
        self, features, logits_dimension, training, iteration_step, summary, previous_ensemble=None
    ):
        built = super().build_subnetwork(features, logits_dimension, training, iteration_step, summary)
        return built._replace(logits=built.logits + 1e30)


def test_nan_guard_lets_the_search_outlive_a_candidate(warnings):
    estimator = adanet.Estimator(
        head=tf.estimator.RegressionHead(),
        subnetwork_generator=adanet.subnetwork.SimpleGenerator(
            [Linear("fast", 0.1), Overflowing("wild", 0.0)]
        ),
        max_iteration_steps=4,
        model_dir="model",
    )
    hook = own(plugins=[NanGuard()])
    hook.train(estimator, named_data, max_steps=3)
    run = trackhub.read(hook.run.id)
    assert run.series("subnetwork/t0_wild/loss")[0] == (1, math.inf)
    assert (steps(run), warnings()) == ([1, 2, 3], [])


def test_only_the_chief_records_and_every_worker_is_guarded(monkeypatch):
    jobs = cluster(chief=1, worker=1, ps=1)
    servers = [tf.distribute.Server(tf.train.ClusterSpec(jobs), job, 0) for job in jobs]

    def train(job, guard, **params):
        monkeypatch.setenv("TF_CONFIG", tf_config(jobs, job))
        estimator = estimator_parts.estimator(**params)
        hook = own(trackers={"dvclive": {"inline": True}}, plugins=[guard, recorder := Recorder()])
        hook.train(estimator, data, max_steps=20)
        return hook.run.rank, [step for step, _ in recorder.series("train/loss")]

    def files():
        folders = Path(".trackhub"), Path("dvclive"), Path("model")
        return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}

    assert train("chief", Limit(steps=2)) == (0, [1, 2])
    tf.compat.v1.summary.FileWriterCache.clear()
    before = files()
    assert train("worker", Limit(steps=4)) == (1, [3, 4])
    assert train("worker", NanGuard(), breaks_at=6, broken_loss=math.inf) == (1, [5, 6])
    assert files() == before and len(stored_runs(".")) == 1
    del servers


def test_the_example(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "dvclive")
    python(EXAMPLE)
    [stored] = stored_runs(".")
    assert stored.status == "finished" and "architecture-0.json" in stored.files
    assert [step for step, _ in stored.series["train/loss"]] == list(range(1, 21))
    assert [step for step, _ in stored.series["subnetwork/t1_dnn/loss"]] == list(range(11, 21))


class Hiding:
    """An estimator as the adapter would see it without these internals. AdaNet itself still has them."""

    def __init__(self, estimator, *hidden):
        self._estimator, self._hidden = estimator, hidden

    __class__ = adanet.Estimator

    def __getattr__(self, name):
        if name in self._hidden:
            raise AttributeError(name)
        return getattr(self._estimator, name)


def test_each_missing_internal_costs_one_warning(warnings):
    hidden = "_iteration_builder", "_max_iterations", "_force_grow", "_create_iteration", "_iteration_ended"
    hook = own(plugins=[Limit(steps=2)])
    hook.train(Hiding(search(), *hidden), named_data, max_steps=3)
    run = trackhub.read(hook.run.id)
    assert (run.status, run.series_names, steps(run)) == ("finished", ("train/loss",), [1, 2])
    for name, warning in zip(hidden, warnings(), strict=True):
        assert name in warning and "adanet 0.9.0" in warning


@pytest.mark.parametrize("missing", ["number", "train_manager", "subnetwork_specs", "candidates"])
def test_an_iteration_that_lacks_a_part_costs_one_warning(missing, warnings):
    """A stand-in, since AdaNet itself cannot train without them."""
    iteration = SimpleNamespace(
        number=0, train_manager=SimpleNamespace(should_train=bool), subnetwork_specs=[], candidates=[]
    )
    delattr(iteration, missing)
    estimator = SimpleNamespace(_create_iteration=lambda mode: iteration)
    watcher = Search(estimator)
    with watcher.watched():
        assert estimator._create_iteration("train") is estimator._create_iteration("train") is iteration
        assert watcher.losses() == {}
    [warning] = warnings()
    assert missing in warning and "adanet 0.9.0" in warning
