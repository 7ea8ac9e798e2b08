"""The Accelerate adapter, in a real loop."""

import inspect
import os
from pathlib import Path

import accelerate
import dvclive_store
import pytest
import tensorboard_store
import torch
from accelerate_tiny import Job
from any_adapter import break_, check_version_warning, check_what_passes_the_guard, from_yaml
from internals import hide, rename
from pages import run_page
from pickles import finished_steps, load
from scripts import python, script, two_ranks
from torch.optim import optimizer
from which_run import check_which_run

import trackhub
from trackhub.callbacks import Limit
from trackhub.integrations._shared import state_file
from trackhub.integrations.accelerate import TrackhubTracker
from trackhub.testing import Recorder

ROOT = Path(__file__).parents[3]
either_axis = pytest.mark.parametrize("given", [True, False], ids=["with step=", "without"])


@pytest.fixture(autouse=True)
def _children_find_the_loop(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def own(**arguments):
    return TrackhubTracker(trackers=[], **arguments)


def recorded(tracker):
    return trackhub.read(tracker.run.id)


def runs():
    return len(list(Path(".trackhub").glob("*/")))


def fail(job):
    with pytest.raises(RuntimeError):
        try:
            raise RuntimeError
        finally:
            job.accelerator.end_training()


@either_axis
@pytest.mark.essential
def test_a_tracker_holds_the_losses_by_optimizer_step(given, warnings):
    recorder = Recorder()
    tracker = TrackhubTracker(trackers={"dvclive": {"inline": True}}, plugins=[recorder])
    job = Job(tracker, {"lr": 0.05, "hf_token": "FAKE123"})
    assert tracker.run is None
    job.train(range(1, 7), given=given, every=2)
    job.accelerator.log({"val": {"acc": 0.5}, "note": "fine"})
    assert job.accelerator.get_tracker("trackhub", unwrap=True) is tracker.run
    job.accelerator.end_training()
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.status, tracker.run.project, warnings()) == ("finished", "project", [])
    assert (stored.series, stored.media) == ({"loss": job.losses, "val/acc": [(6, 0.5)]}, {"note": [6]})
    assert (stored.params["lr"], stored.params["hf_token"]) == (0.05, "***")
    assert stored.params["accelerate/gradient_accumulation_steps"] == 2
    assert tracker.run.extras == {"model": job.model, "trainer": job.accelerator}
    lifecycle = [hook for hook in recorder.hooks if "train" in hook]
    assert lifecycle[1:] == [
        "on_pretrain_routine_end",
        "on_train_start",
        *["on_train_batch_end"] * 3,
        "on_train_end",
    ]
    assert not optimizer._global_optimizer_post_hooks


def test_a_given_step_is_kept_and_never_turns_the_clock_back(warnings):
    tracker = TrackhubTracker("mine", trackers=[])
    job = Job(tracker)
    job.train(range(5))
    job.accelerator.log({"val/acc": 0.5}, step=1)
    assert (tracker.run.global_step, tracker.run.project, warnings()) == (4, "mine", [])
    job.accelerator.log({"other": 1.0}, step=-1)
    job.accelerator.end_training()
    assert (recorded(tracker).series("loss"), recorded(tracker).series("val/acc")) == (job.losses, [(1, 0.5)])
    assert recorded(tracker).series("other") == [(4, 1.0)] and len(warnings()) == 1


@pytest.mark.essential
def test_a_log_after_the_end_goes_to_the_summary_and_a_second_training_counts_on():
    tracker = own()
    for _ in range(2):
        job = Job(tracker)
        job.train([1, 2], given=False)
        job.accelerator.end_training()
    job.accelerator.log({"test/acc": 0.5})
    run = recorded(tracker)
    assert [step for step, _ in run.series("loss")] == [1, 2, 3, 4]
    assert (run.summary, run.status, runs()) == ({"test/acc": 0.5}, "finished", 1)


def test_the_users_run_stays_open():
    with trackhub.start(trackers=[]) as run:
        job = Job(TrackhubTracker(run))
        job.train([1, 2])
        job.accelerator.end_training()
        assert (trackhub.read(run.id).status, trackhub.read(run.id).series("loss")) == ("running", job.losses)


@either_axis
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.essential
def test_load_state_continues_the_run(given, every, warnings):
    first, second = own(), own()
    job = Job(first)
    job.train([1, 2, 3], given=given, every=every)
    job.accelerator.save_state("state")
    before = list(job.losses)
    job.train([4, 5, 6], given=given)
    fail(job)
    assert recorded(first).status == "failed"
    job = Job(second)
    job.accelerator.load_state("state")
    job.train([4, 5, 6, 7, 8], given=given, every=every)
    job.accelerator.end_training()
    assert (runs(), recorded(first).status, warnings()) == (1, "finished", [])
    assert recorded(first).series("loss") == before + job.losses


def test_what_is_logged_around_a_checkpoint_survives_a_resume():
    tracker = own()
    job = Job(tracker)
    job.train([1])
    job.step()
    job.accelerator.save_state("state")
    job.accelerator.log({"loss": 2.0}, step=2)
    job.train([3, 4])
    fail(job)
    job = Job(own())
    job.accelerator.load_state("state")
    job.accelerator.save_state("copy")
    job.accelerator.load_state("copy")
    run = job.accelerator.get_tracker("trackhub", unwrap=True)
    job.accelerator.log({"before the step": 1.0}, step=3)
    job.train([3])
    run.log({"direct": 1.0})
    job.accelerator.end_training()
    assert recorded(tracker).series("loss")[1:] == [(2, 2.0), *job.losses]
    assert recorded(tracker).series("before the step") == recorded(tracker).series("direct") == [(3, 1.0)]


@pytest.mark.parametrize("same_job", [True, False])
def test_loading_a_checkpoint_to_evaluate_it_keeps_the_curves(same_job):
    tracker = own()
    job = trained = Job(tracker)
    job.train([1, 2])
    job.accelerator.save_state("best")
    job.train([3, 4])
    if not same_job:
        job.accelerator.end_training()
        job = Job(own())
    job.accelerator.load_state("best")
    job.accelerator.log({"test/acc": 0.5})
    job.accelerator.log({"test/loss": 0.1}, step=4)
    job.accelerator.end_training()
    run = recorded(tracker)
    assert (run.series("loss"), run.series("test/loss")) == (trained.losses, [(4, 0.1)])
    assert (run.summary, runs()) == ({"test/acc": 0.5}, 1)


@pytest.mark.parametrize(("goes_on_at", "expected"), [(3, [1, 2, 3]), (5, [1, 2, 3, 4, 5])])
def test_a_rollback_follows_the_scripts_count(goes_on_at, expected):
    tracker = own()
    job = Job(tracker)
    job.train([1, 2])
    job.accelerator.save_state("state")
    job.train([3, 4])
    job.accelerator.load_state("state")
    job.train([goes_on_at])
    job.accelerator.end_training()
    assert [step for step, _ in recorded(tracker).series("loss")] == expected


def test_a_checkpoint_from_before_trackhub_loads_and_an_id_alone_follows_the_script():
    job = Job(None)
    job.accelerator.save_state("state")
    for steps in ([1, 2, 3, 4], [3]):
        job = Job(own(id="job"))
        job.accelerator.load_state("state")
        job.train(steps)
        job.accelerator.end_training()
    assert [step for step, _ in trackhub.read("job").series("loss")] == [1, 2, 3]


@pytest.mark.essential
def test_a_stop_sets_accelerates_trigger():
    job = Job(own(plugins=[Limit(steps=2)]))
    triggers = []
    for step in (1, 2):
        job.train([step])
        triggers.append(job.accelerator.check_trigger())
    job.accelerator.end_training()
    assert triggers == [False, True]


def test_without_the_accelerator_on_the_stack_the_curves_remain(monkeypatch, warnings):
    wrapped = inspect.getclosurevars(accelerate.Accelerator.init_trackers).nonlocals["function"]
    rename(monkeypatch, wrapped, "project_name")
    job = Job(tracker := own())
    job.train([1, 2], given=False)
    job.accelerator.end_training()
    assert recorded(tracker).series("loss") == job.losses
    (warning,) = warnings()
    assert f"accelerate {accelerate.__version__}" in warning and "load_state()" in warning


def test_without_the_accelerators_models_the_curves_remain(monkeypatch, warnings):
    hide(monkeypatch, accelerate.Accelerator, "_models")
    job = Job(tracker := own())
    job.train([1])
    job.accelerator.end_training()
    assert recorded(tracker).series("loss") == job.losses
    assert ['extras["model"]' in warning for warning in warnings()] == [True]


@pytest.mark.essential
def test_without_a_config_the_project_and_the_steps_before_the_first_log_count(warnings):
    job = Job(tracker := own())
    job.accelerator.log({"val/loss": 9.0})
    job.train(range(1, 5), given=False, every=2)
    job.accelerator.end_training()
    run = recorded(tracker)
    assert (run.project, run.series("val/loss"), run.series("loss")) == ("project", [(0, 9.0)], job.losses)
    assert (run.status, warnings()) == ("finished", [])


def test_an_optimizer_that_is_called_for_each_part_of_the_weights_makes_one_step():
    job = Job(tracker := own())
    inner = torch.optim.AdamW([{"params": [weight]} for weight in job.model.parameters()])
    groups = inner.param_groups
    for _ in range(3):
        # This is what DeepSpeed's ZeRO-2 does with the optimizer that it wraps.
        for group in groups:
            inner.param_groups = [group]
            inner.step()
        job.accelerator.log({"loss": 1.0})
    job.accelerator.end_training()
    assert [step for step, _ in recorded(tracker).series("loss")] == [1, 2, 3]


def test_the_adapters_own_faults_cost_a_warning(monkeypatch, warnings):
    def train(**options):
        job = Job(tracker := own(**options))
        try:
            job.train([1])
            job.accelerator.save_state("state")
            job.train([2])
        finally:
            job.accelerator.end_training()
        return recorded(tracker), job

    break_(monkeypatch, state_file, "save")
    run, job = train()
    assert (run.series("loss"), run.status) == (job.losses, "finished")
    assert Path("state/optimizer.bin").exists()
    assert ["ZeroDivisionError" in warning for warning in warnings()] == [True]
    check_what_passes_the_guard(train)


def test_an_unsupported_release_costs_one_warning(monkeypatch, warnings):
    check_version_warning(monkeypatch, warnings, accelerate, TrackhubTracker)


def test_an_adapter_from_yaml_trains():
    job = Job(tracker := from_yaml(TrackhubTracker))
    job.train([1])
    job.accelerator.end_training()
    assert (tracker.run.project, tracker.run.tags, recorded(tracker).series("loss")) == (
        "yaml",
        ("a",),
        job.losses,
    )


@pytest.mark.essential
def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    run_page("accelerate.md", loss=0.5)
    (stored,) = tensorboard_store.stored_runs(".")
    assert (stored.status, stored.params["lr"], stored.series) == (
        "finished",
        0.1,
        {"train/loss": [(0, 0.5)]},
    )


def test_ctrl_c_kills_the_run():
    script(
        """
        from accelerate_tiny import Job
        from trackhub.integrations.accelerate import TrackhubTracker

        Job(TrackhubTracker(trackers=[], name="job")).train([1])
        raise KeyboardInterrupt
        """,
        status=None,
    )
    assert (trackhub.read("job").status, len(trackhub.read("job").series("loss"))) == ("killed", 1)


def test_two_ranks_give_one_run_stop_together_and_report_a_failure():
    two_ranks(
        """
        from accelerate_tiny import Job
        from trackhub.callbacks import Limit
        from trackhub.integrations.accelerate import TrackhubTracker

        job = Job(TrackhubTracker(trackers=[], name="job", plugins=[Limit(steps=3)]))
        assert job.accelerator.num_processes == 2
        for step in range(1, 9):
            job.train([step], given=False)
            if job.accelerator.check_trigger():
                break
        assert step == 3
        job.accelerator.save_state("state")
        job.accelerator.get_tracker("trackhub").finish()  # `end_training()` would destroy the process group too.

        job = Job(TrackhubTracker(trackers=[], name="crash", dir="other"))
        job.train([1], given=False)
        job.accelerator.wait_for_everyone()
        if not job.accelerator.is_main_process:
            print("reading shard 17")
            raise ValueError("the shard is damaged")
        job.train([2], given=False)
        job.accelerator.wait_for_everyone()
    """,
        [1, 1],
    )
    crash = trackhub.read("crash", dir="other")
    assert crash.status == "failed"
    assert crash.error.startswith("Rank 1 failed first:")
    assert crash.error.endswith("ValueError: the shard is damaged\n")
    assert "[rank 1] reading shard 17" in crash.console
    job = Job(own())
    job.accelerator.load_state("state")
    job.train([4], given=False)
    job.accelerator.end_training()
    assert ([step for step, _ in trackhub.read("job").series("loss")], runs()) == ([1, 2, 3, 4], 1)


def test_the_example_reaches_a_tracker_through_its_worker():
    python(ROOT / "examples/trainers/train_accelerate.py", env=os.environ | {"TRACKHUB_TRACKERS": "dvclive"})
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.status, [step for step, _ in stored.series["train/loss"]]) == ("finished", [*range(1, 11)])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("accelerate-fresh", [1, 2]), ("accelerate-trained", [4, 5]), ("2/accelerate-trained", [3, 4])],
)
def test_a_released_pickle_trains(name, expected):
    job = Job(adapter := load(name))
    job.train(range(2), given=False)
    job.accelerator.end_training()
    assert finished_steps(name, adapter, "loss") == expected


@pytest.mark.essential
def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def launch(**arguments):
        job = Job(TrackhubTracker(**arguments))
        try:
            if Path("saved").exists():
                job.accelerator.load_state("saved")
            for step in range(job.accelerator.get_tracker("trackhub", unwrap=True).global_step + 1, 13):
                job.train([step])
                job.accelerator.save_state("saved")
        finally:
            job.accelerator.end_training()

    check_which_run(launch, "loss")
