"""The MindSpore callback, on real trainings."""

import contextlib
import math
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import jsonargparse
import mindspore
import pytest
import tensorboard_store
from mindspore import nn
from mindspore.train import LearningRateScheduler, Model, serialization
from mindspore_models import Watch, data, model, network, raising, saver
from pages import run_page
from pickles import finished_steps, load
from scripts import eventually, python, script, write_script
from state_files import saved_by
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard
from trackhub.integrations.mindspore import TrackhubCallback
from trackhub.integrations.mindspore._checkpoints import Saver
from trackhub.testing import Recorder

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _no_warnings(caplog, monkeypatch):
    """A test that expects one clears it."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.name == "trackhub"] == []


def tracked(**arguments):
    return TrackhubCallback("project", **{"trackers": [], **arguments})


def read(callback):
    return trackhub.read(callback.run.id)


def steps(run, name="train/loss"):
    return [step for step, _ in run.series(name)]


def values(run, name="train/loss"):
    return [value for _, value in run.series(name)]


def slots(run):
    return {each.slot: (each.step, each.path.read_bytes()) for each in run.artifacts}


def test_a_fit_and_a_test_reach_a_tracker():
    watch, trained = Watch(), model(metrics=["accuracy", "loss"])
    callback = tracked(trackers={"tensorboard": {"inline": True}}, config={"seed": 0})
    trained.fit(2, data(), data(3), callbacks=[callback, saver(), watch])
    scores = trained.eval(data(2), callbacks=callback)

    [stored] = tensorboard_store.stored_runs(Path())
    assert stored.status == "finished"
    assert stored.series["train/loss"] == list(enumerate(watch.losses, 1))
    assert stored.series["lr"] == [(step, 0.5) for step in range(1, 9)]
    assert stored.series["epoch"] == [(4, 0), (8, 1)]
    for name in "accuracy", "loss":
        expected = [(4 * epoch, pytest.approx(each[name])) for epoch, each in enumerate(watch.metrics, 1)]
        assert stored.series[f"val/{name}"] == expected
        assert stored.summary[f"test/{name}"] == pytest.approx(scores[name])
    assert not any(name.startswith("test/") for name in stored.series)
    expected = {"seed": 0, "trainer/optimizer": "SGD", "trainer/epochs": 2, "parameters/total": 8}
    assert expected.items() <= stored.params.items() and stored.params["trainer/batch_size"] == 8
    assert stored.files["net-2_4.ckpt"] == [Path("saved/net-2_4.ckpt").read_bytes()]


def test_the_lifecycle_and_the_training_itself_are_as_without_it():
    plain, watch, recorder = Watch(), Watch(), Recorder()
    model().fit(2, data(1), data(1), callbacks=[plain])
    callback, trained = tracked(plugins=[recorder]), model()
    assert callback.run is None
    trained.fit(2, data(1), data(1), callbacks=[callback, watch])
    assert (watch.losses, watch.metrics) == (plain.losses, plain.metrics)
    events = [hook for hook in recorder.hooks if "train" in hook or "epoch" in hook]
    epoch = ["on_train_epoch_start", "on_train_batch_end", "on_fit_epoch_end"]
    start = ["on_pretrain_routine_start", "on_pretrain_routine_end", "on_train_start"]
    assert events == [*start, *epoch, *epoch, "on_train_end"]
    ends = [call.arguments["metrics"] for call in recorder.calls if call.hook == "on_fit_epoch_end"]
    assert all("val/accuracy" in each for each in ends)
    assert callback.run.extras["model"] is trained.predict_network


def test_the_validation_loss_covers_all_batches_and_classes_have_their_own_series():
    callback, watch, trained = tracked(), Watch(), model(metrics=["recall"])
    trained.fit(2, data(), data(3), valid_frequency=2, callbacks=[callback, watch])
    judge = Model(trained.predict_network, nn.CrossEntropyLoss(), metrics={"loss"})
    run = read(callback)
    assert run.series("val/loss") == [(8, pytest.approx(judge.eval(data(3))["loss"]))]
    assert [values(run, f"val/recall/{index}")[0] for index in (0, 1)] == list(watch.metrics[0]["recall"])


class Evaluate(mindspore.train.Callback):
    def __init__(self, trained, dataset, callback):
        self.scores = []
        self._evaluate = lambda: trained.eval(dataset, callbacks=[callback])["loss"]

    def on_train_begin(self, run_context):
        self.scores.append(self._evaluate())

    on_train_epoch_end = on_train_begin


@pytest.mark.parametrize("is_same_data", [True, False])
def test_the_curve_begins_with_an_earlier_evaluation_of_the_same_data(is_same_data):
    callback, trained, held_out = tracked(), model(metrics=["loss"]), data(1)
    before = trained.eval(held_out if is_same_data else data(2), callbacks=[callback])["loss"]
    trained.fit(2, data(1), held_out, callbacks=[callback])
    assert steps(read(callback), "val/loss") == [0, 1, 2][not is_same_data :]
    assert (values(read(callback), "val/loss")[0] == before) == is_same_data


def test_a_callbacks_evaluations_are_curves_and_spoil_no_resume():
    first, second, trained = tracked(), tracked(), model(metrics=["loss"])
    evaluate, watch = Evaluate(trained, data(2), first), Watch()
    trained.fit(1, data(), data(1), callbacks=[evaluate, first, saver(), watch])
    before, after = evaluate.scores
    assert read(first).series("val/loss") == [(0, before), (4, watch.metrics[0]["loss"])]
    assert read(first).series("val-2/loss") == [(4, after)]

    trained.train(2, data(), initial_epoch=1, callbacks=[Evaluate(trained, data(2), second), second, saver()])
    assert (second.run.id, steps(read(second), "val/loss")) == (first.run.id, [0, 4, 8])
    assert read(second).summary["initial/val/loss"] == after


def test_its_own_early_stopping_is_the_stop_reason():
    stopping = mindspore.train.EarlyStopping("accuracy", patience=2, mode="min")
    with trackhub.start(trackers=[]) as run:
        model(rate=0.0).fit(9, data(1), data(1), callbacks=[TrackhubCallback(run), stopping])
        assert not run.stop_requested and run.global_step == 3
    assert trackhub.read(run.id).summary["stop_reason"] == "accuracy did not improve in 2 epochs"


def test_a_fault_of_the_adapters_costs_only_its_part(monkeypatch, caplog, warnings):
    monkeypatch.setattr(Saver, "log", lambda *_: 1 / 0)
    monkeypatch.setattr(mindspore, "__version__", "2.2.0")
    callback = tracked(plugins=[Limit(steps=3)])
    model().train(9, data(1), callbacks=[saver(steps=1), callback])
    assert (read(callback).status, steps(read(callback))) == ("finished", [1, 2, 3])
    unsupported, fault = warnings()
    assert "mindspore 2.2.0 is not supported" in unsupported and "ZeroDivisionError" in fault
    with pytest.raises(ZeroDivisionError):
        model().train(1, data(1), callbacks=[saver(steps=1), tracked(strict=True)])
    caplog.clear()


def test_it_is_built_from_yaml():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(TrackhubCallback, "callback")
    text = "callback: {project: p, tags: [a], trackers: [], metric: train/loss, mode: min}"
    callback = parser.instantiate_classes(parser.parse_string(text)).callback
    model().train(1, data(1), callbacks=[saver(steps=1), callback])
    assert (callback.run.project, callback.run.tags) == ("p", ("a",)) and "best" in slots(read(callback))


def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    sets = {"train_data": data(1), "valid_data": data(1), "test_data": data(2)}
    run = read(run_page("mindspore.md", model=model(), **sets)["tracking"])
    assert steps(run, "val/accuracy") == list(range(1, 11)) and "test/accuracy" in run.summary
    assert slots(run).keys() == {"best", "last"}


def test_an_evaluation_alone_is_a_run_with_a_summary():
    callback = tracked()
    scores = model().eval(data(), callbacks=[callback])
    run = read(callback)
    assert (run.status, run.series_names) == ("finished", ())
    assert run.summary["test/accuracy"] == scores["accuracy"]


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_the_status_follows_the_error(error, status):
    callback = tracked()
    with pytest.raises(error):
        model().fit(3, data(), data(), callbacks=[callback, raising(error, at=6)])
    assert (read(callback).status, steps(read(callback))) == (status, [1, 2, 3, 4, 5, 6])


def test_the_users_run_stays_open_and_trainings_add_up():
    with trackhub.start(trackers=[]) as run:
        callback = TrackhubCallback(run)
        for _ in range(2):
            model().train(1, data(), callbacks=[callback])
        assert trackhub.read(run.id).status == "running"
    assert steps(read(callback)) == list(range(1, 9))
    assert read(callback).series("epoch") == [(4, 0), (8, 1)]


@pytest.mark.parametrize(
    ("plugin", "last"), [(Limit(steps=6), 6), (EarlyStopping("val/loss", mode="max", patience=1), 8)]
)
def test_a_stop_reaches_the_trainer(plugin, last):
    callback, watch = tracked(plugins=[plugin]), Watch()
    model().fit(5, data(), data(), callbacks=[callback, saver(), watch])
    run = read(callback)
    assert (len(watch.losses), steps(run)[-1], slots(run)["last"][0]) == (last, last, last)
    assert run.status == "finished" and "stop_reason" in run.summary


RATES = [0.5, 0.4, 0.3, 0.2]


@pytest.mark.parametrize("how", ["list", "cell", "callback"])
def test_the_rate_is_the_one_that_the_step_used(how):
    rate = {"list": RATES, "cell": nn.PolynomialDecayLR(0.5, 0.1, 4, 1.0), "callback": 0.5}[how]
    scheduler = [LearningRateScheduler(lambda rate, _: rate - 0.1)] if how == "callback" else []
    callback = tracked()
    model(rate).train(1, data(), callbacks=[*scheduler, callback])
    assert values(read(callback), "lr") == pytest.approx(RATES)


def test_each_group_has_its_rate():
    net, callback = network(), tracked()
    optimizer = nn.SGD([{"params": [net.weight], "lr": RATES}, {"params": [net.bias]}], 0.25)
    Model(net, nn.CrossEntropyLoss(), optimizer).train(1, data(), callbacks=[callback])
    assert values(read(callback), "lr/0") == pytest.approx(RATES)
    assert values(read(callback), "lr/1") == pytest.approx([0.25] * 4)


class Irregular(nn.Cell):
    """A training cell that makes `updates[n]` updates at its n-th batch."""

    def __init__(self, updates, optimizer=nn.SGD):
        super().__init__(auto_prefix=False)
        self.with_loss = nn.WithLossCell(network(), nn.CrossEntropyLoss())
        self.optimizer = optimizer(self.with_loss.trainable_params(), 0.5)
        self.gradients = mindspore.value_and_grad(self.with_loss, None, self.optimizer.parameters)
        self.updates = iter(updates)

    def construct(self, features, labels):
        loss, gradients = self.gradients(features, labels)
        for _ in range(next(self.updates)):
            self.optimizer(gradients)
        return loss, False


def test_accumulated_batches_are_one_step():
    callback, watch = tracked(), Watch()
    Model(Irregular([0, 1, 0, 1])).train(1, data(), callbacks=[callback, watch])
    means = [sum(watch.losses[:2]) / 2, sum(watch.losses[2:]) / 2]
    assert read(callback).series("train/loss") == list(enumerate(means, 1))


def test_many_updates_between_two_calls_are_all_counted():
    """As on a device that the dataset sinks to."""
    callback = tracked()
    Model(Irregular([3, 3])).train(2, data(1), callbacks=[callback])
    assert steps(read(callback)) == [3, 6]


def test_an_optimizer_without_a_count_has_a_step_per_batch():
    class Uncounted(nn.Optimizer):
        def __init__(self, parameters, rate):
            super().__init__(rate, parameters)

        def construct(self, gradients):
            return gradients

    callback = tracked()
    Model(Irregular([1] * 4, Uncounted)).train(1, data(), callbacks=[callback])
    assert steps(read(callback)) == [1, 2, 3, 4]


def test_nan_guard_sees_a_loss_whose_update_was_skipped(caplog):
    cell, callback = Irregular([1, 0, 0, 0]), tracked(plugins=[NanGuard()])
    weight = cell.trainable_params()[0]
    watch = Watch(1, lambda: weight.set_data(weight * math.nan))
    Model(cell).train(1, data(), callbacks=[callback, watch])
    assert len(watch.losses) == 2 and "nan" in read(callback).summary["stop_reason"]
    caplog.clear()


def test_graph_mode_with_sinking_asked_for():
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    try:
        callback, watch = tracked(), Watch()
        trained = model(nn.PolynomialDecayLR(0.5, 0.1, 4, 1.0))
        trained.train(
            2, data(), callbacks=[callback, watch], dataset_sink_mode=True, sink_size=2, initial_epoch=1
        )
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    assert read(callback).series("train/loss") == list(enumerate(watch.losses, 5))
    assert values(read(callback), "lr") == pytest.approx(RATES)


@pytest.mark.parametrize(("async_save", "first"), [(False, True), ("thread", False), ("process", True)])
def test_the_best_checkpoint_has_its_own_validation(async_save, first):
    callback = tracked(metric="val/loss", mode="max")
    callbacks = [callback, saver(steps=2, async_save=async_save, keep_checkpoint_max=9)]
    model().fit(3, data(), data(), callbacks=callbacks if first else callbacks[::-1])
    run = read(callback)
    assert slots(run) == {
        "best": (4, Path("saved/net-1_4.ckpt").read_bytes()),
        "last": (12, Path("saved/net-3_4.ckpt").read_bytes()),
    }
    assert (run.summary["best_step/val/loss"], run.summary["best/val/loss"]) == run.series("val/loss")[0]


def test_training_does_not_wait_for_a_slow_save(monkeypatch):
    may_write, write = threading.Event(), serialization._exec_save
    monkeypatch.setattr(serialization, "_exec_save", lambda *args: may_write.wait(120) and write(*args))
    callback = tracked(metric="val/loss", mode="max")
    model().fit(2, data(), data(), callbacks=[saver(async_save="thread"), callback, Watch(7, may_write.set)])
    assert slots(read(callback))["best"] == (4, Path("saved/net-1_4.ckpt").read_bytes())


def test_a_wrong_criterion_is_reported_early(caplog, warnings):
    with pytest.raises(trackhub.SetupError, match="mode="):
        tracked(metric="val/loss")
    with pytest.raises(ValueError, match="val/accuracy"):
        model().fit(9, data(1), data(1), callbacks=[tracked(metric="val/acc", mode="max")])
    model().train(1, data(), callbacks=[saver(), tracked(metric="val/loss", mode="min")])
    assert ["none is kept as the best" in each for each in warnings()] == [True]
    caplog.clear()


def restored(file, optimizer=True):
    trained = model()
    mindspore.load_checkpoint(
        f"saved/{file}.ckpt", trained.train_network if optimizer else trained.predict_network
    )
    return trained


def test_a_killed_job_is_continued_by_the_next():
    script(
        """
        from mindspore_models import Watch, data, model, saver
        from trackhub.integrations.mindspore import TrackhubCallback

        callbacks = [saver(), TrackhubCallback("project", trackers=[]), Watch(10, lambda: os._exit(9))]
        model().fit(4, data(), data(), callbacks=callbacks)
        """,
        status=9,
    )
    unbroken, callback = Watch(), tracked()
    model().train(4, data(), callbacks=[unbroken])
    restored("net-2_4").fit(4, data(), data(), initial_epoch=2, callbacks=[saver(), callback])
    run = read(callback)
    assert run.series("train/loss") == list(enumerate(unbroken.losses, 1))
    assert (run.status, steps(run, "val/loss")) == ("finished", [4, 8, 12, 16])
    assert run.series("epoch") == [(4, 0), (8, 1), (12, 2), (16, 3)]


@pytest.mark.parametrize("optimizer", [True, False])
@pytest.mark.parametrize(("file", "epoch", "behind"), [("net-1_4", 1, 4), ("net-2_2", 2, 6)])
def test_a_resume_goes_back_to_the_checkpoint_that_was_loaded(file, epoch, behind, optimizer):
    first, second, watch = tracked(), tracked(checkpoints=False), Watch()
    with pytest.raises(ValueError):
        model().train(2, data(), callbacks=[first, saver(steps=2), raising(ValueError, at=7)])
    restored(file, optimizer).train(
        epoch + 1, data(), initial_epoch=epoch, callbacks=[second, saver(), watch]
    )
    assert second.run.id == first.run.id
    assert steps(read(second)) == list(range(1, behind + 5))
    assert values(read(second))[behind:] == watch.losses


def test_the_second_training_of_a_run_is_resumed_in_its_place():
    first, second = tracked(), tracked()
    model().train(1, data(3), callbacks=[first])
    model().train(1, data(), callbacks=[first, saver()])
    restored("net-1_4").train(2, data(), initial_epoch=1, callbacks=[second, saver()])
    assert steps(read(second)) == list(range(1, 12))
    assert read(second).series("epoch") == [(3, 0), (7, 1), (11, 2)]


def test_only_a_resume_of_the_same_prefix_continues_a_run():
    first, other, fresh, resumed = (tracked() for _ in range(4))
    model().train(1, data(), callbacks=[first, saver()])
    model().train(1, data(), callbacks=[other, saver("other")])
    restored("net-1_4").train(2, data(), initial_epoch=1, callbacks=[resumed, saver()])
    restored("net-1_4").train(1, data(), callbacks=[fresh, saver()])
    assert resumed.run.id == first.run.id
    assert len({first.run.id, other.run.id, fresh.run.id}) == 3
    assert steps(read(fresh)) == [1, 2, 3, 4]


def test_two_ranks_give_one_run_and_stop_together():
    source = write_script("""
        from pathlib import Path
        from mindspore.communication import get_rank, init

        init()
        from mindspore_models import Watch, data, model
        from trackhub.integrations.mindspore import TrackhubCallback

        callback = TrackhubCallback("project", trackers=[])
        watch = Watch(6, lambda: get_rank() and callback.run.request_stop())
        model().train(5, data(), callbacks=[watch, callback])
        Path(f"rank-{get_rank()}").write_text(f"{len(watch.losses)}")
    """)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {"MS_WORKER_NUM": "2", "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": str(port)}
    with contextlib.ExitStack() as stack:
        workers = []
        for role, node in ("MS_SCHED", "scheduler"), ("MS_WORKER", "0"), ("MS_WORKER", "1"):
            variables = cluster | {"MS_ROLE": role, "MS_NODE_ID": node, "MS_WORKER_IP": "127.0.0.1"}
            process = stack.enter_context(
                subprocess.Popen([sys.executable, source], env=os.environ | variables)
            )
            stack.callback(process.kill)
            workers += [process] * (role == "MS_WORKER")
        assert [each.wait(300) for each in workers] == [0, 0]
    assert [Path(f"rank-{rank}").read_text(encoding="utf-8") for rank in (0, 1)] == ["8", "8"]
    [run] = [trackhub.read(each) for each in Path(".trackhub").glob("[!.]*/")]
    assert (steps(run), run.summary["stop_reason"]) == (list(range(1, 9)), "requested by rank 1")


def test_the_example(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(ROOT / "examples/trainers/train_mindspore.py")
    [stored] = tensorboard_store.stored_runs(Path())
    assert (stored.status, len(stored.series["train/loss"])) == ("finished", 36)
    assert stored.summary["test/accuracy"] > 0.5
    assert stored.summary["best/val/accuracy"] == max(value for _, value in stored.series["val/accuracy"])
    assert stored.files


def test_a_state_file_of_format_1_is_read():
    place = Saver(mindspore.train.ModelCheckpoint("net", str(saved_by("mindspore"))), None).load_position()
    assert place.trackhub["run"]["id"] == "319021f5061d"
    assert (
        place.step_at(updates=4, epoch=1, batches=4),
        place.step_at(updates=None, epoch=2, batches=4),
    ) == (4, 8)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mindspore-fresh", [1, 2]),
        ("mindspore-trained", [5, 6]),
        ("2/mindspore-trained", [3, 4]),
        ("3/mindspore-trained", [3, 4]),
    ],
)
def test_a_released_pickle_trains(name, expected):
    adapter = load(name)
    model().fit(1, data(2), data(1), callbacks=[adapter, saver(steps=2)])
    # The trained one remembers its best score, which this training does not beat.
    assert slots(read(adapter)).keys() == ({"best", "last"} if name.endswith("fresh") else {"last"})
    assert finished_steps(name, adapter, "train/loss") == expected


@pytest.mark.parametrize(
    ("hidden", "lost"),
    [
        ("_last_triggered_step", "takes the name"),
        ("_config", "training waits"),
        ("_prefix_func", "training waits"),
        ("_directory", "starts a new run"),
        ("_directory_func", "starts a new run"),
        ("_exception_prefix", "starts a new run"),
    ],
)
def test_a_missing_internal_of_model_checkpoint_costs_one_warning(hidden, lost, caplog, warnings):
    class Renamed(mindspore.train.ModelCheckpoint):
        def __getattribute__(self, name):
            if name == hidden and sys._getframe(1).f_globals["__name__"].startswith("trackhub"):
                raise AttributeError(name)
            return super().__getattribute__(name)

    callback = tracked(metric="val/loss", mode="max")
    config = mindspore.train.CheckpointConfig(save_checkpoint_steps=1)
    model().fit(2, data(1), data(1), callbacks=[Renamed("net", "saved", config), callback])
    [warning] = warnings()
    assert (
        f".{hidden}, which it cannot find in mindspore {mindspore.__version__}" in warning and lost in warning
    )
    assert {slot: step for slot, (step, _) in slots(read(callback)).items()} == {"best": 1, "last": 2}
    caplog.clear()


def test_a_writer_of_another_name_costs_a_warning(monkeypatch, caplog, warnings):
    def write_later(*args):
        threading.current_thread().name = "renamed"
        is_renamed.set()
        assert may_write.wait(120)
        write(*args)

    is_renamed, may_write, write = threading.Event(), threading.Event(), serialization._exec_save
    monkeypatch.setattr(serialization, "_exec_save", write_later)
    callback = tracked()
    model().train(1, data(), callbacks=[saver(async_save="thread"), Watch(4, is_renamed.wait), callback])
    may_write.set()
    eventually(Path("saved/net-1_4.ckpt").exists)
    [warning] = warnings()
    assert "async_save are not logged" in warning and not slots(read(callback))
    caplog.clear()


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        done = len(list(Path("saved").glob("*.ckpt")))
        saving = saver(steps=1, keep_checkpoint_max=20)
        model().train(
            5, data(1), initial_epoch=done, callbacks=[tracked(checkpoints=False, **arguments), saving]
        )

    check_which_run(job, "train/loss", preemptions=3)
