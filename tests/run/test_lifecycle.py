"""The order of hooks, the step axis, and callbacks."""

import re
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from probe import Seen

import trackhub
from trackhub import hookimpl, hookspecs

OPENING = ["pretrain_routine_start", "pretrain_routine_end", "train_start"]


def listener(calls, label=None):
    """A callback that appends every hook's name, and `label` if there is one, to `calls`."""

    def implementation(name):
        return hookimpl(lambda self: calls.append((label, name[3:]) if label else name[3:]))

    names = {name for name in vars(hookspecs) if name.startswith("on_")} - {"on_batch", "on_read_bookmark"}
    hooks = {name: implementation(name) for name in names}
    return type("Listener", (), hooks)()


def test_a_loop_emits_the_whole_lifecycle(start):
    with start(config={"lr": 0.1}) as run:
        for epoch in run.epochs(2):
            run.step({"loss": 1.0 - epoch})
            run.log({"acc": 0.5 + epoch})
        run.log_summary({"test": 0.9})
    seen = Seen()
    epoch = ["train_epoch_start", "train_batch_end", "fit_epoch_end"]
    assert seen.lifecycle == [*OPENING, *epoch, *epoch, "train_end", "run_end"]
    assert seen.of("train_start")[0]["params"] == {"lr": 0.1}
    assert [(each["epoch"], each["step"], each["metrics"]) for each in seen.of("fit_epoch_end")] == [
        (0, 1, {"loss": 1.0, "acc": 0.5, "epoch": 0}),
        (1, 2, {"loss": 0.0, "acc": 1.5, "epoch": 1}),
    ]
    assert seen.of("train_end")[0]["summary"] == {"test": 0.9}
    assert "test" not in seen.names


def test_a_trainer_that_owns_its_loop(start):
    with start() as run:
        run.pretrain_routine_end()
        run.log_params({"late": 1})
        run.train_start()
        run.epoch_start(4)
        run.epoch_start(4)
        run.step({"loss": 1.0}, step=50)
        run.epoch_end({"acc": 0.5})
        run.epoch_start()
        assert (run.epoch, run.global_step) == (5, 50)
    seen = Seen()
    assert [each["epoch"] for each in seen.of("train_epoch_start")] == [4, 5]
    assert [each["epoch"] for each in seen.of("fit_epoch_end")] == [4, 5]
    assert seen.of("train_start")[0]["params"] == {"late": 1}
    assert seen.series("acc") == [(50, 0.5)]


def test_a_loop_of_epochs_alone_counts_from_one(start):
    with start() as run:
        run.log({"acc": 0.0})
        for epoch in run.epochs(3):
            run.log({"acc": epoch + 1.0})
    assert Seen().series("acc") == [(0, 0.0), (1, 1.0), (2, 2.0), (3, 3.0)]
    assert Seen().series("epoch") == [(1, 0), (2, 1), (3, 2)]


def test_an_explicit_step_lands_anywhere_and_leaves_the_clock(start, warnings):
    with start() as run:
        run.log({"a": 1.0}, step=100)
        run.log({"b": 2.0}, step=1)
        run.step({"c": 3.0})
        run.log({"d": 4.0}, step=-1)
        run.step({"c": 5.0}, step="soon")
    seen = Seen()
    assert [seen.series(name) for name in "abd"] == [[(100, 1.0)], [(1, 2.0)], [(1, 4.0)]]
    assert seen.series("c") == [(1, 3.0), (2, 5.0)]
    assert ["step= must be" in each for each in warnings()] == [True]


def test_a_name_repeated_at_one_step_warns_once(start, warnings):
    with start() as run:
        for value in (1.0, 2.0, 3.0):
            run.log({"loss": value})
    assert len(Seen().series("loss")) == 3
    [warning] = warnings()
    assert "'loss'" in warning and "run.step()" in warning


def test_a_steady_loop_is_noted_like_any_other_step(start, warnings):
    with start(trackers=["probe"]) as run:
        for value in (1.0, 2.0, 3.0):
            run.step({"loss": value})
        assert run.state_dict()["latest"] == {"loss": 3.0}
        run.step({"loss": 4.0})
        run.log({"loss": 5.0})
        run.step({"loss": None})
        run.step({"loss": 6.0})
        assert run.state_dict()["latest"] == {"loss": 6.0}
    assert Seen().series("loss") == [(1, 1.0), (2, 2.0), (3, 3.0), (4, 4.0), (4, 5.0), (6, 6.0)]
    assert "twice at step 4" in warnings()[0] and "it is None" in warnings()[1]


def test_the_users_own_epoch_series_is_not_doubled(start):
    with start(trackers=["probe"]) as run:
        for epoch in run.epochs(2):
            run.step({"epoch": epoch + 0.5})
    assert Seen().series("epoch") == [(1, 0.5), (2, 1.5)]


def test_a_second_loop_continues_after_a_break(start):
    with start() as run:
        for epoch in run.epochs(5):
            if epoch == 1:
                break
        assert len(Seen().of("fit_epoch_end")) == 1
        assert list(run.epochs(2)) == [2, 3]
    assert [each["epoch"] for each in Seen().of("fit_epoch_end")] == [0, 1, 2, 3]


def test_a_failure_leaves_its_epoch_open(start):
    with pytest.raises(ZeroDivisionError), start() as run:
        for _ in run.epochs(2):
            run.step({"loss": 1 / 0})
    assert Seen().lifecycle == [*OPENING, "train_epoch_start", "run_end"]
    assert Seen().statuses == ["failed"]


def test_a_stop_takes_effect_between_epochs_and_is_a_clean_finish(start):
    with start() as run:
        for _ in run.epochs(5):
            run.request_stop("good enough")
            run.request_stop("too late")
            assert run.stop_requested
    assert run.epoch == 0
    assert Seen().of("train_end")[0]["summary"] == {"stop_reason": "good enough"}
    assert Seen().statuses == ["finished"]


def test_calls_after_the_end_warn_and_change_nothing(start, warnings):
    run = start()
    first = run.finish("failed")
    run.step({"loss": 1.0})
    run.log({"acc": 1.0})
    assert run.finish() == first
    assert (Seen().statuses, Seen().names, len(warnings())) == (["failed"], set(), 1)


CALLS = st.lists(
    st.sampled_from(["step", "log", "setup", "train", "open", "close", "loop", "break", "stop", "params"]),
    max_size=12,
)
EPOCH = "train_epoch_start (train_batch_end )*"
TRAINING = f"(train_batch_end |{EPOCH}fit_epoch_end )*"
WELL_FORMED = {
    "finished": f"{' '.join(OPENING)} {TRAINING}train_end run_end ",
    "failed": f"pretrain_routine_start (pretrain_routine_end (train_start {TRAINING}({EPOCH})?)?)?run_end ",
}


@settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(calls=CALLS, status=st.sampled_from(list(WELL_FORMED)))
def test_any_calls_give_trackers_and_callbacks_one_well_formed_order(start, calls, status):
    heard = []
    run = start(plugins=[listener(heard)])
    actions = {
        "step": lambda: run.step({"a": 1.0}),
        "log": lambda: run.log({"b": 1.0}),
        "setup": run.pretrain_routine_end,
        "train": run.train_start,
        "open": run.epoch_start,
        "close": run.epoch_end,
        "loop": lambda: list(run.epochs(2)),
        "break": lambda: next(run.epochs(2), None),
        "stop": run.request_stop,
        "params": lambda: run.log_params({"x": 1}),
    }
    for call in calls:
        actions[call]()
    run.finish(status)
    lifecycle = Seen(run.id).lifecycle
    assert re.fullmatch(WELL_FORMED[status], " ".join(lifecycle) + " ")
    assert [hook for hook in heard if hook in lifecycle] == lifecycle
    assert heard[:2] == ["open", "pretrain_routine_start"]
    assert heard[-3:] == ["run_end", "flush", "close"]


def test_callbacks_go_in_the_order_given_and_one_failure_skips_no_other(start):
    class Failing:
        @hookimpl
        def on_train_batch_end(self):
            raise KeyError("mine")

    heard = []
    plugins = [listener(heard, "first"), Failing(), listener(heard, "second")]
    with pytest.raises(KeyError, match="mine"), start(plugins=plugins) as run:
        run.step({"loss": 1.0})
    assert [label for label, hook in heard if hook == "train_batch_end"] == ["first", "second"]
    assert [label for label, hook in heard if hook == "close"] == ["first", "second"]
    assert (Seen().series("loss"), Seen().statuses) == ([(1, 1.0)], ["failed"])


def test_what_a_callback_logs_is_queued_and_reaches_the_trackers(start):
    order = []

    class Doubler:
        @hookimpl
        def on_train_batch_end(self, run, metrics):
            run.log({"double": 2 * metrics["loss"]})
            order.append("doubled")

        @hookimpl
        def on_scalars(self, rows):
            order.extend(rows[0].values)

        @hookimpl
        def on_train_end(self, run):
            run.log_summary({"late": 1})

        @hookimpl
        def on_run_end(self, run):
            run.log({"latest": 1.0})

    with start(plugins=[Doubler()]) as run:
        run.step({"loss": 2.0})
    seen = Seen()
    assert order == ["loss", "doubled", "double"]
    assert (seen.series("double"), seen.series("latest")) == ([(1, 4.0)], [(1, 1.0)])
    assert seen.of("train_end")[0]["summary"] == {"late": 1}
    assert seen.calls[-1]["hook"] == "run_end"


def test_a_hook_may_wait_for_a_thread_that_logs(start):
    class Threaded:
        @hookimpl
        def on_train_end(self, run):
            thread = threading.Thread(target=run.log, args=({"from_thread": 1.0},))
            thread.start()
            thread.join()

    start(plugins=[Threaded()]).finish()
    assert Seen().series("from_thread") == [(0, 1.0)]


def test_a_callback_that_fails_at_the_end_does_not_hide_the_trainers_exception(start, warnings):
    class Failing:
        @hookimpl
        def on_run_end(self):
            raise KeyError("the callback's")

    with pytest.raises(ZeroDivisionError), start(plugins=[Failing()]):
        raise ZeroDivisionError
    assert Seen().statuses == ["failed"]
    assert "the callback's" in warnings()[0]


def test_each_callback_has_its_own_state_across_a_resume(start):
    class Counter:
        def __init__(self, by):
            self.by = by

        @hookimpl
        def on_train_batch_end(self, run):
            run.state["count"] = run.extras[self.by] = run.state.get("count", 0) + self.by

    with start(plugins=[Counter(1), Counter(10)]) as run:
        run.step()
        state = run.state_dict()
        run.step()
    with start(plugins=[listener([]), Counter(1), Counter(10)], resume=state) as run:
        run.step()
    assert run.extras == {1: 2, 10: 20}


def test_with_tracking_off_nothing_is_stored_and_callbacks_still_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKHUB_DISABLED", "1")
    heard = []
    with trackhub.start("project", trackers=["not-installed"], plugins=[listener(heard)]) as run:
        for _ in run.epochs(1):
            run.step({"loss": 1.0})
            run.log_checkpoint(__file__, metric="loss", mode="min")
        assert run.wait() == {}
    assert {"train_batch_end", "artifact", "run_end"} <= set(heard)
    assert list(tmp_path.iterdir()) == []
