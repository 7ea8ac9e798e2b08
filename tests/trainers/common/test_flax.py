"""A real NNX model, saved by a real Orbax manager."""

import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from pages import run_page
from scripts import eventually, python, write_script
from tensorboard_store import stored_runs
from which_run import check_which_run

import trackhub
from trackhub.callbacks import Limit
from trackhub.integrations.flax import TrackhubCheckpointer

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_flax.py"
INPUTS = numpy.random.default_rng(0).normal(size=(8, 2)).astype("float32")
SGD = optax.sgd(0.1)
TINY = ocp.args.StandardSave({"weights": numpy.ones(2)})


@nnx.jit
def update(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: (model(INPUTS) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def manager_of(folder="saved", **options):
    return ocp.CheckpointManager(Path(folder).absolute(), options=ocp.CheckpointManagerOptions(**options))


def own(manager, **arguments):
    return TrackhubCheckpointer("project", manager=manager, **{"trackers": [], **arguments})


def models(run):
    return {each.slot: each for each in trackhub.read(run.id).artifacts}


def held_back(gate, error=None):
    """A manager whose saves are written, and then not finished until `gate` is set."""

    def wait():
        assert gate.wait(240)
        if error:
            raise error

    return manager_of(async_options=ocp.AsyncOptions(post_finalization_callback=wait))


@pytest.mark.parametrize(("mode", "best"), [("min", 4), ("max", 2)])
def test_a_tracker_gets_the_loop_and_the_best_folder(mode, best, warnings):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer, losses, kernels = nnx.Optimizer(model, SGD, wrt=nnx.Param), [], {}
    manager = manager_of(max_to_keep=1, step_prefix="step")
    checkpointer = own(manager, metric="val/loss", mode=mode, trackers={"tensorboard": {"inline": True}})
    with manager, checkpointer as run:
        for step, score in enumerate([None, 3.0, None, 1.0, 2.0], 1):
            losses.append(update(model, optimizer))
            run.step({"train/loss": losses[-1], **({"val/loss": score} if score else {})})
            assert checkpointer.save(step, args=ocp.args.StandardSave(nnx.state(model)))
            kernels[step] = model.kernel[...].tolist()

    [stored] = stored_runs(".")
    assert stored.status == "finished" and stored.series["train/loss"] == list(
        enumerate(map(float, losses), 1)
    )
    assert stored.summary["best_step/val/loss"] == best
    for slot, step in ("best", best), ("last", 5):
        restored = ocp.StandardCheckpointer().restore(models(run)[slot].path / "default", nnx.state(model))
        assert restored["kernel"][...].tolist() == kernels[step]
    assert warnings() == []


def test_training_goes_on_while_orbax_finishes_and_the_checkpoint_keeps_its_step():
    gate = threading.Event()
    checkpointer = own(manager := held_back(gate), metric="loss", mode="min")
    with manager, checkpointer as run:
        try:
            run.step({"loss": 2.0})
            assert checkpointer.save(1, args=TINY)
            run.step({"loss": 1.0})
            assert not checkpointer.save(1, args=TINY) and not models(run)
        finally:
            gate.set()
        best = eventually(lambda: models(run).get("best"))
    assert (best.step, best.metadata["score"]) == (1, 2.0)


def test_a_failed_save_is_not_logged_and_fails_the_run():
    (gate := threading.Event()).set()
    checkpointer = own(held_back(gate, OSError("the disk is full")))
    with pytest.raises(Exception, match="the disk is full"), checkpointer as run:
        checkpointer.save(1, args=TINY)
    assert trackhub.read(run.id).status == "failed" and not models(run)


@pytest.mark.parametrize(("failure", "status"), [(RuntimeError, "failed"), (KeyboardInterrupt, "killed")])
def test_a_broken_loop_resumes_its_run_and_its_best(failure, status, warnings):
    def train(losses):
        checkpointer = own(manager := manager_of(), metric="loss", mode="min", name="job")
        with manager, checkpointer as run:
            for loss in losses:
                run.step({"loss": loss})
                if loss < 0:
                    raise failure
                args = ocp.args.Composite(state=TINY)
                checkpointer.save(run.global_step, args=args, custom_metadata={"own": 1})
        assert manager.metadata(run.global_step).custom_metadata["own"] == 1

    with pytest.raises(failure):
        train([2.0, 1.0, -1.0])
    [journal] = Path(".trackhub").glob("*/journal")
    assert trackhub.read(journal.parent.name).status == status
    train([3.0])
    run = trackhub.read(journal.parent.name)
    assert (run.status, run.series("loss")) == ("finished", [(1, 2.0), (2, 1.0), (3, 3.0)])
    assert {slot: each.step for slot, each in models(run).items()} == {"best": 2, "last": 3}
    assert warnings() == []


def test_an_unfinished_epoch_is_repeated():
    with manager_of() as manager, (checkpointer := own(manager, checkpoints=False)) as run:
        for epoch in run.epochs(2):
            run.step()
            checkpointer.save(epoch, args=TINY, epoch_done=epoch == 0)
    with manager_of() as manager, own(manager) as resumed:
        assert (resumed.id, resumed.global_step, list(resumed.epochs(3))) == (run.id, 2, [1, 2])
    assert not models(run)


def test_the_users_run_stays_open_and_takes_the_step_of_older_checkpoints():
    with manager_of() as manager, trackhub.start(trackers=[], plugins=[Limit(steps=9)]) as run:
        manager.save(7, args=TINY)
        manager.wait_until_finished()
        with (checkpointer := TrackhubCheckpointer(run, manager=manager)):
            while not checkpointer.should_stop():
                run.step({"loss": 1.0})
        recorded = trackhub.read(run.id)
        assert (recorded.status, recorded.series("loss")) == ("running", [(8, 1.0), (9, 1.0)])


def test_a_checkpoint_that_the_manager_drops_at_once_is_left_out(warnings):
    manager = manager_of(max_to_keep=1, best_fn=lambda metrics: metrics["loss"], best_mode="min")
    with manager, (checkpointer := own(manager)) as run:
        for loss in 1.0, 2.0:
            run.step()
            checkpointer.save(run.global_step, args=TINY, metrics={"loss": loss})
    assert [models(run)["last"].step] == list(manager.all_steps()) == [1]
    assert warnings() == []


def test_mistakes_are_reported(warnings):
    manager = manager_of()
    with pytest.raises(ValueError, match="mode="):
        own(manager, metric="loss")
    with pytest.raises(trackhub.SetupError, match="with checkpointer"):
        own(manager).save(1, args=TINY)
    with manager, (checkpointer := own(manager, metric="los", mode="min")) as run:
        run.step({"loss": 1.0})
        checkpointer.save(1, args=TINY)
    [warning] = warnings()
    assert "Did you mean 'loss'" in warning and set(models(run)) == {"last"}


def test_two_processes_give_one_run_and_stop_together():
    script = write_script("""
        import functools, jax, numpy
        from jaxlib import _jax

        # Left to itself, JAX looks for a cloud's cluster, and gloo uses the address of the host's name.
        jax.config.update("jax_platforms", "cpu")
        _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        address, rank = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        import orbax.checkpoint as ocp
        from trackhub.callbacks import Limit
        from trackhub.integrations.flax import TrackhubCheckpointer

        manager = ocp.CheckpointManager(os.path.abspath("saved"))
        plugins = [Limit(steps=2)] if jax.process_index() else []
        with manager, (checkpointer := TrackhubCheckpointer(manager=manager, trackers=[], plugins=plugins)) as run:
            while not checkpointer.should_stop():
                run.step({"rank": run.rank})
                checkpointer.save(run.global_step, args=ocp.args.StandardSave({"weights": numpy.ones(2)}))
        print(run.rank, run.global_step)
    """)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen([sys.executable, script, address, rank], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        assert [each.communicate()[0].split()[-2:] for each in processes] == [["0", "2"], ["1", "2"]]
    finally:
        for each in processes:
            each.kill()
    [journal] = Path(".trackhub").glob("*/journal")
    run = trackhub.read(journal.parent.name)
    assert (run.series("rank"), models(run)["last"].step) == ([(1, 0), (2, 0)], 2)
    assert run.summary["stop_reason"] == "requested by process 1"


def test_the_example_resumes_in_a_new_process(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(EXAMPLE, 20)
    python(EXAMPLE, 30)
    [stored] = stored_runs(".")
    losses = dict(stored.series["train/loss"])
    assert [step for step, _ in stored.series["train/loss"]] == list(range(1, 31))
    assert stored.status == "finished" and losses[21] < losses[1] / 4


def test_the_page_and_its_second_launch(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    given = {
        "model": nnx.Linear(2, 1, rngs=nnx.Rngs(0)),
        "train_step": lambda _: 1.0,
        "evaluate": lambda _: 2.0,
    }
    first, second = (
        run_page("flax.md", containing="TrackhubCheckpointer", manager=manager_of(), **given)["run"]
        for _ in range(2)
    )
    assert first.id == second.id and len(trackhub.read(second.id).series("train/loss")) == 1000
    assert {slot: each.step for slot, each in models(second).items()} == {"best": 100, "last": 1000}


def test_a_manager_that_cannot_tell_its_folders_costs_one_warning(warnings):
    class Renamed:
        def __getattr__(self, name):
            if name == "_get_read_step_directory":
                raise AttributeError(name)
            return getattr(manager, name)

    with manager_of() as manager, (checkpointer := own(Renamed())) as run:
        assert checkpointer.save(1, args=TINY) and checkpointer.save(2, args=TINY)
    [warning] = warnings()
    assert f"{ocp.__version__}, so no checkpoint is logged" in warning and not models(run)


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        checkpointer = own(
            manager := manager_of(enable_async_checkpointing=False), checkpoints=False, **arguments
        )
        with manager, checkpointer as run:
            for step in range(run.global_step + 1, 13):
                run.step({"loss": 1 / step})
                checkpointer.save(step, args=TINY)

    check_which_run(job, "loss")
