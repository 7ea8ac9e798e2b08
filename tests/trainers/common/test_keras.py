"""Keras on PyTorch, and the example on JAX."""

import math
import os
import threading
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import jsonargparse
import keras
import numpy
import pytest
import tensorboard_store
import torch
from internals import hide
from keras.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint, ReduceLROnPlateau
from pages import run_page
from pickles import finished_steps, load
from scripts import python, script
from state_files import saved_by
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard
from trackhub.integrations.keras import TrackhubCallback
from trackhub.integrations.keras._checkpoints import Savers
from trackhub.testing import Recorder

X = numpy.random.default_rng(0).normal(size=(10, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


@pytest.fixture(autouse=True)
def _no_unexpected_warning(caplog):
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.name == "trackhub"] == []


def own(**arguments):
    return TrackhubCallback("project", **{"trackers": [], "every": 1, **arguments})


def compiled(accumulate=None, **options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.0625, gradient_accumulation_steps=accumulate)
    model.compile(optimizer, "mse", **{"metrics": ["mae"], **options})
    return model


def fit(callback, *others, model=None, **options):
    """Five batches an epoch."""
    options = {"x": X, "y": Y, "batch_size": 2, "epochs": 3, "validation_data": (X[:2], Y[:2])} | options
    (model or compiled()).fit(callbacks=[callback, *others], verbose=0, **options)
    return trackhub.read(callback.run.id)


def steps_of(recorded, name="running/loss"):
    return [step for step, _ in recorded.series(name)]


class Scores(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["score"] = (0.5, 0.9, 0.7, 0.6, 0.4)[epoch]


class Crash(keras.callbacks.Callback):
    def __init__(self, epoch, batch):
        super().__init__()
        self.at = epoch, batch

    def on_epoch_begin(self, epoch, logs):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs):
        if (self.epoch, batch) == self.at:
            raise MemoryError


def crashed(*others, at=(2, 3), **options):
    callback = own()
    with pytest.raises(MemoryError):
        fit(callback, *others, Crash(*at), **options)
    callback.run.finish("failed")  # As the end of the script would.
    return callback.run.id


def test_a_tracker_gets_the_history_the_model_and_the_evaluation():
    callback, model, shown = own(trackers={"tensorboard": {"inline": True}}, every=4), compiled(), []
    watcher = LambdaCallback(on_train_batch_end=lambda batch, logs: shown.append(logs["loss"]))
    best = ModelCheckpoint("saved/best.keras", monitor="score", mode="max", save_best_only=True)
    fit(callback, watcher, Scores(), best, model=model)
    history = model.history.history
    scores = model.evaluate(X, Y, callbacks=[callback], verbose=0, return_dict=True)

    [stored] = tensorboard_store.stored_runs(Path())
    assert (stored.id, stored.status) == (callback.run.id, "finished")
    for name, key in (
        ("train/loss", "loss"),
        ("train/mae", "mae"),
        ("val/loss", "val_loss"),
        ("val/mae", "val_mae"),
    ):
        assert stored.series.pop(name) == list(zip((5, 10, 15), history[key], strict=True))
    assert stored.series.pop("running/loss") == [(step, shown[step - 1]) for step in (4, 8, 12)]
    assert stored.series.pop("lr") == [(5, 0.0625), (10, 0.0625), (15, 0.0625)]
    assert stored.series.keys() == {"running/mae", "epoch", "score"}
    assert stored.summary == pytest.approx(
        {"test/loss": scores["loss"], "test/mae": scores["mae"], "best/score": 0.9, "best_step/score": 10}
    )
    assert (stored.params["trainer/optimizer/name"], stored.params["trainer/parameters"]) == ("SGD", 4)
    assert Path("saved/best.keras").read_bytes() in stored.files["best.keras"]


def test_the_lifecycle_is_whole_and_in_the_training_thread():
    class Threads:
        @trackhub.hookimpl
        def on_train_batch_end(self):
            threads.add(threading.current_thread())

    recorder, model, threads = Recorder(), compiled(), set()
    callback = own(plugins=[recorder, Threads()], every=50)
    fit(callback, model=model, epochs=2)
    epoch = ["on_train_epoch_start", *["on_train_batch_end"] * 5, "on_fit_epoch_end"]
    before = ["on_open", "on_pretrain_routine_start", "on_pretrain_routine_end", "on_train_start"]
    after = ["on_train_end", "on_run_end", "on_flush", "on_close"]
    assert [hook for hook in recorder.hooks if hook not in ("on_scalars", "on_params")] == [
        *before, *epoch, *epoch, *after
    ]  # fmt: skip
    assert threads == {threading.current_thread()} and callback.run.extras["model"] is model


def test_batches_that_keras_reports_out_of_order_keep_their_steps():
    class Late(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs):
            if batch == 1:
                assert last_is_done.wait(60), "Keras waited for the callbacks"
            if batch == 4:
                last_is_done.set()
            shown[batch + 1] = logs["loss"]

    last_is_done, shown = threading.Event(), {}
    assert fit(own(), Late(), epochs=1).series("running/loss") == sorted(shown.items())


def of_unknown_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    return {"x": torch.utils.data.DataLoader(Stream(), batch_size=2), "y": None, "shuffle": False}


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    ("options", "data", "steps", "epoch_ends"),
    [
        ({"accumulate": 2}, dict, [1, 2, 3, 4, 5, 6, 7], [2, 5, 7]),
        ({"steps_per_execution": 3}, dict, [3, 5, 8, 10, 13, 15], [5, 10, 15]),
        ({"steps_per_execution": 3}, of_unknown_length, [3, 5, 8, 10, 13, 15], [5, 10, 15]),
        ({"steps_per_execution": 3, "accumulate": 2}, dict, [1, 2, 4, 5, 6, 7], [2, 5, 7]),
    ],
)
def test_steps_are_the_optimizers(options, data, steps, epoch_ends):
    model = compiled(**options)
    recorded = fit(own(), model=model, **data())
    assert (steps_of(recorded), steps_of(recorded, "train/loss")) == (steps, epoch_ends)
    assert int(model.optimizer.iterations) == steps[-1]


def test_the_rate_is_the_one_that_the_epoch_used():
    halving = ReduceLROnPlateau("score", factor=0.5, patience=0, mode="max")
    rates = fit(own(), Scores(), halving, epochs=4).series("lr")
    assert rates == [(5, 0.0625), (10, 0.0625), (15, 0.0625), (20, 0.03125)]


def test_a_metric_with_a_value_per_class_is_a_series_per_class():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", keras.losses.CategoricalCrossentropy(), metrics=[keras.metrics.F1Score()])
    recorded = fit(own(), model=model, y=numpy.hstack([Y > 0, Y <= 0]) * 1.0, validation_data=None, epochs=1)
    assert recorded.series("train/f1_score/1") == [(5, model.history.history["f1_score"][0][1])]
    assert recorded.params["trainer"]["loss"] == "categorical_crossentropy"


def test_checkpoints_follow_their_monitor_or_else_only_the_last_is_kept():
    each_epoch = ModelCheckpoint("a/{epoch}/{loss:.2f}.weights.h5", "val_mae", save_weights_only=True)
    by_batch = ModelCheckpoint("b/{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=7)
    model = compiled()
    recorded = fit(own(), each_epoch, by_batch, model=model, validation_freq=[1, 2])
    best = 1 + numpy.argmin(model.history.history["val_mae"])
    assert {(each.name, each.slot): each.step for each in recorded.artifacts} == {
        ("checkpoint-val-mae-min", "best"): 5 * best, ("checkpoint-val-mae-min", "last"): 15,
        ("checkpoint", "last"): 14,
    }  # fmt: skip
    assert fit(own(checkpoints=False), by_batch, epochs=2).artifacts == ()


@pytest.mark.parametrize(
    ("callback", "last_step"), [(Limit(steps=7), 7), (EarlyStopping("score", mode="max", patience=1), 15)]
)
def test_a_stop_request_ends_training_at_once(callback, last_step):
    model = compiled()
    recorded = fit(own(plugins=[callback]), Scores(), model=model, epochs=5)
    assert int(model.optimizer.iterations) == steps_of(recorded, "val/loss")[-1] == last_step
    assert recorded.status == "finished" and "stop_reason" in recorded.summary


def test_the_nan_guard_sees_the_running_loss(caplog):
    model = compiled()
    fit(own(plugins=[NanGuard()], every=2), model=model, y=Y * math.nan)
    assert int(model.optimizer.iterations) == 2
    caplog.clear()


def test_a_stop_from_a_later_keras_callback_starts_no_further_epoch():
    callback = own()
    stopping = LambdaCallback(on_epoch_end=lambda epoch, logs: callback.run.request_stop())
    assert steps_of(fit(callback, stopping)) == [1, 2, 3, 4, 5]


def test_a_backup_continues_the_run_and_the_next_fit_starts_another():
    first = crashed(BackupAndRestore("backup"))
    model = compiled()
    recorded = fit(own(), BackupAndRestore("backup"), model=model)
    assert (recorded.id, recorded.status, steps_of(recorded)) == (first, "finished", list(range(1, 16)))
    assert recorded.series("train/loss")[2:] == [(15, model.history.history["loss"][0])]
    assert recorded.series("epoch") == [(5, 0), (10, 1), (15, 2)]
    assert fit(own(), BackupAndRestore("backup"), epochs=1).id != first


def test_a_backup_from_the_middle_of_an_epoch_repeats_that_epoch():
    first, model = crashed(BackupAndRestore("backup", save_freq=6)), compiled()
    recorded = fit(own(), BackupAndRestore("backup", save_freq=6), model=model)
    assert (recorded.id, steps_of(recorded)) == (first, list(range(1, 18)))
    assert recorded.series("epoch") == [(5, 0), (10, 1), (17, 2)] and int(model.optimizer.iterations) == 17


@pytest.mark.parametrize("with_optimizer", [True, False])
@pytest.mark.parametrize("epoch", [1, 2])
def test_an_initial_epoch_continues_the_run_of_the_checkpoints(epoch, with_optimizer):
    first = crashed(ModelCheckpoint("saved/{epoch}.keras"))
    model = keras.saving.load_model(f"saved/{epoch}.keras")
    if not with_optimizer:
        model.compile("sgd", "mse")
    recorded = fit(own(), ModelCheckpoint("saved/{epoch}.keras"), model=model, initial_epoch=epoch)
    assert (recorded.id, steps_of(recorded)) == (first, list(range(1, 16)))
    assert recorded.series("epoch") == [(5, 0), (10, 1), (15, 2)]


def test_a_loaded_model_that_is_trained_from_epoch_0_is_a_new_run():
    first = fit(own(), ModelCheckpoint("last.keras"), epochs=1)
    second = fit(own(), ModelCheckpoint("last.keras"), model=keras.saving.load_model("last.keras"), epochs=1)
    assert second.id != first.id and steps_of(second) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("initial_epoch", [0, 1, 2])
def test_a_second_fit_goes_on_and_can_be_resumed(initial_epoch):
    callback, model = own(), compiled()
    fit(callback, ModelCheckpoint("last.keras"), model=model, epochs=2)
    model.compile("sgd", "mse")
    fit(
        callback,
        ModelCheckpoint("last.keras"),
        model=model,
        initial_epoch=initial_epoch,
        epochs=initial_epoch + 1,
    )
    recorded = fit(
        own(), ModelCheckpoint("last.keras"), model=keras.saving.load_model("last.keras"),
        initial_epoch=initial_epoch + 1, epochs=initial_epoch + 2,
    )  # fmt: skip
    assert (recorded.id, steps_of(recorded)) == (callback.run.id, list(range(1, 21)))
    assert recorded.series("epoch") == [(5, 0), (10, 1), (15, 2), (20, 3)]


def test_the_users_run_stays_open_and_an_evaluation_after_an_error_is_no_validation():
    with trackhub.start("project", trackers=[]) as run:
        callback, model = TrackhubCallback(run), compiled()
        with pytest.raises(MemoryError):
            fit(callback, Crash(1, 0), model=model)
        loss, _ = model.evaluate(X, Y, callbacks=[callback], verbose=0)
        run.step({"train/loss": 0.0})
    recorded = trackhub.read(run.id)
    assert (recorded.status, recorded.summary["test/loss"]) == ("finished", loss)
    assert steps_of(recorded, "train/loss") == [5, 6]


def test_on_jax_the_status_follows_the_ending_and_a_backup_resumes(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    source = """
        import keras, numpy
        from trackhub.integrations.keras import TrackhubCallback

        def fail(epoch, logs):
            if epoch == int(sys.argv[1]):
                raise {"1": MemoryError, "2": KeyboardInterrupt}[sys.argv[1]]

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=2)
        callbacks = [
            TrackhubCallback(name="job", trackers=[], every=1), keras.callbacks.BackupAndRestore("backup"),
            keras.callbacks.LambdaCallback(on_epoch_begin=fail),
        ]
        model.fit(numpy.ones((3, 1)), numpy.ones(3), batch_size=1, epochs=3, callbacks=callbacks, verbose=0)
    """
    for epoch, status, steps in (1, "failed", [2, 3]), (2, "killed", [2, 3, 5, 6]):
        assert script(source, epoch, status=None).returncode
        assert (trackhub.read("job").status, steps_of(trackhub.read("job"))) == (status, steps)


def test_the_example_reaches_a_tracker_through_its_worker_on_jax(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(Path(__file__).parents[3] / "examples/trainers/train_keras.py")
    [stored] = tensorboard_store.stored_runs(Path())
    assert (
        stored.status == "finished" and stored.summary["test/accuracy"] > 0.8 and "best.keras" in stored.files
    )
    assert [step for step, _ in stored.series["running/loss"]] == list(range(10, 121, 10))
    assert [step for step, _ in stored.series["val/loss"]] == [40, 80, 120]


def test_evaluations_before_and_during_a_fit_make_a_curve():
    def evaluate(*_):
        losses.append(model.evaluate(X, Y, callbacks=[callback], verbose=0)[0])

    recorder, model, losses = Recorder(), compiled(), []
    callback = own(plugins=[recorder])
    evaluate()
    recorded = fit(
        callback, LambdaCallback(on_epoch_end=evaluate), ModelCheckpoint("a.keras"), model=model, epochs=2
    )
    assert recorded.series("test/loss") == list(zip((0, 5, 10), losses, strict=True))
    assert (steps_of(recorded), steps_of(recorded, "val/loss")) == (list(range(1, 11)), [5, 10])
    assert {each.step for each in recorded.artifacts} == {10}
    assert [call.arguments["status"] for call in recorder.calls if call.hook == "on_run_end"] == [
        "finished"
    ] * 2


def test_a_tie_and_a_second_fit_leave_the_best_that_keras_has():
    callback, model = own(), compiled()
    best = ModelCheckpoint("best.keras", monitor="score", mode="max", save_best_only=True)
    for _ in range(2):
        recorded = fit(callback, Scores(), best, model=model, epochs=2)
    [logged] = [each for each in recorded.artifacts if each.slot == "best"]
    assert (logged.step, logged.path.read_bytes()) == (10, Path("best.keras").read_bytes())


def test_a_config_tool_builds_the_callback():
    parser = jsonargparse.ArgumentParser()
    parser.add_argument("--callback", type=TrackhubCallback)
    config = parser.parse_string("callback: {init_args: {project: p, tags: [a], trackers: [], every: 2}}")
    recorded = fit(parser.instantiate(config).callback, epochs=1)
    assert (recorded.project, recorded.tags, steps_of(recorded)) == ("p", ("a",), [2, 4])


def test_a_fault_of_the_callbacks_costs_only_its_part_unless_strict(monkeypatch, warnings, caplog):
    monkeypatch.setattr(keras, "__version__", "4.0.0")
    monkeypatch.setattr(Savers, "_log", lambda *_: {}["gone"])
    recorded = fit(own(plugins=[Limit(steps=7)]), ModelCheckpoint("a.keras"))
    assert (recorded.status, steps_of(recorded, "val/loss"), recorded.artifacts) == ("finished", [5, 7], ())
    outside, fault = warnings()
    assert "keras 4.0.0 is not supported" in outside and "checkpoints are not logged" in fault
    with pytest.raises(KeyError, match="gone"):
        fit(callback := own(strict=True), ModelCheckpoint("a.keras"))
    callback.run.finish("failed")
    caplog.clear()


def test_the_pages_code_runs(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    run = run_page("keras.md", model=compiled(), x=X, y=Y, x_test=X, y_test=Y)["tracking"].run
    assert (
        len(trackhub.read(run.id).series("val/loss")) == 10 and "test/loss" in trackhub.read(run.id).summary
    )


@pytest.mark.parametrize(
    ("kind", "name", "loss", "slots"),
    [
        (keras.callbacks.CallbackList, "callbacks", "no checkpoint is logged", 0),
        (keras.optimizers.SGD, "_iterations", "off by one", 3),
        (BackupAndRestore, "_training_metadata_path", "only with id=", 3),
        (ModelCheckpoint, "_batches_seen_since_last_saving", "saved by batches", 2),
        (ModelCheckpoint, "monitor_op", "not the best", 1),
    ],
)
def test_a_missing_internal_costs_one_warning(kind, name, loss, slots, monkeypatch, warnings, caplog):
    hide(monkeypatch, kind, name)
    savers = [ModelCheckpoint("a.keras"), ModelCheckpoint("b.keras", save_freq=3), BackupAndRestore("backup")]
    recorded = fit(own(), *savers, model=compiled(accumulate=2), epochs=2)
    assert (steps_of(recorded), len(recorded.artifacts)) == ([1, 2, 3, 4, 5], slots)
    [warning] = warnings()
    assert f"keras {keras.__version__}" in warning and loss in warning
    caplog.clear()


def test_a_state_file_of_format_1_is_read():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    tracking, saver = TrackhubCallback(trackers=[]), ModelCheckpoint(str(saved_by("keras") / "last.keras"))
    model.fit(X, Y, batch_size=2, epochs=2, initial_epoch=1, callbacks=[saver, tracking], verbose=0)
    assert (tracking.run.id, tracking.run.global_step, tracking.run.epoch) == ("1943299f0fad", 10, 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("keras-fresh", [1, 2, 3, 4, 5]),
        ("keras-trained", [6, 7, 8, 9, 10]),
        ("2/keras-trained", [6, 7, 8, 9, 10]),
        ("3/keras-trained", [6, 7, 8, 9, 10]),
    ],
)
def test_a_released_pickle_trains(name, expected):
    fit(adapter := load(name), epochs=1)
    assert finished_steps(name, adapter, "running/loss") == expected


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    model = compiled()

    def job(**arguments):
        done = len(list(Path("saved").glob("*.h5")))
        saver = keras.callbacks.ModelCheckpoint("saved/{epoch}.weights.h5", save_weights_only=True)
        if done:
            model.load_weights(f"saved/{done}.weights.h5")
        options = {"batch_size": 10, "validation_data": None, "epochs": 12, "initial_epoch": done}
        fit(own(checkpoints=False, **arguments), saver, model=model, **options)

    check_which_run(job, "running/loss")
