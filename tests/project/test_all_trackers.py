"""The same run in all four real trackers, whatever happens to the trainer."""

import io
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from all_stores import STORES, only_run
from scripts import command, descendants, eventually, have_ended, python, running, script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trackhub

EXAMPLES = Path(__file__).parents[2] / "examples"


def close_to(series):
    """TensorBoard stores float32."""
    return [(step, pytest.approx(value, rel=1e-6)) for step, value in series]


def test_the_demo_leaves_the_same_run_in_every_tracker():
    done = python(EXAMPLES / "digits.py", "--epochs", "3")
    assert "left out" not in done.stderr and "tried again" not in done.stderr
    runs = only_run()
    loss, accuracy = (runs["mlflow"].series[name] for name in ("train/loss", "val/acc"))
    assert [step for step, _ in loss] == list(range(1, 67))
    assert [step for step, _ in accuracy] == [22, 44, 66]
    assert [f"{value:.3f}" for _, value in accuracy] == [
        line.split()[-1] for line in done.stdout.splitlines()
    ]
    best_step, best = max(accuracy, key=lambda point: point[1])
    assert best > 0.85
    for tracker, run in runs.items():
        assert (run.id, run.name, run.status) == (runs["mlflow"].id, "lr-0.01", "finished"), tracker
        assert (run.series["train/loss"], run.series["val/acc"]) == (close_to(loss), close_to(accuracy)), (
            tracker
        )
        assert run.series["epoch"] == [(22, 0), (44, 1), (66, 2)], tracker
        assert [float(run.params[name]) for name in ("lr", "epochs", "batch_size")] == [0.01, 3, 64], tracker
        assert float(run.summary["best/val/acc"]) == pytest.approx(best), tracker
        saved = [torch.load(io.BytesIO(data))["trackhub"]["clock"]["step"] for data in run.files["last.pt"]]
        assert {best_step, 66} <= set(saved), tracker
    command("verify", runs["mlflow"].id)


@pytest.mark.slow
def test_a_learner_two_actors_and_an_evaluator_are_one_run_in_every_tracker():
    assert "lacks" not in python(EXAMPLES / "actors.py").stderr
    (recorded,) = trackhub.runs()
    assert {name: role.statuses for name, role in recorded.roles.items()} == {
        "actor": ("finished", "finished"),
        "evaluator": ("finished",),
    }
    assert [len(recorded.series(name)) for name in ("actor0/reward", "eval/reward")] == [40, 4]
    command("edit", recorded.id, "--name", "renamed")
    with trackhub.join("renamed", role="tester") as run:
        run.log({"test/reward": 0.5})
        run.log_summary({"best/eval/reward": 1.0})
    recorded = trackhub.read("renamed")
    for tracker, run in only_run().items():
        assert (run.name, run.status) == ("renamed", "finished"), tracker
        for name in ("guess", "actor0/reward", "actor1/reward", "eval/reward", "test/reward"):
            assert run.series[name] == close_to(recorded.series(name)), (tracker, name)
        assert float(run.summary["best_step/eval/reward"]) == 40, tracker
        assert float(run.summary["best/eval/reward"]) == 1.0, tracker
        assert Path("guess-40.txt").read_bytes() in run.files["guess-40.txt"], tracker
    command("verify", recorded.id)


def test_the_demos_unmodified_script_reaches_the_other_three_trackers():
    done = command("run", "--to", "dvclive,mlflow,wandb", "--", sys.executable, EXAMPLES / "unmodified.py")
    assert done.stderr.endswith("trackhub: captured 1 run from tensorboard: 102 values.\n")
    events = EventAccumulator("runs/unmodified").Reload()
    loss = [(each.step, each.value) for each in events.Scalars("train/loss")]
    assert len(loss) == 100
    for tracker in ("dvclive", "mlflow", "wandb"):
        (run,) = STORES[tracker].stored_runs(Path.cwd())
        assert (run.name, run.status, run.series["train/loss"]) == ("unmodified", "finished", loss), tracker
        assert set(run.media) == {"digit", "weights"}, tracker
    command("verify", run.id)


def test_after_kill_9_every_tracker_gets_every_call_and_no_process_is_left():
    source = """
        run = trackhub.start("killed")
        for step in range(1, 501):
            run.step({"loss": float(step)})
        assert not {"dvclive", "mlflow", "tensorboard", "wandb"} & set(sys.modules)
        print(flush=True)
        input()
    """
    with running(source) as trainer:
        workers = descendants(trainer.pid)
    eventually(lambda: have_ended(workers))
    for tracker, run in only_run().items():
        assert run.series["loss"] == [(step, step) for step in range(1, 501)], tracker
        assert run.status == "killed", tracker
    assert command("sync").stdout == "Nothing is pending.\n"


def test_a_preempted_job_relaunched_with_the_same_command_is_one_run():
    launch = (EXAMPLES / "preempted.py", "job-1", "--preempt-at", "13")
    python(*launch, status=-signal.SIGKILL)
    python(*launch)
    curve = [(step, (3 * 0.8**step) ** 2) for step in range(1, 21)]
    for tracker, run in only_run().items():
        # MLflow and W&B cannot delete, so they also keep the three steps that were lost with the job.
        expected = sorted(curve + curve[10:13]) if tracker in ("mlflow", "wandb") else curve
        assert (sorted(run.series["loss"]), run.status) == (close_to(expected), "finished"), tracker
    command("verify", "job-1")


def test_every_kind_of_number_and_a_late_upload_reach_one_run_in_all_four(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    script("""
        import jax.numpy as jnp, numpy as np, torch

        values = {"jax": jnp.float32(1), "jax_bf16": jnp.ones(1, jnp.bfloat16), "numpy": np.float32(1)}
        values |= {"grad": torch.ones(1, requires_grad=True), "bf16": torch.tensor(1.0).bfloat16()}
        with trackhub.start("numbers", id="numbers") as run:
            run.step({**values, "bool": True, "int": 1, "none": None, "vector": jnp.ones(2)})
        with trackhub.start(id="numbers") as run:
            run.log_artifact(__file__)
    """)
    names = ["jax", "jax_bf16", "numpy", "grad", "bf16", "bool", "int", "vector/0", "vector/1"]
    for tracker, run in only_run().items():
        assert run.series == {name: [(1, 1)] for name in names}, tracker
        assert (run.status, len(run.files["train.py"])) == ("finished", 1), tracker


def test_a_run_recorded_without_any_sdk_is_moved_and_sent_to_all_four():
    script("""
        for sdk in ("dvclive", "mlflow", "tensorboard", "wandb"):
            sys.modules[sdk] = None
        with trackhub.start("out/exp", id="air-gapped", config={"lr": 0.1}) as run:
            names = ["loss", "mem (MB)", "val/recall@10", "val/recall#10"]
            names += ["time", "time/load", "step", "../x", "n" * 300]
            run.log({name: float(value) for value, name in enumerate(names)}, step=100)
            run.log({"early": 0.5}, step=1)
            run.log_artifact(__file__, name="epoch=1-step=5")
            raise SystemExit(1)
    """, status=1)  # fmt: skip
    shutil.copytree(".trackhub/air-gapped", "elsewhere/received")
    command("sync", "received", "--to", ",".join(STORES), cwd="elsewhere")
    for tracker, run in only_run("elsewhere").items():
        assert sorted(run.series.values()) == [[(1, 0.5)], *([(100, value)] for value in range(9))], tracker
        assert (run.status, run.files["train.py"]) == ("failed", [Path("train.py").read_bytes()]), tracker
    assert {path.name for path in Path().iterdir()} == {".trackhub", "elsewhere", "train.py"}
    assert trackhub.read("elsewhere/received").status == "failed"
