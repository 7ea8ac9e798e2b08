"""The Lightning logger in a Fabric loop."""

from pathlib import Path

import pytest
import tensorboard_store
import torch
from lightning import Fabric
from scripts import python, script
from which_run import check_which_run

import trackhub
from trackhub.integrations.lightning import TrackhubLogger


def fabric_with(run="project", **arguments):
    logger = TrackhubLogger(run, **{"trackers": [], **arguments} if run == "project" else {})
    return Fabric(accelerator="cpu", loggers=logger), logger


@pytest.mark.essential
def test_a_tracker_gets_the_values_at_the_users_steps(warnings):
    fabric, logger = fabric_with(trackers={"tensorboard": {"inline": True}})
    logger.log_hyperparams({"lr": 0.25})
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.25))
    losses = []
    for step in range(4):
        optimizer.zero_grad()
        fabric.backward(loss := model(torch.ones(1)).square().sum())
        optimizer.step()
        fabric.log_dict({"loss": loss}, step=step)
        losses.append((step, loss.item()))
    fabric.log("val_loss", 0.5, step=1)
    assert logger.run.global_step == 3
    logger.finalize("success")
    [stored] = tensorboard_store.stored_runs(Path())
    assert (stored.status, stored.params["lr"]) == ("finished", 0.25)
    assert stored.series == {"loss": losses, "val_loss": [(1, 0.5)]} and warnings() == []


@pytest.mark.essential
def test_without_steps_a_name_that_comes_again_begins_one(warnings):
    fabric, logger = fabric_with()
    for index in range(3):
        fabric.log("loss", index)
        fabric.log("lr", 0.5)
        logger.log_image("sample", [torch.zeros(2, 2)])
        logger.log_image("sample", [torch.zeros(2, 2)])
    fabric.log_dict({"val_loss": 1.0})
    logger.finalize("failed")
    recorded = trackhub.read(logger.run.id)
    assert recorded.series("loss") == [(1, 0), (2, 1), (3, 2)] and len(recorded.series("lr")) == 3
    assert (recorded.series("val_loss"), recorded.status, warnings()) == ([(3, 1.0)], "failed", [])


@pytest.mark.parametrize("whose", ["the logger's", "the user's"])
@pytest.mark.essential
def test_a_loaded_state_continues_the_run(whose):
    fabric, first = fabric_with()
    for step in (1, 2, 3):
        fabric.log("loss", -step, step=step)
        if step == 2:
            fabric.save("last.ckpt", {"trackhub": first})
    first.finalize("failed")

    fabric, second = fabric_with(
        trackhub.start(id=first.run.id, trackers=[]) if "user" in whose else "project"
    )
    second.log_hyperparams({"attempt": 2})
    fabric.load("last.ckpt", {"trackhub": second})
    fabric.log("loss", 3)
    fabric.log("loss", 4, step=4)
    fabric.load("last.ckpt", {"trackhub": second})  # As for a test of the best weights.
    second.finalize("success")
    recorded = trackhub.read(first.run.id)
    assert recorded.series("loss") == [(1, -1), (2, -2), (3, 3), (4, 4)] and recorded.params["attempt"] == 2
    assert recorded.status == ("running" if "user" in whose else "finished")
    second.run.finish()


def test_an_evaluation_at_step_0_begins_the_curve_and_a_second_loop_goes_on():
    fabric, logger = fabric_with()
    fabric.log("val_loss", 0.9, step=0)
    for steps in (1, 2), (None, None):
        for step in steps:
            fabric.log("loss", 1.0, step=step)
        fabric.log("val_loss", 0.5)
        logger.finalize("success")
    recorded = trackhub.read(logger.run.id)
    assert [step for step, _ in recorded.series("loss")] == [1, 2, 3, 4]
    assert recorded.series("val_loss") == [(0, 0.9), (2, 0.5), (4, 0.5)]


def test_params_alone_make_a_run():
    _, logger = fabric_with()
    logger.log_hyperparams(config := {"layers": [1]})
    config["layers"].append(2)
    logger.finalize("success")
    assert trackhub.read(logger.run.id).params == {"layers": [1]}


def test_two_forked_ranks_give_one_finished_run():
    script("""
        from lightning import Fabric
        from trackhub.integrations.lightning import TrackhubLogger

        def train(fabric):
            fabric.log("rank", fabric.global_rank, step=1)

        logger = TrackhubLogger("project", trackers=[])
        Fabric(accelerator="cpu", strategy="ddp_fork", devices=2, loggers=logger).launch(train)
    """)
    [recorded] = [trackhub.read(path.name) for path in Path(".trackhub").iterdir() if path.is_dir()]
    assert (recorded.status, recorded.series("rank")) == ("finished", [(1, 0)])


def test_the_example_ends_its_run_with_the_script(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(Path(__file__).parents[3] / "examples/trainers/train_fabric.py")
    [stored] = tensorboard_store.stored_runs(Path())
    assert stored.status == "finished" and "last.ckpt" in stored.files
    assert [step for step, _ in stored.series["train/loss"]] == list(range(1, 51))


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        fabric, logger = fabric_with(**arguments)
        if Path("saved").exists():
            fabric.load("saved/last.ckpt", {"trackhub": logger})
        for step in range(logger.experiment.global_step + 1, 13):
            fabric.log("loss", 1 / step)
            fabric.save("saved/last.ckpt", {"trackhub": logger})
        logger.finalize("success")

    check_which_run(job, "loss")


def test_scoring_a_loaded_state_hides_nothing():
    fabric, first = fabric_with()
    for step in (1, 2, 3):
        fabric.log("loss", -step)
        fabric.save(f"{step}.ckpt", {"trackhub": first})
    first.finalize("failed")
    fabric, second = fabric_with()
    fabric.load("1.ckpt", {"trackhub": second})
    fabric.log("test_loss", 0.5)
    fabric.log("loss", 0.25)
    second.finalize("success")
    recorded = trackhub.read(first.run.id)
    assert recorded.status == "failed"
    assert sorted(recorded.series("loss")) == [(1, -1), (1, 0.25), (2, -2), (3, -3)]
    assert recorded.series("test_loss") == [(1, 0.5)]


def test_once_an_optimizer_has_stepped_the_first_row_after_a_load_is_training():
    fabric, first = fabric_with()
    fabric.log("loss", 2)
    fabric.save("last.ckpt", {"trackhub": first})
    first.finalize("failed")
    fabric, second = fabric_with()
    fabric.load("last.ckpt", {"trackhub": second})
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1).step()
    fabric.log("loss", 1)
    assert trackhub.read(first.run.id).series("loss") == [(1, 2), (2, 1)]
    second.finalize("success")
