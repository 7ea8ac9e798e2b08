"""`trackhub run` gives Lightning, Transformers and Keras their adapters."""

import sys
from functools import partial
from pathlib import Path

import capturing
import mlflow_store
import pytest
import tensorboard_store
from capturing import ADAPTER, SEVERAL, journals, last_line, only_journal, write_plain_script
from scripts import command, python

SUPPORT = Path(__file__).parents[2] / "support"
captured = partial(capturing.captured, differs=ADAPTER)


@pytest.fixture(autouse=True)
def _support_in_children(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    monkeypatch.setenv("KERAS_BACKEND", "torch")


def steps(run, name):
    return [step for step, _ in run.series(name)]


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".trackhub" not in path.parts)
    return sorted(str(path.relative_to(folder)).partition("tfevents")[0] for path in paths)


def test_lightning_is_one_run_and_keeps_its_loggers_and_folders(monkeypatch):
    source = """
        import sys
        from lightning_model import Model, batches, trainer

        def own_point(model):
            assert [type(each).__name__ for each in model.loggers] == ["TensorBoardLogger"]
            model.logger.experiment.add_scalar("direct", 7.0, 2)

        first = trainer(True, max_epochs=2, default_root_dir=sys.argv[1])
        model = Model(at={2: own_point})
        first.fit(model, batches(), batches(1))
        first.test(model, batches(1), verbose=False)
        bare = trainer(False, max_epochs=1, default_root_dir=sys.argv[1])
        bare.fit(Model(), batches(), batches(1))
        assert bare.logger is None and bare.loggers == []
    """
    done = captured(source, "--to", "tensorboard", to="mlflow", arguments=["ours"])
    python("train.py", "alone")
    assert files_in("ours") == files_in("alone") != []
    first, bare = journals()
    assert steps(first, "loss") == list(range(1, 9)) and steps(first, "val_acc") == [4, 8]
    assert (
        first.series("direct") == [(2, 7.0)] and "test_loss" in first.summary and first.params["lr"] == 0.05
    )
    assert steps(bare, "loss") == [1, 2, 3, 4] and {first.status, bare.status} == {"finished"}
    assert all({each.slot for each in run.artifacts} >= {"last"} for run in (first, bare))
    stored = {run.id: run for run in mlflow_store.stored_runs(Path.cwd())}
    assert [stored[run.id].series["loss"] for run in (first, bare)] == [
        first.series("loss"),
        bare.series("loss"),
    ]
    assert first.id not in [run.id for run in tensorboard_store.stored_runs(Path.cwd())]
    assert "2 Lightning trainings" in last_line(done)


def test_lightning_resumes_its_run_from_a_checkpoint_after_a_failure():
    source = """
        import glob
        from lightning_model import Model, batches, crash, trainer

        saved = glob.glob("lightning_logs/*/checkpoints/*.ckpt")
        model = Model(at={} if saved else {7: crash})
        trainer(True).fit(model, batches(), batches(1), ckpt_path=saved[0] if saved else None)
    """
    captured(source, status=1)
    assert only_journal().status == "failed" and "out of memory" in only_journal().error
    captured(source)
    assert only_journal().status == "finished" and steps(only_journal(), "loss") == list(range(1, 13))


def test_lightning_on_two_spawned_ranks_is_one_run():
    captured("""
        from lightning_model import Model, batches, trainer

        if __name__ == "__main__":
            trainer(True, max_epochs=2, devices=2, strategy="ddp_spawn").fit(Model(), batches(), batches(2))
    """)
    assert only_journal().status == "finished" and steps(only_journal(), "loss") == [1, 2, 3, 4]


def test_transformers_is_one_run_with_the_names_of_its_own_loggers_and_resumes():
    source = """
        import os, sys
        from transformers_tiny import crash_after, trainer

        os.environ.update(MLFLOW_EXPERIMENT_NAME="theirs", MLFLOW_TRACKING_URI="sqlite:///own.db")
        resumes = os.path.exists("output/checkpoint-4")
        arguments = {"run_name": "bert", "save_strategy": "epoch", "eval_strategy": "epoch"}
        # MLflow's callback would begin a new run of its own at a resume, and so one of ours.
        loggers = ["tensorboard"] if resumes else ["tensorboard", "mlflow"]
        own = trainer(*[crash_after(6)] * (not resumes), report_to=loggers, **arguments)
        own.train(resume_from_checkpoint=resumes)
    """
    captured(source, status=1)
    run = only_journal()
    assert (run.project, run.name, run.status) == ("theirs", "bert", "failed")
    assert steps(run, "train/loss") == [1, 2, 3, 4, 5, 6] and "loss" not in run.series_names
    captured(source)
    run = only_journal()
    assert run.status == "finished" and steps(run, "train/loss") == list(range(1, 9))
    assert steps(run, "eval/accuracy") == [4, 8]


def test_transformers_has_each_series_once_under_the_name_that_wandb_has():
    captured("""
        import os
        from transformers_tiny import trainer

        os.environ["WANDB_MODE"] = "offline"
        own = trainer(report_to="wandb", max_steps=2)
        log = own.log
        own.log = lambda logs, *more: log(logs | {"reward": 0.5} if "loss" in logs else logs, *more)
        own.train()
    """)
    run = only_journal()
    names = ("loss", "grad_norm", "learning_rate", "reward", "epoch", "global_step")
    assert set(run.series_names) - {"epoch"} == {f"train/{name}" for name in names}
    assert run.series("train/reward") == [(1, 0.5), (2, 0.5)]


def test_accelerate_with_two_trackers_has_the_steps_of_the_script_or_else_the_rows():
    captured(
        """
        import os
        from accelerate import Accelerator

        os.environ["WANDB_MODE"] = "disabled"
        for trackers in (["tensorboard", "wandb"], ["wandb", "tensorboard"]):
            accelerator = Accelerator(log_with=trackers, project_dir=trackers[0])
            accelerator.init_trackers("demo")
            for row in range(3):
                accelerator.log({"counted": row / 4})
            for row in range(1, 3):
                accelerator.log({"given": row / 4}, step=1000 * row)
            accelerator.end_training()
    """,
        differs=SEVERAL,
    )
    assert [(steps(run, "counted"), steps(run, "given")) for run in journals()] == [
        ([0, 1, 2], [1000, 2000])
    ] * 2


def test_each_keras_model_is_a_run_with_its_own_status():
    done = captured("""
        import keras, numpy

        x = numpy.ones((8, 2), "float32")

        def compiled():
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

        compiled().evaluate(x, x[:, :1], verbose=0)
        first, callbacks = compiled(), [keras.callbacks.ModelCheckpoint("last.keras")]
        first.fit(x, x[:, :1], 4, 2, 0, callbacks, validation_data=(x, x[:, :1]))
        first.evaluate(x, x[:, :1], verbose=0)
        assert len(callbacks) == 1 and keras.saving.load_model("last.keras")
        try:
            crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (1 - epoch))
            compiled().fit(x, x[:, :1], epochs=2, verbose=0, callbacks=[crash])
        except ZeroDivisionError:
            pass
    """)
    first, second = journals()
    assert (first.status, second.status) == ("finished", "failed")
    assert steps(first, "train/loss") == steps(first, "val/loss") == [2, 4] and "test/loss" in first.summary
    assert {each.path.name for each in first.artifacts} == {"last.keras"}
    assert last_line(done) == "captured 2 runs from Keras: 2 Keras trainings."


def test_a_script_with_an_adapter_of_its_own_gets_no_second_one():
    source = """
        from lightning_model import Model, batches, trainer
        from lightning.pytorch.loggers import TensorBoardLogger
        from trackhub.integrations.lightning import TrackhubLogger

        trainer([TensorBoardLogger("logs"), TrackhubLogger()], max_epochs=1).fit(Model(), batches(), batches(1))
    """
    done = captured(source, "--name", "flag")
    assert only_journal().name == "flag" and steps(only_journal(), "loss") == [1, 2, 3, 4]
    assert "logs through trackhub itself" in last_line(done)


def test_two_processes_of_torchrun_are_one_run():
    write_plain_script("""
        import torch.distributed as distributed
        from torch.utils.tensorboard import SummaryWriter

        distributed.init_process_group("gloo")
        with SummaryWriter(f"logs/{distributed.get_rank()}") as writer:
            for step in range(3):
                writer.add_scalar("rank", distributed.get_rank(), step)
        distributed.destroy_process_group()
    """)
    torchrun = Path(sys.executable).with_name("torchrun")
    flags = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    done = command("run", "--to", "none", torchrun, *flags, "--local-addr", "127.0.0.1", "train.py")
    assert only_journal().series("rank") == [(0, 0), (1, 0), (2, 0)] and only_journal().status == "finished"
    assert last_line(done) == "captured 1 run from tensorboard: 3 values."


def test_a_rank_that_imports_no_sdk_still_reports_its_failure():
    write_plain_script("""
        import torch.distributed as distributed

        distributed.init_process_group("gloo")
        if distributed.get_rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter("logs")
            writer.add_scalar("loss", 1, 1)
        distributed.barrier()
        if distributed.get_rank() == 1:
            raise ValueError("the shard is damaged")
        distributed.barrier()
    """)
    flags = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun = [Path(sys.executable).with_name("torchrun"), *flags, "--local-addr", "127.0.0.1"]
    command("run", "--to", "none", *torchrun, "train.py", status=1)
    assert only_journal().status == "failed"
    assert only_journal().error.startswith("Rank 1 failed first:")
    assert only_journal().error.endswith("ValueError: the shard is damaged\n")
