"""Lightning beyond a plain `fit`: config tools, the Tuner, evaluations around training, pictures and tables."""

import re
import sys
from pathlib import Path

import lightning
import numpy
import pytest
import tensorboard_store
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from lightning_model import QUIET, Model, batches, steps_of, trainer
from pages import run_page

import trackhub
from trackhub.integrations.lightning import TrackhubLogger
from trackhub.testing import Recorder

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
LOGGER = "trackhub.integrations.lightning.TrackhubLogger"


@pytest.fixture(autouse=True)
def _no_unexpected_warning(caplog, monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.name == "trackhub"] == []


class WithData(Model):
    def __init__(self, lr: float = 0.05):
        super().__init__(lr)

    def train_dataloader(self):
        return batches()


def launch(config, monkeypatch):
    Path("job.yaml").write_text(config, encoding="utf-8")
    options = ["--trainer.accelerator=cpu", "--trainer.max_epochs=1", "--trainer.log_every_n_steps=1"]
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config=job.yaml", *options])
    return LightningCLI(WithData, seed_everything_default=False, trainer_defaults=QUIET).trainer


@pytest.mark.essential
def test_the_pages_yaml_launched_twice_gives_two_runs_with_a_folder_each(monkeypatch):
    page = (Path(__file__).parents[3] / "docs/trainers/lightning.md").read_text(encoding="utf-8")
    [config] = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    runs = [trackhub.read(launch(config, monkeypatch).logger.run.id) for _ in range(2)]
    assert runs[0].id != runs[1].id and not Path("config.yaml").exists()
    for run in runs:
        assert (run.project, run.tags, run.status) == ("digits", ("baseline",), "finished")
        assert steps_of(run, "loss") == [1, 2, 3, 4]
        folder = Path(run.project, run.name)
        assert (folder / "checkpoints/epoch=0-step=4.ckpt").exists()
        assert yaml.safe_load((folder / "config.yaml").read_bytes())["model"]["lr"] == 0.05


def test_each_launch_of_a_job_with_an_id_keeps_its_config(monkeypatch):
    config = {"trainer": {"logger": {"class_path": LOGGER, "init_args": {"project": "p", "id": "job"}}}}
    for _ in range(2):
        launch(yaml.safe_dump(config), monkeypatch)
    assert {each.name for each in Path("p/job").iterdir()} == {"checkpoints", "config.yaml", "config-2.yaml"}
    assert steps_of(trackhub.read("job"), "loss") == [1, 2, 3, 4]


def test_hydra_builds_the_logger():
    from hydra.utils import instantiate

    logger = instantiate({
        "_target_": LOGGER, "project": "p", "tags": ["a"], "config": {"data": {"folds": [1, 2]}},
        "trackers": {"tensorboard": {"inline": True}},
        "plugins": [{"_target_": "trackhub.callbacks.Limit", "steps": 2}],
    })  # fmt: skip
    trainer(logger).fit(Model(), batches())
    recorded, [stored] = trackhub.read(logger.run.id), tensorboard_store.stored_runs(Path())
    assert (recorded.project, recorded.tags, recorded.params["data"]) == ("p", ("a",), {"folds": [1, 2]})
    assert [step for step, _ in stored.series["loss"]] == [1, 2]


def test_the_folder_of_a_named_run_has_its_name_and_the_start_of_its_id():
    logger = TrackhubLogger("p", name="wide/net")
    trainer(logger, max_epochs=1).fit(Model(), batches())
    [folder] = Path("p").glob(f"wide_net-*-{logger.run.id[:4]}/checkpoints")
    recorded = trackhub.read(logger.run.id)
    assert (recorded.name, recorded.params["trainer"]["checkpoint_dir"]) == (
        "wide/net",
        str(folder.absolute()),
    )


@pytest.mark.essential
def test_a_validation_before_training_begins_the_curves_at_each_launch():
    for _ in range(2):
        fitter, model = trainer(TrackhubLogger(id="job"), max_epochs=2, enable_checkpointing=False), Model()
        [before] = fitter.validate(model, batches(2), verbose=False)
        fitter.fit(model, batches(), batches(2))
        recorded = trackhub.read("job")
        # Starting over takes back the first launch's point at step 0 too.
        assert steps_of(recorded, "val_loss") == [0, 4, 8]
        assert steps_of(recorded, "loss") == list(range(1, 9))
        assert recorded.series("val_loss")[-3] == (0, before["val_loss"])
        assert recorded.summary["val_loss"] == recorded.series("val_loss")[-1][1]


def test_a_trainer_that_tests_from_a_callback_adds_a_curve():
    recorder = Recorder()
    logger = TrackhubLogger(plugins=[recorder])
    testing = LambdaCallback(
        on_train_epoch_end=lambda *_: trainer(logger).test(Model(lr=9), batches(2), verbose=False)
    )
    trainer(logger, max_epochs=2, callbacks=[testing]).fit(Model(), batches(), batches(2))
    recorded = trackhub.read(logger.run.id)
    assert (steps_of(recorded, "test_loss"), steps_of(recorded, "loss")) == ([4, 8], list(range(1, 9)))
    assert (recorded.params["lr"], recorder.hooks.count("on_run_end")) == (0.05, 1)
    assert [each.step for each in recorded.artifacts] == [8]


@pytest.mark.parametrize("how", [pytest.param("tuner", marks=pytest.mark.essential), "callback"])
def test_the_param_is_the_rate_that_the_finder_chose(how):
    recorder, used = Recorder(), []
    model = Model(lr=123.0)
    watcher = LambdaCallback(
        on_train_start=lambda fitter, _: used.append(fitter.optimizers[0].param_groups[0]["lr"])
    )
    # The loss on random batches jumps, which the finder could take for divergence and so choose no rate.
    search = {"max_lr": 0.1, "early_stop_threshold": None}
    finder = [LearningRateFinder(num_training_steps=16, **search)] if how == "callback" else []
    fitter = trainer(TrackhubLogger(plugins=[recorder]), max_epochs=1, callbacks=[watcher, *finder])
    if how == "tuner":
        Tuner(fitter).lr_find(model, batches(20), num_training=16, **search)
    fitter.fit(model, batches(20))
    told = [call.arguments["params"].get("lr") for call in recorder.calls if call.hook == "on_params"]
    assert [each for each in told if each] == used == [model.hparams.lr] and used[0] <= 0.1


@pytest.mark.essential
def test_pictures_and_tables_take_the_arguments_of_wandblogger(caplog, warnings):
    def log(model):
        model.logger.log_image("digits", [torch.rand(3, 4, 4), numpy.zeros((4, 4))], caption=["one", "two"])
        model.logger.log_image(key="single", images=[torch.rand(3, 4, 4)], step=40, masks=[None])
        model.logger.log_text(key="samples", columns=["prompt", "answer"], data=[["a", "b"]])

    recorder = Recorder()
    logger = TrackhubLogger(plugins=[recorder])
    trainer(logger, max_epochs=1).fit(Model(at={2: log}), batches())
    logger.log_table("errors", ["digit", "count"], [[7, 2]])
    logger.finalize("success")
    calls = [call.arguments["media"] for call in recorder.calls if call.hook == "on_media"]
    media = {(each.name, each.step): each.value for each in calls}
    assert media.keys() == {("digits/0", 2), ("digits/1", 2), ("single", 40), ("samples", 2), ("errors", 4)}
    assert (media["digits/1", 2].caption, media["digits/0", 2].width) == ("two", 4)
    assert (media["samples", 2].columns, media["errors", 4].rows) == (["prompt", "answer"], [[7, 2]])
    assert ["masks=" in each for each in warnings()] == [True]
    caplog.clear()


def test_a_release_outside_the_range_costs_one_warning(monkeypatch, caplog, warnings):
    monkeypatch.setattr(lightning, "__version__", "2.1.4")
    TrackhubLogger(), TrackhubLogger()
    assert ["lightning 2.1.4 is not supported" in each for each in warnings()] == [True]
    caplog.clear()


def test_the_pages_code_runs():
    variables = run_page("lightning.md", model=Model(), train=batches(), val=batches(2))
    recorded = trackhub.read(variables["logger"].run.id)
    assert (recorded.project, steps_of(recorded, "val_loss")) == ("digits", [0, 4, 8, 12])
