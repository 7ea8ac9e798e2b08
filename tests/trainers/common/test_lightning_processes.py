"""Lightning's Trainer in scripts: two ranks, a resume in a new process, and the example."""

import os
import re
from pathlib import Path

import pytest
import tensorboard_store
from scripts import python, script

import trackhub

ROOT = Path(__file__).parents[3]

TWO_RANKS = """
    import signal
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning_model import Model, batches, crash, trainer
    from trackhub.integrations.lightning import TrackhubLogger

    def stop_on_rank_1(model):
        if model.global_rank == 1:
            model.logger.experiment.request_stop("rank 1 has had enough")

    def crash_on_rank_1(model):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        model.trainer.strategy.barrier()
        if model.global_rank == 1:
            crash(model)
        signal.pause()  # Until the launcher kills this rank.

    class Reporting(Model):
        def on_train_end(self):
            with open(f"rank-{self.global_rank}", "w") as file:
                print(self.global_step, file=file)

    if __name__ == "__main__":
        strategy, plan = sys.argv[1:]
        logger = TrackhubLogger("project", trackers=[])
        logger.log_hyperparams({"strategy": strategy})
        model = Reporting(at={"stop": {7: stop_on_rank_1}, "crash": {6: crash_on_rank_1}}[plan])
        fitter = trainer(
            logger, strategy=strategy, devices=2, log_every_n_steps=2,
            callbacks=[ModelCheckpoint("saved", save_last=True)],
        )
        fitter.fit(model, batches(8), batches(2), ckpt_path="last")
        if strategy == "ddp_spawn":
            trainer(logger).test(model, batches(2), verbose=False)
        logger.experiment.log_summary({"afterwards": 1})
        logger.finalize("success")
"""


@pytest.fixture(autouse=True)
def _scripts_find_the_model(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))


def steps_of(recorded, name):
    return [step for step, _ in recorded.series(name)]


def the_only_run(dir=".trackhub"):
    [folder] = [path for path in Path(dir).iterdir() if path.is_dir()]
    return trackhub.read(folder.name, dir=dir)


def assert_one_run_with_an_agreed_stop(strategy):
    output = script(TWO_RANKS, strategy, "stop").stderr
    recorded = the_only_run()
    assert [Path(f"rank-{rank}").read_text(encoding="utf-8") for rank in (0, 1)] == ["8\n", "8\n"]
    assert (recorded.status, recorded.summary["stop_reason"]) == ("finished", "rank 1 has had enough")
    assert [step for step, _ in recorded.series("loss")] == [2, 4, 6, 8]
    assert recorded.series("epoch") == [(4, 0), (8, 1)]
    assert (recorded.params["strategy"], recorded.summary["afterwards"]) == (strategy, 1)
    assert [(each.slot, each.step) for each in recorded.artifacts] == [("last", 8)]
    begins_or_ends = r"trackhub: run \S+ (goes to |has started|finished\. )"
    assert all(re.search(begins_or_ends, line) for line in output.splitlines() if "trackhub: " in line)
    assert not list(Path(os.environ["TMPDIR"]).glob("trackhub-*.json"))
    return recorded


def test_two_ranks_from_the_ddp_launcher():
    assert_one_run_with_an_agreed_stop("ddp")


def test_forked_ranks_fail_and_spawned_ranks_resume_their_run():
    assert "out of memory" in script(TWO_RANKS, "ddp_fork", "crash", status=1).stderr
    failed = the_only_run()
    assert (failed.status, [step for step, _ in failed.series("loss")]) == ("failed", [2, 4])
    assert failed.error.startswith("Rank 1 failed first:")
    assert "out of memory" in failed.error
    assert "test_loss" in assert_one_run_with_an_agreed_stop("ddp_spawn").summary


def test_forked_ranks_add_to_the_users_run_and_outlive_a_fault_on_one_rank():
    output = script("""
        from lightning_model import Model, batches, trainer
        from trackhub.callbacks import Limit
        from trackhub.integrations.lightning import TrackhubLogger, _steps

        with trackhub.start(trackers=[]) as run:
            logger = TrackhubLogger(run)
            for _ in range(2):
                trainer(logger, strategy="ddp_fork", devices=2, max_epochs=1).fit(Model(), batches())

        def break_rank_1(model):
            if model.global_rank == 1:
                _steps.TrainerSteps.completed = None

        logger = TrackhubLogger(trackers=[], dir="faulty", plugins=[Limit(steps=3)])
        fitter, model = trainer(logger, strategy="ddp_fork", devices=2), Model(at={2: break_rank_1})
        fitter.validate(model, batches(2), verbose=False)
        fitter.fit(model, batches(8), batches(2))
    """).stderr
    recorded = the_only_run()
    assert (recorded.status, steps_of(recorded, "loss")) == ("finished", [1, 2, 3, 4])
    assert [(each.slot, each.step) for each in recorded.artifacts] == [("last", 4)]

    faulty = the_only_run("faulty")
    assert (faulty.status, output.count("The adapter failed")) == ("finished", 1)
    assert (steps_of(faulty, "loss"), steps_of(faulty, "val_loss")) == ([1, 2, 3], [0, 3])
    assert Path("lightning_logs", faulty.name, "checkpoints").is_dir()


def test_pytorch_lightning_alone_is_enough():
    script("""
        sys.modules["lightning"] = None
        import pytorch_lightning
        from trackhub.integrations.lightning import TrackhubLogger

        assert issubclass(TrackhubLogger, pytorch_lightning.loggers.Logger)
    """)


def test_the_example_reaches_a_tracker_through_its_worker(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(ROOT / "examples/trainers/train_lightning.py")
    [stored] = tensorboard_store.stored_runs(Path())
    assert stored.status == "finished" and stored.summary["test/acc"] > 0.8
    assert len(stored.series["val/acc"]) == 3 and any(name.endswith(".ckpt") for name in stored.files)
