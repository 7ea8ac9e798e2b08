"""What all adapters share: whose run it is, where its axis goes on, and how it ends."""

import gc
import itertools
import json
import pickle
import weakref
from pathlib import Path

import pytest
from pickles import public_copy
from scripts import script
from which_run import check_which_run

import trackhub
from trackhub._setup.settings import MadeUpName
from trackhub.callbacks import EarlyStopping
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.tracking import Tracking, moved
from trackhub.testing import Recorder


def own(**arguments):
    return Tracking("project", {"trackers": [], **arguments})


def train(tracking, steps, **position):
    run = tracking.begin(**position)
    for step in steps:
        run.step({"loss": float(step)}, step=step + tracking.step_offset)
    return run


def test_a_run_of_its_own_opens_late_and_is_closed():
    tracking = own()
    assert tracking.run is None and not Path(".trackhub").exists()
    run = train(tracking, [1, 2])
    tracking.close()
    assert trackhub.read(run.id).status == "finished"


def test_the_users_run_stays_open():
    with trackhub.start(trackers=[]) as run:
        tracking = Tracking(run, {})
        train(tracking, [1])
        tracking.close(RuntimeError())
        run.step({"loss": 2.0})
    recorded = trackhub.read(run.id)
    assert (recorded.status, recorded.series("loss")) == ("finished", [(1, 1.0), (2, 2.0)])


@pytest.mark.parametrize(("error", "status"), [(ValueError(), "failed"), (KeyboardInterrupt(), "killed")])
def test_the_status_follows_the_error(error, status):
    tracking = own()
    run = train(tracking, [1])
    tracking.close(error)
    assert trackhub.read(run.id).status == status


def test_wrong_arguments_are_refused_before_training():
    with pytest.raises(trackhub.SetupError, match="trackers"):
        Tracking("project", {"tracker": "mlflow"})
    with pytest.raises(trackhub.SetupError, match="got list"):
        Tracking(["mlflow"], {})
    with trackhub.start(disabled=True) as run, pytest.raises(trackhub.SetupError, match="pass name= to"):
        Tracking(run, {"name": "late"})


def test_the_adapters_defaults_yield_to_arguments_and_variables(monkeypatch):
    monkeypatch.setenv("TRACKHUB_GROUP", "variable")
    with own(name="argument").open(name="default", group="default", tags=["default"]) as run:
        assert (run.name, run.group, run.tags) == ("argument", "variable", ("default",))


def test_a_second_training_goes_on_along_the_same_axis():
    tracking = own()
    for _ in range(2):
        run = train(tracking, [1, 2])
        tracking.close()
    assert trackhub.read(run.id).series("loss") == [(1, 1.0), (2, 2.0), (3, 1.0), (4, 2.0)]


def test_an_evaluation_adds_to_the_run_and_keeps_its_stop_reason():
    tracking = own()
    train(tracking, [1]).request_stop("plateau")
    tracking.close()
    tracking.open().log_summary({"test/acc": 0.5})
    tracking.close()
    assert trackhub.read(tracking.run.id).summary == {"stop_reason": "plateau", "test/acc": 0.5}


@pytest.mark.parametrize("how", ["own", "own with id", "the user's with id", "a file"])
def test_a_resumed_trainer_continues_the_run(how):
    first = own(id="job")
    run = train(first, [1, 2])
    state = run.state_dict()
    run.step({"loss": -1.0})
    state_file.save(run, "checkpoints")
    first.close(RuntimeError())
    if how == "a file":
        state = moved(state_file.load("checkpoints"), step=2, epoch=0)
    recorder = Recorder()
    arguments = {"trackers": [], "plugins": [recorder], "id": "job" if "id" in how else None}
    second = Tracking(trackhub.start(**arguments), {}) if "user" in how else Tracking(None, arguments)
    train(second, [3], step=2, resume=state).finish()
    assert trackhub.read("job").series("loss") == [(1, 1.0), (2, 2.0), (3, 3.0)]
    assert recorder.series("loss") == [(3, 3.0)]


@pytest.mark.parametrize(("behind", "expected"), [(0, [(1, 1.0)]), (1, [(1, 1.0), (2, 2.0)])])
def test_an_id_alone_goes_back_to_where_the_trainer_is(behind, expected):
    for steps, step in ([1, 2, 3], 0), ([behind + 1], behind):
        tracking = own(id="job")
        train(tracking, steps, step=step)
        tracking.close()
    assert trackhub.read("job").series("loss") == expected


def test_a_training_whose_error_was_caught_has_failed():
    script("""
        from trackhub.integrations._shared.tracking import Tracking

        Tracking(None, {"id": "dropped", "trackers": []}).begin()
        kept = Tracking(None, {"id": "kept", "trackers": []})
        kept.begin()
        loop = Tracking(None, {"id": "loop", "trackers": []})
        loop.begin(reports_end=False)
        assert trackhub.read("dropped").status == "failed"
    """)
    assert trackhub.read("kept").status == "failed"
    assert trackhub.read("loop").status == "finished"


def test_a_pickle_made_after_training_holds_no_run():
    tracking = own()
    train(tracking, [1])
    tracking.close()
    assert pickle.loads(pickle.dumps(tracking)).run is None


def test_a_damaged_state_file_costs_a_warning(warnings):
    Path(state_file.NAME).write_text(json.dumps([1]), encoding="utf-8")
    assert state_file.load(".") is None and state_file.load("nowhere") is None
    assert len(warnings()) == 1


def test_only_the_framework_itself_is_reported_as_missing():
    with (
        pytest.raises(ModuleNotFoundError, match="pip install absent-pkg"),
        needs("x", "absent.sub", "absent-pkg"),
    ):
        import absent.sub  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match="No module named 'its_dependency'"), needs("x", "absent"):
        import its_dependency  # noqa: F401


def test_callbacks_remember_the_training_before():
    tracking = own(plugins=[EarlyStopping("loss", mode="min", patience=2, per="value")])
    stops = []
    for _ in range(4):
        stops.append(train(tracking, [1]).stop_requested)
        tracking.close()
    assert stops == [False, False, True, False]


def test_a_run_that_went_on_in_another_process_is_added_to():
    child = own()
    state = train(child, [1, 2]).state_dict()
    child.close()
    parent = own()
    parent.follow(state)
    train(parent, [1]).finish()
    assert trackhub.read(child.run.id).series("loss") == [(1, 1.0), (2, 2.0), (3, 1.0)]


def test_before_its_first_step_a_trainer_that_counts_steps_is_at_0():
    with own().begin(counts_steps=True) as run:
        run.epoch_start()
        run.log({"x": 1.0})
    assert trackhub.read(run.id).series("x") == [(0, 1.0)]


def test_an_abandoned_training_frees_its_trainer():
    class Trainer:
        callback = None

    trainer = Trainer()
    trainer.callback = own()
    run = trainer.callback.begin()
    run.extras.update(trainer=trainer)
    assert run.extras == {"trainer": trainer}
    is_alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert not is_alive() and run.extras == {}
    own().open().finish()
    assert trackhub.read(run.id).status == "failed"


def test_with_an_id_alone_a_training_starts_over_after_an_evaluation_too():
    for steps in [1, 2, 3], [1]:
        tracking = own(id="job")
        tracking.open().log_summary({"before": 0.5})
        tracking.close()
        train(tracking, steps)
        tracking.close()
    assert trackhub.read("job").series("loss") == [(1, 1.0)]


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    launches = itertools.count()

    def job(**arguments):
        tracking, state = Tracking(None, arguments), state_file.load("saved")
        done = state["clock"]["step"] if state else 0
        run = tracking.begin(step=done, resume=state, name=MadeUpName(f"folder-{next(launches)}"))
        for step in range(done + 1, 13):
            run.step({"loss": 1 / step})
            state_file.save(run, "saved")
        tracking.close()

    check_which_run(job, "loss")


def test_an_adapters_next_trainer_stays_in_its_run_under_any_name():
    tracking = own()
    for name in "first", "second":
        run = train(tracking, [1], name=name)
        tracking.close()
    assert (run.name, len(trackhub.read(run.id).series("loss"))) == ("first", 2)


def test_an_adapter_forks_once_and_its_pickle_goes_on_in_the_fork():
    base = train(first := own(), [1, 2])
    first.close()
    tracking = own(fork=base.state_dict())
    fork = train(tracking, [1])
    tracking.close()
    train(Tracking.from_pickle(public_copy(tracking.for_pickle())), [1]).finish()
    assert [step for step, _ in trackhub.read(fork.id).series("loss")] == [1, 2, 3, 4]
