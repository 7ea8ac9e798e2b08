"""`state_dict()`, `resume=` and `id=`."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from probe import Seen

import trackhub
from trackhub import SetupError


def train(run, epochs, save_at=None):
    state = None
    for epoch in run.epochs(epochs):
        for _ in range(5):
            run.step({"loss": 1.0})
        if epoch == save_at:
            state = run.state_dict()
    return state


def steps(seen):
    return [step for step, _ in seen.series("loss")]


def test_a_resume_rewinds_and_goes_on_in_the_same_run(start):
    with start(name="first", tags=["t"], config={"epochs": 3, "lr": 0.1}) as run:
        state = train(run, 3, save_at=1)
        run.log_summary({"early": 1})
        run.finish("killed")
    with start(resume=state, config={"epochs": 4}) as resumed:
        assert (resumed.id, resumed.name, resumed.tags, resumed.created) == (
            run.id,
            "first",
            ("t",),
            run.created,
        )
        assert (resumed.global_step, resumed.epoch) == (10, 1)
        train(resumed, 4)
    seen = Seen()
    assert steps(seen) == [*range(1, 16), *range(11, 21)]
    assert [each["step"] for each in seen.of("rewind")] == [10]
    assert [each["params"]["epochs"] for each in seen.of("params")] == [3, 4]
    assert seen.of("train_start")[-1]["params"] == {"epochs": 4, "lr": 0.1}
    assert seen.of("train_end")[-1]["summary"] == {"early": 1}


def test_a_resume_needs_no_old_journal(start):
    with start() as run:
        state = train(run, 2, save_at=0)
    ids = {row["id"] for row in Seen().of("row")}
    shutil.rmtree(".trackhub")
    with start(resume=state) as resumed:
        train(resumed, 2)
    assert steps(Seen(run.id)) == [6, 7, 8, 9, 10]
    assert resumed.started > run.started
    assert not ids & {row["id"] for row in Seen().of("row")}


def test_the_state_survives_the_usual_checkpoint_formats(start):
    with start() as run:
        run.log({"broken": float("nan")})
        state = train(run, 1, save_at=0)
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == json.loads(json.dumps(state, allow_nan=False)) == state
    state["clock"]["step"] = np.array(5)
    with start(resume=state) as resumed:
        assert resumed.global_step == 5


def test_a_save_in_the_middle_of_an_epoch_repeats_that_epoch(start):
    with start() as run:
        for _ in run.epochs(2):
            run.step()
            state = run.state_dict(epoch_done=False)
    with start(resume=state) as run:
        assert (list(run.epochs(3)), run.global_step) == ([1, 2], 2)


def test_a_script_of_two_loops_resumes_in_the_second(start):
    with start() as run:
        for epoch in run.epochs(10):
            if epoch == 1:
                break
        state = train(run, 3, save_at=2)
    with start(resume=state) as run:
        assert (list(run.epochs(10)), list(run.epochs(3))) == ([], [3, 4])


def test_an_id_alone_appends_until_epochs_start_over(start):
    with start(id="job-1", resume=None) as run:
        train(run, 2)
    with start(id="job-1") as run:
        run.log({"late": 1.0})
        run.step({"loss": 1.0})
    assert (Seen().series("late"), steps(Seen())[-1]) == ([(10, 1.0)], 11)
    rewinds = len(Seen().of("rewind"))
    with start(id="job-1") as run:
        train(run, 1)
    assert steps(Seen())[11:] == [1, 2, 3, 4, 5]
    assert [each["step"] for each in Seen().of("rewind")[rewinds:]] == [0]
    with start(id="job-1") as run:
        assert run.global_step == 5


def test_a_second_live_owner_is_an_error_that_harms_no_one(start):
    with start(id="job") as run:
        with pytest.raises(SetupError, match="still open"):
            start(id="job")
        train(run, 1)
    assert (steps(Seen()), Seen().statuses) == ([1, 2, 3, 4, 5], ["finished"])


def test_a_start_that_fails_leaves_earlier_attempts_alone(start):
    with start(id="job") as run:
        train(run, 1)
    with pytest.raises(SetupError):
        start(id="job", trackers={"probe": {"out": __file__}})
    with start(id="job") as run:
        assert run.global_step == 5
    assert Seen().statuses == ["finished"] * 2


def test_a_tracker_added_at_a_resume_gets_the_whole_run(start):
    with start(trackers=[]) as run:
        state = train(run, 1, save_at=0)
    with start(resume=state) as run:
        train(run, 2)
    assert steps(Seen()) == list(range(1, 11))


def test_the_reason_for_an_earlier_stop_does_not_outlive_a_resume(start):
    with start() as run:
        run.request_stop("out of time")
        state = run.state_dict()
    with start(resume=state) as run:
        train(run, 1)
    assert (len(steps(Seen())), Seen().summary) == (5, {"stop_reason": "none"})


def test_a_child_is_found_again_after_a_resume(start):
    with start() as run:
        run.child("node").step({"loss": 1.0})
        state = run.state_dict()
    with start(resume=state) as run:
        child = run.child("node")
        child.step({"loss": 1.0})
    assert steps(Seen(child.id)) == [1, 2]


def test_a_state_is_a_copy_made_of_json_values():
    with trackhub.start(trackers=[], tags=["a"]) as parent, parent.child("child") as run:
        for _ in run.epochs(1):
            run.step({"loss": 0.5, "norm": float("inf")})
        state, text = run.state_dict(), json.dumps(run.state_dict(), allow_nan=False)
        assert state == json.loads(text) and state["latest"] == {"loss": 0.5}
        for part in (state["run"]["parent"]["tags"], state["clock"]["loop_starts"], state["latest"]):
            part.clear()
        assert run.state_dict() == json.loads(text)
