"""A point is drawn against its axis' value at its own step, whenever that value reaches the journal."""

import random

import pytest
from scripts import install

import trackhub
from trackhub._delivery import late_axes
from trackhub._run.logging.clock import Clock
from trackhub._run.run import controls


@pytest.fixture
def start(site):
    install(site, "along", {"along": "probe:AlongAxes"})

    def started():
        run = trackhub.start(trackers={"along": {"inline": True}})
        run.define_axis("loss", "tokens")
        return run, run.native("along").points

    return started


@pytest.mark.parametrize("seed", range(5))
def test_an_axis_that_lags_by_some_steps(start, seed):
    """The axis is logged at some steps only, and each value comes late, as one that is reduced over ranks does."""
    chance = random.Random(seed)
    run, points = start()
    expected, under_way, tokens = [], [], None
    with run:
        for step in range(1, 60):
            run.step({"loss": 1.0})
            if chance.random() < 0.6:
                under_way.append((step, tokens := 100 * step))
            expected.append((step, tokens))
            while under_way and chance.random() < 0.4:
                at, value = under_way.pop(0)
                run.log({"tokens": value}, step=at)
        for at, value in under_way:
            run.log({"tokens": value}, step=at)
    assert points == expected


def test_a_point_goes_out_as_soon_as_its_axis_has_come(start):
    run, points = start()
    with run:
        run.step({"loss": 1.0, "tokens": 10})
        run.step({"loss": 1.0})
        assert points == [(1, 10)]
        run.log({"tokens": 20})
        run.log({"loss": 1.0}, step=1)
        assert points == [(1, 10), (2, 20), (1, 10)]


def test_a_point_waits_for_a_limited_time_and_not_while_the_trainer_waits(start, monkeypatch):
    run, points = start()
    with run:
        run.step({"tokens": 10})
        run.step({"loss": 1.0})
        assert points == []
        monkeypatch.setattr(late_axes, "WAIT_SECONDS", 0.0)
        run.step({"other": 1.0})
        assert points == [(2, 10)]
        monkeypatch.setattr(late_axes, "WAIT_SECONDS", 3600.0)
        run.step({"loss": 1.0})
        assert run.wait(60)["along"].state == "delivered"
        assert points == [(2, 10), (4, 10)]


def test_values_after_a_rewind_are_not_for_the_points_before_it(start):
    run, points = start()
    with run:
        run.step({"loss": 1.0, "tokens": 10})
        run.step({"loss": 1.0, "tokens": 20})
        run.step({"loss": 1.0})
        controls(run).move_to(Clock(step=1, stepped=True), rewind=True)
        for tokens in (25, 35):
            run.step({"loss": 1.0})
            run.log({"tokens": tokens})
    assert points == [(1, 10), (2, 20), (3, 20), (2, 25), (3, 35)]
