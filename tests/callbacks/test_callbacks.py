import contextlib
import json
import math
import time

import pytest

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard, ProgressBar, SystemMetrics
from trackhub.testing import Recorder


def start(*plugins, **options):
    return trackhub.start("demo", trackers=[], plugins=plugins, **options)


def stop_reason(recorder):
    (summary,) = [call.arguments["summary"] for call in recorder.calls if call.hook == "on_train_end"]
    return summary.get("stop_reason")


def train(callback, scores, **options):
    """Return the epochs that ran, the state saved in each, and the reason for the stop."""
    recorder, states = Recorder(), {}
    with start(callback, recorder, **options) as run:
        for epoch in run.epochs(len(scores)):
            run.step({"loss": 1.0})
            if scores[epoch] is not None:
                run.log({"val": scores[epoch]})
            states[epoch] = json.loads(json.dumps(run.state_dict(), allow_nan=False))
    return list(states), states, stop_reason(recorder)


@pytest.mark.parametrize(
    ("options", "scores", "epochs", "reason"),
    [
        ({"mode": "min"}, [3, 2, 2, 5, 1], 4, "val did not improve on 2 in 2 checks"),
        ({"mode": "max"}, [1, 0, 2, 1, 1, 9], 5, "val did not improve on 2 in 2 checks"),
        ({"mode": "min"}, [0.0, 1, 1, 1], 3, "val did not improve on 0 in 2 checks"),
        ({"mode": "min", "min_delta": 0.5}, [3, 2.9, 2.8, 1], 3, "val did not improve on 3 in 2 checks"),
        ({"mode": "max"}, [1, math.nan, math.inf, 9], 3, "val did not improve on 1 in 2 checks"),
        ({"mode": "min"}, [math.nan, math.nan, 1], 2, "val had no finite value in 2 checks"),
        ({"mode": "min"}, [math.nan, 3, 2, 1], 4, None),
        ({"mode": "min"}, [1, None, 2, None, 2, 0], 5, "val did not improve on 1 in 2 checks"),
    ],
)
def test_early_stopping(options, scores, epochs, reason):
    ran, _, why = train(EarlyStopping("val", patience=2, **options), scores)
    assert (len(ran), why) == (epochs, reason)


@pytest.mark.parametrize("saved_in", range(6))
def test_a_resumed_run_stops_where_an_unbroken_one_does(saved_in):
    scores = [3, 4, 2, math.nan, 4, 4, 0, 0]
    ran, states, reason = train(EarlyStopping("val", mode="min"), scores)
    resumed, _, again = train(
        EarlyStopping("val", mode="min"), scores, resume=states[saved_in], dir="elsewhere"
    )
    assert ran == [0, 1, 2, 3, 4, 5]
    assert (resumed, again) == (ran[saved_in + 1 :], reason)


def test_an_epoch_that_is_repeated_after_a_resume_counts_once():
    with start(EarlyStopping("val", mode="min", patience=2)) as run:
        for _ in run.epochs(2):
            run.log({"val": 1.0})
            state = run.state_dict(epoch_done=False)
    assert train(EarlyStopping("val", mode="min", patience=2), [1] * 5, resume=state)[0] == [1, 2]


def test_a_resume_with_more_patience_or_another_mode_goes_on():
    scores = [1, 2, 3, 4, 5]
    state = train(EarlyStopping("val", mode="min", patience=1), scores)[1][1]
    assert train(EarlyStopping("val", mode="min", patience=3), scores, resume=state)[0] == [2, 3]
    assert train(EarlyStopping("val", mode="max", patience=1), scores, resume=state)[0] == [2, 3, 4]


@pytest.mark.parametrize(("per", "steps"), [("epoch", 30), ("value", 3)])
def test_a_metric_that_is_logged_at_every_step(per, steps):
    with start(EarlyStopping("loss", mode="min", patience=2, per=per)) as run:
        for _ in run.epochs(5):
            for _ in range(10):
                run.step({"loss": 1.0})
                if run.stop_requested:
                    break
    assert run.global_step == steps


def test_early_stopping_in_a_loop_of_steps_with_a_resume():
    def loop(until, state):
        with start(EarlyStopping("val", mode="min", patience=3), resume=state) as run:
            while run.global_step < until and not run.stop_requested:
                run.step()
                if run.global_step % 10 == 0:
                    run.log({"val": 1.0})
            return run.global_step, run.state_dict()

    assert loop(100, loop(25, None)[1])[0] == 40


def test_validation_after_the_epoch_has_ended_counts():
    with start(EarlyStopping("val", mode="min", patience=2)) as run:
        while not run.stop_requested and run.global_step < 9:
            run.epoch_start()
            run.step()
            run.epoch_end()
            run.log({"val": 1.0})
    assert run.epoch == 2


def test_a_last_validation_after_the_loop_is_no_reason_to_stop():
    with start(EarlyStopping("val", mode="min", patience=1)) as run:
        for epoch in run.epochs(2):
            run.log({"val": -epoch})
        run.log({"val": -1}, step=3)
    assert not run.stop_requested


def test_a_misspelt_metric_is_reported_once_and_during_training(caplog):
    with start(EarlyStopping("val_acc", mode="max", patience=1)) as run:
        for _ in run.epochs(4):
            run.log({"loss": 1.0, "val/acc": 0.5})
        assert "'val_acc', which has not been logged" in caplog.text
    (message,) = caplog.messages
    assert "Logged so far: val/acc" in message


@pytest.mark.parametrize(("steps", "early"), [(2, 0), (10_001, 1)])
def test_a_misspelt_metric_is_reported_in_a_loop_of_steps(caplog, steps, early):
    with start(EarlyStopping("los", mode="min")) as run:
        run.step({"loss": 1.0}, step=steps)
        assert len(caplog.messages) == early
    assert len(caplog.messages) == 1


def test_other_ranks_need_not_validate(caplog):
    assert train(EarlyStopping("val", mode="min", patience=1), [None] * 3, rank=1)[0] == [0, 1, 2]
    assert not caplog.messages


@pytest.mark.parametrize(
    "make", [lambda: EarlyStopping("val", mode="min", patience=2), lambda: Limit(steps=3)]
)
def test_an_instance_starts_clean_in_a_second_run(make):
    callback = make()
    assert train(callback, [0] * 5)[0] == train(callback, [9] * 5)[0] == [0, 1, 2]


def test_children_can_share_instances():
    shared = [EarlyStopping("loss", mode="min", patience=2), NanGuard(), ProgressBar(), SystemMetrics()]
    with start() as run:
        flat, broken, good = (run.child(name, plugins=shared) for name in ("flat", "broken", "good"))
        for step in range(3):
            flat.step({"loss": 0.0})
            broken.step({"loss": math.nan if step == 2 else -step})
            good.step({"loss": 9.0 - step})
    assert [each.stop_requested for each in (flat, broken, good, run)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("metrics", "values", "reason"),
    [
        (None, {"train/loss": math.nan}, "train/loss was nan at step 2"),
        (None, {"Box_Loss": -math.inf}, "Box_Loss was -inf at step 2"),
        (None, {"auc": math.nan}, None),
        (None, {"loss": 1e308, "loss2": 1e308}, None),
        ("nll", {"nll": math.inf}, "nll was inf at step 2"),
        (["nll"], {"nll": 1.0, "loss": math.nan}, None),
    ],
)
def test_nan_guard(metrics, values, reason, caplog):
    recorder = Recorder()
    with start(NanGuard(metrics), recorder) as run:
        run.step({"loss": 1.0})
        run.step(values)
        assert run.stop_requested == bool(reason)
        run.step(values)
    assert stop_reason(recorder) == reason
    assert len(caplog.messages) == bool(reason)


@pytest.mark.parametrize("metrics", [None, "nl"])
def test_a_nan_guard_that_saw_nothing_says_so(metrics, caplog):
    with start(NanGuard(metrics)) as run:
        run.step({"nll": 1.0})
    assert "Logged so far: nll." in caplog.text


def test_a_step_limit_holds_for_the_whole_run():
    ran, states, reason = train(Limit(steps=3), [None] * 9)
    assert (ran, reason) == ([0, 1, 2], "reached the limit of 3 steps")
    assert train(Limit(steps=3), [None] * 9, resume=states[1])[0] == [2]
    assert train(Limit(steps=3), [None] * 9, resume=states[2])[0] == []


def test_a_step_limit_lets_a_run_start_over_under_its_id():
    assert (
        train(Limit(steps=2), [None] * 9, id="job")[0]
        == train(Limit(steps=2), [None] * 9, id="job")[0]
        == [0, 1]
    )


def test_a_step_limit_in_loops_that_never_call_step():
    with start(Limit(steps=2)) as run:
        assert list(run.epochs(5)) == [0, 1]
    with start(Limit(steps=2)) as run:
        run.log({"loss": 1.0}, step=1)
        assert not run.stop_requested
        run.log({"loss": 1.0}, step=2)
        assert run.stop_requested


def test_a_time_limit_holds_for_each_attempt(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    limit, state = Limit(seconds=3600, steps=100), None
    for expected in (4, 8):
        recorder = Recorder()
        with start(limit, recorder, resume=state) as run:
            while not run.stop_requested:
                now[0] += 1000
                run.step()
            state = run.state_dict()
        assert (run.global_step, stop_reason(recorder)) == (expected, "reached the limit of 3600 seconds")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EarlyStopping("val", mode="auto"), 'mode must be "min" or "max"'),
        (lambda: EarlyStopping(["val"], mode="min"), "one metric"),
        (lambda: EarlyStopping("val", mode="min", patience=0), "patience must be a whole number"),
        (lambda: EarlyStopping("val", mode="min", min_delta=math.nan), "min_delta must be"),
        (lambda: EarlyStopping("val", mode="min", per="step"), "per must be"),
        (lambda: NanGuard([]), "at least one"),
        (lambda: NanGuard(3), "metrics must be"),
        (Limit, "needs steps="),
        (lambda: Limit(steps=1.5), "steps must be a whole number"),
        (lambda: Limit(seconds="1h"), "seconds must be"),
        (lambda: ProgressBar(epochs=-1), "epochs must be"),
        (lambda: SystemMetrics(interval=-1), "interval must be"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(trackhub.SetupError, match=message):
        make()


def test_a_hook_gets_its_arguments_in_every_form_that_pluggy_takes():
    seen = []

    class Bare:
        @trackhub.hookimpl
        def on_train_batch_end(self):
            seen.append("bare")

    class WithDefault:
        @trackhub.hookimpl
        def on_train_batch_end(self, metrics, step=None):
            seen.append((step, metrics))

    class Wrapped:
        @trackhub.hookimpl(wrapper=True)
        def on_train_batch_end(self, step):
            seen.append(f"before {step}")
            return (yield)

    class Twice:
        @trackhub.hookimpl(specname="on_train_batch_end")
        def one(self, step):
            seen.append(step)

        @trackhub.hookimpl(specname="on_train_batch_end")
        def two(self, step):
            seen.append(step)

    with trackhub.start(trackers=[], plugins=[Bare(), WithDefault(), Wrapped(), Twice()]) as run:
        run.step({"loss": 0.5})
    assert seen == ["before 1", "bare", (1, {"loss": 0.5}), 1, 1]


def marked(name, seen, **marks):
    hook = trackhub.hookimpl(**marks)(lambda self: seen.append(name))
    return type("Marked", (), {"on_train_batch_end": hook})()


def test_tryfirst_and_trylast_order_callbacks_and_equals_keep_the_order_given():
    seen = []
    marks = [{"trylast": True}, {}, {"tryfirst": True}] * 2
    plugins = [marked(position, seen, **each) for position, each in enumerate(marks)]
    with trackhub.start(trackers=[], plugins=plugins) as run:
        run.step()
    assert seen == [2, 5, 1, 4, 0, 3]


def test_a_wrapper_wraps_all_callbacks_with_its_own_state_and_sees_their_exception():
    seen = []

    class Failing:
        @trackhub.hookimpl
        def on_train_batch_end(self, run):
            run.state["owner"] = "failing"
            raise KeyError("passing")

    class Forgiving:
        @trackhub.hookimpl(wrapper=True)
        def on_train_batch_end(self, run):
            run.state["owner"] = "forgiving"
            with contextlib.suppress(KeyError):
                yield
            seen.append(run.state["owner"])

    class Outermost:
        @trackhub.hookimpl(wrapper=True, tryfirst=True)
        def on_train_batch_end(self):
            seen.append("before")
            yield
            seen.append("after")

    with trackhub.start(
        trackers=[], plugins=[Failing(), Forgiving(), marked("plain", seen), Outermost()]
    ) as run:
        run.step()
    assert seen == ["before", "plain", "forgiving", "after"]
