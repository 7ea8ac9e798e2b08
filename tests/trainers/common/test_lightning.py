"""Lightning's Trainer in one process."""

import math
import os
import pickle
import signal
from pathlib import Path

import pytest
import pytorch_lightning
import tensorboard_store
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from lightning_model import QUIET, Model, batches, crash, steps_of, trainer
from pickles import finished_steps, load
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard
from trackhub.integrations.lightning import TrackhubLogger
from trackhub.testing import Recorder

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


@pytest.fixture(autouse=True)
def _no_unexpected_warning(caplog):
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.name == "trackhub"] == []


def own(**arguments):
    return TrackhubLogger("project", **{"trackers": [], **arguments})


def fit(logger, model=None, *, ckpt_path=None, **options):
    trainer(logger, **options).fit(model or Model(), batches(), batches(2), ckpt_path=ckpt_path)
    return trackhub.read(logger.run.id)


def run_ids():
    return [path.name for path in Path(".trackhub").iterdir() if path.is_dir()]


def slots(recorded):
    return {(each.name, each.slot): each.step for each in recorded.artifacts}


@pytest.mark.essential
def test_a_tracker_gets_the_training_its_model_and_the_test():
    logger, model = own(trackers={"tensorboard": {"inline": True}}), Model()
    best = ModelCheckpoint(monitor="val_acc", mode="max")
    fitter = trainer(logger, callbacks=[best])
    fitter.fit(model, batches(), batches(2))
    val_loss = fitter.callback_metrics["val_loss"].item()
    [scores] = fitter.test(model, batches(2), ckpt_path="best", verbose=False)

    [stored] = tensorboard_store.stored_runs(Path())
    assert (stored.id, stored.status) == (logger.run.id, "finished")
    assert stored.series.keys() == {"loss", "epoch_loss", "val_loss", "val_acc", "epoch"}
    assert stored.series["loss"] == [(step, model.losses[step]) for step in range(1, 13)]
    assert stored.series["epoch"] == [(4, 0), (8, 1), (12, 2)]
    assert stored.series["epoch_loss"][0] == (4, pytest.approx(sum(list(model.losses.values())[:4]) / 4))
    assert stored.series["val_loss"][2:] == [(12, val_loss)]
    assert stored.summary == pytest.approx({**scores, "best/val_acc": 0.9, "best_step/val_acc": 8})
    assert (stored.params["lr"], stored.params["trainer/max_epochs"]) == (0.05, 3)
    assert Path(best.best_model_path).read_bytes() in stored.files["epoch=1-step=8.ckpt"]
    assert Path(best.dirpath) == Path("project", logger.version, "checkpoints").absolute()


@pytest.mark.essential
def test_the_lifecycle_is_whole_and_the_sanity_check_is_no_part_of_it():
    recorder, model = Recorder(), Model()
    logger = own(plugins=[recorder])
    fit(logger, model, max_epochs=2, enable_checkpointing=False)
    epoch = ["on_train_epoch_start", *["on_train_batch_end"] * 4, "on_fit_epoch_end"]
    before = ["on_open", "on_pretrain_routine_start", "on_pretrain_routine_end", "on_train_start"]
    after = ["on_train_end", "on_run_end", "on_flush", "on_close"]
    assert [hook for hook in recorder.hooks if hook not in ("on_scalars", "on_params")] == [
        *before, *epoch, *epoch, *after
    ]  # fmt: skip
    last = {call.hook: call.arguments for call in recorder.calls}
    assert last["on_train_start"]["params"]["lr"] == 0.05
    assert last["on_train_batch_end"] == {"step": 8, "metrics": {"loss": model.losses[8]}}
    assert last["on_fit_epoch_end"]["metrics"].keys() >= {"val_loss", "epoch_loss"}
    assert [step for step, _ in recorder.series("val_loss")] == [4, 8]
    assert logger.run.extras == {"model": model, "trainer": model.trainer}


@pytest.mark.essential
def test_steps_are_optimizer_steps_and_a_rate_lies_at_the_step_that_used_it():
    model = Model()
    recorded = fit(
        own(), model, accumulate_grad_batches=2, log_every_n_steps=2, val_check_interval=1,
        callbacks=[LearningRateMonitor()],
    )  # fmt: skip
    assert recorded.series("loss") == [(step, model.losses[step]) for step in (2, 4, 6)]
    assert recorded.series("lr-SGD") == [(step, 0.05 / 2 ** (step - 1)) for step in (2, 4, 6)]
    assert steps_of(recorded, "val_loss") == [0, 1, 2, 3, 4, 5, 6]


class Manual(Model):
    def __init__(self, step):
        super().__init__()
        self.automatic_optimization, self.step = False, step

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        self.step(self.optimizers(), index)
        self.log("batch", float(index))

    def configure_optimizers(self):
        return [torch.optim.SGD([each], lr=0.01) for each in self.parameters()]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda both, index: [each.step() for each in both], [(2, 0), (4, 1), (6, 2), (8, 3)]),
        (lambda both, index: index % 2 and both[0].step(), [(1, 1), (2, 3)]),
        (lambda both, index: both[0].optimizer.step(), [(1, 0), (2, 1), (3, 2), (4, 3)]),
    ],
    ids=["two optimizers", "accumulating", "behind Lightning's back"],
)
@pytest.mark.essential
def test_manual_optimization(step, expected):
    recorded = fit(own(), Manual(step), max_epochs=2)
    last = expected[-1][0]
    assert recorded.series("batch") == expected + [(step + last, value) for step, value in expected]
    assert steps_of(recorded, "val_loss") == [last, 2 * last]


def test_the_model_can_use_the_run_and_steps_of_its_own():
    def log(model):
        model.logger.experiment.log({"direct": 1.0})
        model.logger.log_metrics({"beside": 1.0}, step=model.global_step)
        model.logger.log_metrics({"far": 1.0}, step=100 + model.global_step)

    recorded = fit(own(), Model(at={1: log, 2: log}), max_epochs=1)
    assert [steps_of(recorded, name) for name in ("direct", "beside", "far")] == [[0, 1], [1, 2], [100, 101]]


def test_a_value_logged_ahead_of_the_trainer_shifts_no_step():
    logger = own()
    logger.log_metrics({"size": 4})
    recorded = fit(logger, max_epochs=1)
    assert (recorded.series("size"), steps_of(recorded, "loss")) == ([(0, 4)], [1, 2, 3, 4])


def test_each_checkpoint_callback_has_its_own_ranking():
    callbacks = [
        ModelCheckpoint("a", monitor="val_acc", mode="max", save_top_k=2, save_last=True),
        ModelCheckpoint("b", monitor="val_acc", mode="min", save_weights_only=True),
        ModelCheckpoint("c", every_n_train_steps=5, save_last=True),
    ]
    recorded = fit(own(), callbacks=callbacks)
    assert slots(recorded) == {
        ("checkpoint-val_acc-max", "best"): 8, ("checkpoint-val_acc-max", "top-2"): 12,
        ("checkpoint-val_acc-max", "last"): 12, ("checkpoint-val_acc-min", "best"): 4,
        ("checkpoint-val_acc-min", "last"): 4, ("checkpoint", "last"): 10,
    }  # fmt: skip
    assert all(torch.load(each.path)["global_step"] == each.step for each in recorded.artifacts)
    assert steps_of(recorded, "loss") == list(range(1, 13))


def test_a_checkpoint_whose_score_is_nan_is_never_the_best():
    recorded = fit(
        own(), Model(scores=[math.nan]), max_epochs=1, callbacks=ModelCheckpoint(monitor="val_acc")
    )
    assert slots(recorded) == {("checkpoint-val_acc-min", "last"): 4}


def test_checkpoints_can_be_left_out():
    assert fit(own(checkpoints=False), max_epochs=1).artifacts == ()


def test_checkpoints_at_a_url_cost_one_warning(caplog, warnings):
    assert fit(own(), callbacks=[ModelCheckpoint("memory://saved")]).artifacts == ()
    assert ["URL" in each for each in warnings()] == [True]
    caplog.clear()


def test_a_checkpoint_saved_in_the_background_is_logged_once_it_is_whole():
    best = ModelCheckpoint(monitor="val_acc", mode="max")
    [model] = fit(own(), callbacks=[best], plugins=[AsyncCheckpointIO()]).artifacts
    assert (model.aliases, torch.load(model.path)["global_step"]) == (("best",), 8)
    assert (model.metadata["step"], model.metadata["score"]) == (8, pytest.approx(0.9))


@pytest.mark.parametrize(
    ("callback", "last_step", "epochs"),
    [
        (Limit(steps=6), 6, 2),
        (EarlyStopping("val_acc", mode="max", patience=1), 12, 3),
        (EarlyStopping("epoch_loss", mode="min", patience=1, min_delta=1000), 8, 2),
    ],
)
@pytest.mark.essential
def test_a_stop_request_ends_training_at_once(callback, last_step, epochs):
    model = Model()
    recorded = fit(own(plugins=[callback]), model, max_epochs=5)
    assert (model.global_step, model.current_epoch, len(recorded.series("epoch"))) == (
        last_step,
        epochs,
        epochs,
    )
    assert recorded.status == "finished" and "stop_reason" in recorded.summary


def test_the_nan_guard_stops_at_the_first_nan(caplog):
    model = Model(at={3: lambda model: model.layer.bias.data.fill_(math.nan)})
    assert fit(own(plugins=[NanGuard("loss")]), model).summary["stop_reason"] == "loss was nan at step 3"
    assert model.global_step == 3
    caplog.clear()


def interrupt(model):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "raised", "status"),
    [
        (crash, RuntimeError, "failed"),
        (interrupt, SystemExit, "killed"),
        (lambda model: os.kill(os.getpid(), signal.SIGTERM), SystemExit, "killed"),
    ],
)
def test_the_status_follows_the_ending(fault, raised, status):
    logger, handler = own(), signal.getsignal(signal.SIGINT)
    with pytest.raises(raised):
        fit(logger, Model(at={3: fault}))
    signal.signal(signal.SIGINT, handler)  # Lightning ignores it from the first Ctrl-C on.
    recorded = trackhub.read(logger.run.id)
    assert (recorded.status, steps_of(recorded, "loss")[:2]) == (status, [1, 2])


def test_an_error_in_the_sanity_check_fails_the_run():
    logger = own()
    with pytest.raises(IndexError):
        fit(logger, Model(scores=[]))
    recorded = trackhub.read(logger.run.id)
    assert (recorded.status, recorded.params["lr"]) == ("failed", 0.05)


def test_slurms_requeue_signal_does_not_end_the_run():
    recorder = Recorder()
    recorded = fit(own(plugins=[recorder]), Model(at={2: lambda model: model.logger.finalize("finished")}))
    assert steps_of(recorded, "loss") == list(range(1, 13)) and recorder.hooks.count("on_run_end") == 1


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 16}], ids=str)
@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {}),
        ({"every_n_train_steps": 6}, {}),
        ({"every_n_train_steps": 8}, {}),
        ({}, {"val_check_interval": 2}),
        ({"save_on_train_epoch_end": False, "every_n_epochs": 2}, {}),
    ],
    ids=["epoch's end", "mid-epoch", "last batch", "mid-epoch validation", "last validation"],
)
def test_a_resumed_trainer_continues_the_run(saving, options, limit):
    first, saver = own(), ModelCheckpoint("saved", **saving)
    with pytest.raises(RuntimeError, match="memory"):
        fit(first, Model(at={12: crash}), callbacks=[saver], **options, **limit)
    second, model = own(), Model()
    second.log_hyperparams({"attempt": 2})
    saver_again = ModelCheckpoint("saved", **saving)
    recorded = fit(
        second, model, ckpt_path=saver.best_model_path, callbacks=[saver_again], **options, **limit
    )

    assert run_ids() == [first.run.id] and (recorded.status, recorded.params["attempt"]) == ("finished", 2)
    assert steps_of(recorded, "loss") == list(range(1, model.global_step + 1)) and model.global_step >= 16
    assert recorded.series("loss")[-len(model.losses) :] == list(model.losses.items())
    assert recorded.series("epoch") == [(4, 0), (8, 1), (12, 2), (16, 3)]
    assert steps_of(recorded, "val_loss") == list(range(0, 17, options.get("val_check_interval", 4)))[1:]


@pytest.mark.essential
def test_one_command_serves_every_launch_of_a_job_with_an_id():
    def launch(model):
        stopping = EarlyStopping("val_acc", mode="max", patience=2)
        saver = ModelCheckpoint(save_last=True)
        return fit(
            own(id="job", plugins=[stopping]), model, ckpt_path="last", callbacks=[saver], max_epochs=5
        )

    with pytest.raises(RuntimeError, match="memory"):
        launch(Model(at={14: crash}))
    model = Model()
    assert steps_of(launch(model), "loss") == list(range(1, 17))
    assert list(model.losses) == [13, 14, 15, 16]


@pytest.mark.essential
def test_a_validation_that_lightning_repeats_after_a_resume_stays_at_its_step():
    saver = ModelCheckpoint("saved", save_on_train_epoch_end=False)
    fit(own(), callbacks=[saver], max_epochs=2)
    recorded = fit(own(), ckpt_path=saver.best_model_path)
    assert set(steps_of(recorded, "val_loss")) == {4, 8, 12}
    assert recorded.series("epoch") == [(4, 0), (8, 1), (12, 2)]


def test_a_checkpoint_saved_at_an_exception_resumes_there():
    logger = own()
    with pytest.raises(RuntimeError, match="memory"):
        fit(logger, Model(at={7: crash}), callbacks=[OnExceptionCheckpoint(".")])
    model = Model()
    recorded = fit(own(), model, ckpt_path="on_exception.ckpt")
    assert recorded.id == logger.run.id
    assert steps_of(recorded, "loss") == list(range(1, model.global_step + 1))
    assert [epoch for _, epoch in recorded.series("epoch")] == [0, 1, 2]


def test_a_checkpoint_saved_after_fit_holds_the_run():
    logger, model = own(), Model()
    fit(logger, model, max_epochs=1)
    model.trainer.save_checkpoint("after.ckpt")
    assert fit(own(), ckpt_path="after.ckpt", max_epochs=2).series("epoch") == [(4, 0), (8, 1)]


def test_a_run_that_was_opened_too_early_says_so(caplog):
    saver, early = ModelCheckpoint("saved"), own()
    first = fit(own(), max_epochs=1, callbacks=[saver])
    early.experiment.log_params({"early": True})
    assert steps_of(fit(early, ckpt_path=saver.best_model_path, max_epochs=2), "loss") == [5, 6, 7, 8]
    assert f"this is a new run and not {first.id}" in caplog.text
    caplog.clear()


def test_testing_a_checkpoint_or_starting_afresh_leaves_its_run_alone():
    saver, tester = ModelCheckpoint("saved"), own()
    first = fit(own(), max_epochs=1, callbacks=[saver])
    trainer(tester).test(Model(), batches(2), ckpt_path=saver.best_model_path, verbose=False)
    afresh = fit(own(), max_epochs=1, callbacks=[ModelCheckpoint("saved")])
    assert len({first.id, tester.run.id, afresh.id}) == 3
    assert trackhub.read(tester.run.id).summary.keys() == {"test_loss"}


@pytest.mark.essential
def test_one_logger_is_one_run_across_trainers_and_validations():
    logger, model = own(), Model()
    trainer(logger).validate(model, batches(2), verbose=False)
    assert trackhub.read(logger.run.id).summary["val_acc"] == 0.5
    fit(logger, model, max_epochs=1)
    recorded = fit(logger, model, max_epochs=2)
    assert run_ids() == [recorded.id] and steps_of(recorded, "loss") == list(range(1, 13))
    assert recorded.series("epoch") == [(4, 0), (8, 1), (12, 2)]
    assert steps_of(recorded, "val_acc") == [0, 4, 8, 12] and recorded.summary["val_acc"] == pytest.approx(
        0.9
    )


def test_the_users_run_stays_open():
    with trackhub.start("project", trackers=[]) as run:
        logger = TrackhubLogger(run)
        with pytest.raises(RuntimeError, match="memory"):
            fit(logger, Model(at={3: crash}))
        assert logger.experiment is run
        run.step({"loss": 0.0})
    recorded = trackhub.read(run.id)
    assert (recorded.status, steps_of(recorded, "loss")) == ("finished", [1, 2, 3])


def test_a_tuners_trials_and_a_prediction_open_no_run():
    logger, model = own(), Model()
    fitter = trainer(logger, max_epochs=1)
    Tuner(fitter).lr_find(model, batches(), num_training=3, update_attr=False)
    model.forward = model.loss
    fitter.predict(model, batches())
    assert logger.run is None
    fitter.fit(model, batches())
    assert steps_of(trackhub.read(logger.run.id), "loss") == [1, 2, 3, 4]


def test_it_works_behind_another_logger_and_changes_nothing_else():
    weights = []
    for loggers in [CSVLogger("csv")], [CSVLogger("csv"), logger := own()]:
        torch.manual_seed(0)
        fitter = trainer(loggers, enable_autolog_hparams=False)
        fitter.fit(model := Model(), batches(), batches(2))
        weights.append((model.layer.weight.tolist(), torch.rand(1).item()))
    assert weights[0] == weights[1]
    assert Path("csv/lightning_logs/version_0/metrics.csv").read_bytes() == (
        Path("csv/lightning_logs/version_1/metrics.csv").read_bytes()
    )
    fitter.logger, fitter.fit_loop.max_epochs = CSVLogger("csv"), 4
    fitter.fit(model, batches(), batches(2))
    assert steps_of(trackhub.read(logger.run.id), "loss") == list(range(1, 13))
    assert "trackhub" not in torch.load(fitter.checkpoint_callback.best_model_path)
    assert pickle.loads(pickle.dumps(logger)).version == logger.version


def test_the_trainers_log_dir_is_its_root():
    assert trainer(own(), default_root_dir="root").log_dir == "root"


@pytest.mark.essential
def test_the_pytorch_lightning_package_takes_the_same_logger():
    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            self.log("weight", self.weight)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    logger = own(plugins=[Limit(steps=3)])
    pytorch_lightning.Trainer(logger=logger, log_every_n_steps=1, **QUIET).fit(Older(), batches())
    recorded = trackhub.read(logger.run.id)
    assert recorded.series("weight") == [(1, 1.0), (2, 0.75), (3, 0.5)]
    assert slots(recorded) == {("checkpoint", "last"): 3}


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("lightning-fresh", 1),
        ("lightning-spawned", 1),
        ("lightning-trained", 5),
        ("2/lightning-trained", 5),
        ("3/lightning-trained", 5),
    ],
)
def test_a_released_pickle_trains(name, first):
    logger = load(name)
    recorded = fit(logger, max_epochs=1)
    assert finished_steps(name, logger, "loss") == list(range(first, first + 4))
    assert recorded.params.get("strategy") == ("ddp_spawn" if "spawned" in name else None)
    assert set(slots(recorded).values()) == {first + 3}


@pytest.mark.essential
def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        saver = ModelCheckpoint("saved", filename="last", enable_version_counter=False)
        training = trainer(TrackhubLogger(**arguments), max_epochs=12, callbacks=[saver], limit_val_batches=0)
        training.fit(Model(), batches(1), ckpt_path="saved/last.ckpt" if Path("saved").exists() else None)

    check_which_run(job, "loss")


def test_another_hyperparameter_forks_a_finished_run():
    base = fit(own(), callbacks=[ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)])
    fork = fit(own(), Model(lr=0.01), ckpt_path="saved/epoch=0.ckpt")
    assert (fork.forked_from, fork.params["lr"], trackhub.read(base.id).params["lr"]) == (
        (base.id, 4),
        0.01,
        0.05,
    )
