"""Real Ray Train jobs. Each starts several processes, so each test checks much."""

from ray_cluster import local_ray

# isort: split
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import mlflow_store
import pytest
import ray.train
import tensorboard_store
from any_adapter import break_, check_version_warning, from_yaml
from internals import hide
from pages import run_page
from pickles import finished_steps, load
from ray.train.torch import TorchTrainer
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from scripts import python
from state_files import saved_by

import trackhub
from trackhub.callbacks import Limit
from trackhub.integrations.ray import TrackhubTracker, _reports, report_step, stop_requested
from trackhub.integrations.ray._job_state import JobStateFile
from trackhub.testing import Recorder

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_ray_train.py"
INLINE = {"tensorboard": {"inline": True}}

# The workers cannot import a test module.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # From another folder, so that only the driver's can be the one in which the tests look.
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cluster"))
        with local_ray(cpus=2):
            yield


@pytest.fixture(autouse=True)
def _own_sigint_handler():
    """Ray leaves its handler in place."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


def trainer_of(train, *, kind=DataParallelTrainer, workers=1, config=None, **run_options):
    return kind(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(name="job", storage_path=str(Path.cwd() / "results"), **run_options),
    )


def restored(default):
    if not (checkpoint := ray.train.get_checkpoint()):
        return default
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, "state.json").read_bytes())


def report(metrics, state):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.json").write_text(json.dumps(state), encoding="utf-8")
        is_chief = ray.train.get_context().get_world_rank() == 0
        ray.train.report(
            metrics, checkpoint=ray.train.Checkpoint.from_directory(folder) if is_chief else None
        )


def test_one_run_survives_the_death_of_rank_0(cluster, warnings):
    history = Path("history.jsonl").absolute()

    def train(config):
        import torch

        rank, (done, weight) = ray.train.get_context().get_world_rank(), restored((0, 1.0))
        network = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(network.weight, weight)
        model = ray.train.torch.prepare_model(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
        for step in range(done + 1, 10):
            loss = model(torch.rand(4, 1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            report_step({"train/loss": loss}, step)
            if rank == 0:
                with history.open("a", encoding="utf-8") as lines:
                    print(json.dumps([step, loss.item()]), file=lines)
            if step % 3 == 0:
                report({"step": step, "val/loss": abs(step - 6) + rank}, (step, network.weight.item()))
            if step == 5 and not done:
                ray.train.get_all_reported_checkpoints()
                stop_requested()  # Its answer comes after the steps have arrived.
                if rank == 0:
                    os.kill(os.getpid(), signal.SIGKILL)

    trainer = trainer_of(
        train,
        kind=TorchTrainer,
        workers=2,
        config={"lr": 0.1},
        failure_config=ray.train.FailureConfig(max_failures=1),
        checkpoint_config=ray.train.CheckpointConfig(
            checkpoint_score_attribute="val/loss", checkpoint_score_order="min"
        ),
    )
    recorder = Recorder()
    tracker = TrackhubTracker("project", trackers=["mlflow"], plugins=[recorder])
    result = tracker.fit(trainer)

    trained = [tuple(json.loads(line)) for line in history.read_text(encoding="utf-8").splitlines()]
    assert [step for step, _ in trained] == [1, 2, 3, 4, 5, 4, 5, 6, 7, 8, 9]
    recorded = trackhub.read(tracker.run.id)
    assert recorded.series("train/loss") == sorted(dict(trained).items())
    assert [call.arguments["step"] for call in recorder.calls if call.hook == "on_rewind"] == [3]
    assert recorded.summary == {"best/val/loss": 0, "best_step/val/loss": 6}
    assert recorded.params["lr"] == 0.1 and recorded.params["ray"]["num_workers"] == 2

    assert Path("mlflow.db").exists()
    (run,) = mlflow_store.stored_runs(Path.cwd())
    assert (run.name, run.status) == ("job", "finished")
    assert run.series["val/loss"] == [(3, 3), (6, 0), (9, 3)]
    assert sorted(run.series["train/loss"]) == sorted(trained)
    assert {6, 9} <= {json.loads(content)[0] for content in run.files["state.json"]}
    assert result.metrics["step"] == 9 and warnings() == []
    assert (trainer.train_loop_per_worker, trainer.run_config.callbacks) == (train, [])


def test_a_failed_job_goes_on_in_the_same_run_and_forks_under_another_name(cluster, monkeypatch, warnings):
    def train():
        done = restored(0)
        for count in range(done + 1, 5):
            metrics = {"loss": count + done / 10, "phase": "warm", "sizes": [1, 2], "none": None}
            report(metrics, count) if count == 2 else ray.train.report(metrics)
            if count == 3 and not done:
                ray.train.get_all_reported_checkpoints()
                print("the loss is rising")
                raise ValueError("diverged")

    with pytest.raises(ray.train.TrainingFailedError, match="diverged"):
        TrackhubTracker("project", trackers=INLINE, checkpoints=False).fit(trainer_of(train))
    (run,) = tensorboard_store.stored_runs(Path.cwd())
    assert (run.status, run.series) == ("failed", {"loss": [(1, 1), (2, 2), (3, 3)]})
    failed = trackhub.read(next(Path(".trackhub").glob("*/journal")).parent.name)
    assert failed.error.startswith("Rank 0 failed first:")
    assert failed.error.endswith("ValueError: diverged\n")
    assert "[rank 0] the loss is rising" in failed.console

    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    run_page("ray.md", containing="TrackhubTracker", trainer=trainer_of(train))
    (run,) = tensorboard_store.stored_runs(Path.cwd())
    assert (run.status, run.summary, run.files) == ("finished", {"phase": "warm"}, {})
    whole = trackhub.read(run.id).series("loss")
    assert whole == [(1, 1), (2, 2), (3, 3.2), (4, 4.2)]

    TrackhubTracker(name="branch", trackers=[], checkpoints=False).fit(trainer_of(train))
    fork, base = trackhub.read("branch"), trackhub.read(run.id)
    assert (fork.forked_from, fork.series("loss")) == ((run.id, 2), whole)
    assert (base.name, base.series("loss")) == ("job", whole)
    assert warnings() == []


def test_a_stop_reaches_both_workers_and_the_users_run_stays_open(cluster):
    folder = Path.cwd()

    def train():
        step = 0
        while not stop_requested():
            step += 1
            report_step({"loss": 1 / step}, step)
        (folder / f"steps-{ray.train.get_context().get_world_rank()}").write_text(str(step), encoding="utf-8")

    with trackhub.start(trackers=[], plugins=[Limit(steps=3)]) as run:
        TrackhubTracker(run).fit(trainer_of(train, workers=2))
        assert trackhub.read(run.id).status == "running"
    first, second = (int(Path(f"steps-{rank}").read_bytes()) for rank in (0, 1))
    assert first == second >= 3
    assert trackhub.read(run.id).series("loss") == [(step, 1 / step) for step in range(1, first + 1)]


def test_ctrl_c_marks_the_run_killed(cluster):
    class Interrupter:
        @trackhub.hookimpl
        def on_train_batch_end(self):
            os.kill(os.getpid(), signal.SIGINT)

    def train():
        report_step({"loss": 1.0}, 1)
        time.sleep(600)

    tracker = TrackhubTracker(trackers=[], plugins=[Interrupter()])
    with pytest.raises((SystemExit, ray.exceptions.RayError)):
        tracker.fit(trainer_of(train))
    recorded = trackhub.read(tracker.run.id)
    assert (recorded.status, recorded.series("loss")) == ("killed", [(1, 1.0)])


def test_the_reports_survive_the_loss_of_the_trainers_attributes_and_an_own_fault(
    cluster, monkeypatch, warnings
):
    for name in ("train_loop_per_worker", "train_loop_config"):
        hide(monkeypatch, DataParallelTrainer, name)
    break_(monkeypatch, _reports, "log_checkpoint")
    tracker = from_yaml(TrackhubTracker)
    tracker.fit(trainer_of(lambda: [report({"step": step, "loss": 1.0}, step) for step in (0, 1)]))
    recorded = trackhub.read(tracker.run.id)
    assert (recorded.project, recorded.status, recorded.series("loss")) == (
        "yaml",
        "finished",
        [(0, 1), (1, 1)],
    )
    params, steps, fault = warnings()
    assert "ZeroDivisionError" in fault
    assert "params" in params and "report_step()" in steps and f"ray {ray.__version__}" in steps


def test_an_unsupported_release_costs_one_warning(monkeypatch, warnings):
    check_version_warning(monkeypatch, warnings, ray, TrackhubTracker)


def test_mistakes_are_named(warnings):
    with pytest.raises(trackhub.SetupError, match="mode="):
        TrackhubTracker(metric="loss")
    with pytest.raises(trackhub.SetupError, match="got object"):
        TrackhubTracker().fit(object())
    report_step({"loss": 1.0}, 1)
    assert not stop_requested() and "logs nothing" in warnings()[0]


def test_the_example(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    python(EXAMPLE)
    (run,) = tensorboard_store.stored_runs(Path.cwd())
    assert [step for step, _ in run.series["train/loss"]] == list(range(1, 31))
    assert [step for step, _ in run.series["val/loss"]] == [10, 20, 30]
    assert run.status == "finished" and run.files["model.pt"]


def test_a_state_file_of_format_1_is_read():
    config = ray.train.RunConfig(name="saved", storage_path=str(saved_by("ray").parent))
    saved = JobStateFile(config).read()
    assert (saved.trackhub["run"]["id"], saved.step) == ("a575a2f79e0b", 2)


@pytest.mark.parametrize(
    ("name", "expected"), [("ray-train-fresh", [1]), ("ray-train-trained", [3]), ("2/ray-train-trained", [2])]
)
def test_a_released_pickle_trains(cluster, name, expected):
    tracker = load(name)
    tracker.fit(trainer_of(lambda: ray.train.report({"loss": 1.0})))
    assert finished_steps(name, tracker, "loss") == expected
