"""JAX values that are still being computed when they are logged."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trackhub
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import ROWS, Kind
from trackhub._run.logging import backlog
from trackhub.callbacks import SystemMetrics
from trackhub.testing import Recorder

GATE = threading.Event()


def _when_open(value):
    if threading.current_thread() is threading.main_thread():
        return value
    assert GATE.wait(10)
    if value < 0:
        raise ValueError("the device is on fire")
    return value


@jax.jit
def _held(value, weights):
    return jax.pure_callback(_when_open, value, value) + 0 * weights


@jax.jit
def _slow(matrix):
    return jax.lax.fori_loop(0, 4, lambda _, each: each @ each, matrix).sum()


def held(value):
    """An array that exists only once the gate is open."""
    while True:
        # JAX runs a program with a callback in the caller's thread, unless an input is unfinished.
        array = _held(np.float32(value), _slow(np.zeros((300, 300), np.float32)))
        if GATE.is_set() or not array.is_ready():
            return array


@pytest.fixture(autouse=True)
def _gate():
    GATE.set()
    held(0).item()
    GATE.clear()
    yield
    GATE.set()


def open_soon():
    threading.Timer(0.05, GATE.set).start()


def records(run):
    folder = RunFolder(run.dir)
    return [each for sizes in folder.segments().values() for each in folder.records(sizes, print)]


def points(run, name):
    return [(each.step, each.body[name]) for each in records(run) if each.kind in ROWS and name in each.body]


def test_the_call_returns_and_the_value_follows_by_itself_at_its_own_place():
    with trackhub.start(trackers=[]) as run:
        run.epoch_start()
        run.step({"loss": held(0.5), "lr": 0.1})
        returned = time.time()
        run.step({"lr": 0.2})
        assert points(run, "lr") == [(1, 0.1), (2, 0.2)]
        assert points(run, "loss") == []
        GATE.set()
        while not points(run, "loss"):
            time.sleep(0.01)
    [late] = [each for each in records(run) if "loss" in each.body]
    assert (late.step, late.epoch, late.body) == (1, 0, {"loss": 0.5})
    assert late.time <= returned


def test_a_series_keeps_its_order_when_a_ready_value_follows():
    with trackhub.start(trackers=[]) as run:
        run.step({"loss": held(3)})
        run.step({"loss": 2.0})
        run.step({"loss": np.float32(1)})
        GATE.set()
        assert run.state_dict()["latest"] == {"loss": 1.0}
        run.step({"loss": 0.0})
    assert points(run, "loss") == [(1, 3.0), (2, 2.0), (3, 1.0), (4, 0.0)]


def test_vectors_nested_values_and_whole_numbers_are_as_if_they_had_been_ready():
    shapes = jax.jit(lambda x: {"v": jnp.stack([x, 2 * x]), "in": {"n": x.astype(int)}, "l": [x, x[None]]})
    with trackhub.start(trackers=[]) as run:
        run.step(shapes(held(2)))
        GATE.set()
    [late] = [each.body for each in records(run) if each.kind is Kind.LOG]
    assert (
        repr(sorted(late.items())) == "[('in/n', 2), ('l/0', 2.0), ('l/1', 2.0), ('v/0', 2.0), ('v/1', 4.0)]"
    )


@pytest.mark.parametrize("call", ["state_dict", "flush", "wait", "epoch_end", "finish", "checkpoint", "fail"])
def test_what_waits_for_the_value(call, tmp_path):
    (weights := tmp_path / "weights").write_text("w")
    with trackhub.start(trackers=[]) as run:
        run.epoch_start()
        run.step({"loss": held(0.5)})
        open_soon()
        if call == "checkpoint":
            run.log_checkpoint(weights, metric="loss", mode="min")
        elif call == "fail":
            run.finish("failed")
        else:
            getattr(run, call)()
        assert points(run, "loss") == [(1, 0.5)]


def test_a_callback_that_reads_values_gets_them_in_their_own_step():
    recorder = Recorder()
    with trackhub.start(trackers=[], plugins=[recorder]) as run:
        loss = held(0.5)
        open_soon()
        run.step({"loss": loss})
        assert recorder.calls[-1].arguments == {"step": 1, "metrics": {"loss": 0.5}}


def test_system_metrics_make_no_call_wait():
    with trackhub.start(trackers=[], plugins=[SystemMetrics()]) as run:
        run.step({"loss": held(0.5)})
        assert points(run, "loss") == []
        assert len(points(run, "system/memory_mib")) == 1
        GATE.set()


def test_a_full_backlog_waits_for_its_oldest_call(monkeypatch):
    monkeypatch.setattr(backlog, "MOST_CALLS", 2)
    with trackhub.start(trackers=[]) as run:
        loss = held(0.5)
        run.step({"loss": loss})
        run.step({"loss": loss})
        open_soon()
        run.step({"loss": loss})
        assert points(run, "loss")[0] == (1, 0.5)


def test_a_value_that_the_next_step_donates_is_kept(warnings):
    update = jax.jit(lambda average: average + 1, donate_argnums=0)
    with trackhub.start(trackers=[]) as run:
        run.step({"other": held(0)})
        first = average = held(1)
        for _ in range(3):
            run.step({"average": average})
            average = update(average)
        assert first.is_deleted()
        GATE.set()
    assert points(run, "average") == [(2, 1.0), (3, 2.0), (4, 3.0)]
    assert warnings() == []


def test_a_failed_or_already_donated_array_costs_only_itself(warnings):
    gone = jnp.ones(())
    gone.delete()
    with trackhub.start(trackers=[]) as run:
        run.step({"bad": held(-1), "good": held(1), "gone": gone})
        run.step({"good": held(2)})
        GATE.set()
    assert points(run, "good") == [(1, 1.0), (2, 2.0)]
    assert sorted(each.partition(" (")[0] for each in warnings()) == [
        f"trackhub: {name!r} is left out: its array was donated, or its computation failed"
        for name in ("bad", "gone")
    ]


def test_a_device_that_hangs_does_not_keep_a_killed_run_from_ending(warnings):
    run = trackhub.start(trackers=[], timeout=0)
    run.step({"loss": held(1), "lr": 0.1})
    run.finish("killed")
    assert trackhub.read(run.id).status == "killed"
    assert "from step 1 on" in warnings()[0]


def test_a_rewind_takes_back_a_value_that_was_still_being_computed():
    with trackhub.start(trackers=[]) as run:
        run.step({"loss": 1.0})
        state = run.state_dict()
        run.step({"loss": 2.0})
    with trackhub.start(trackers=[], resume=state) as run:
        open_soon()
        run.log({"loss": held(9)}, step=5)
        run.step({"loss": held(3)})
    assert trackhub.read(run.id).series("loss") == [(1, 1.0), (2, 3.0)]


def test_an_unfinished_value_that_is_logged_twice_at_a_step_is_warned_of(warnings):
    with trackhub.start(trackers=[]) as run:
        run.step({"loss": held(1)})
        run.log({"loss": held(2)})
        GATE.set()
    assert "logged twice" in warnings()[0]
