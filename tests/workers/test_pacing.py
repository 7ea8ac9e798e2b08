"""Giving way to the trainer's loop, on clocks that the tests move."""

import os
import time

import pytest
from probe import Seen
from scripts import eventually, install, running

from trackhub._workers import pool, watchdog
from trackhub._workers.cores import Cores, is_runnable, seconds_waited
from trackhub._workers.pacing import Pace


class Simulation:
    """A worker that gets a tenth of a core while it runs, behind a trainer that logs at a steady rate.

    As in a real delivery, reading a row is cheap, and the tracker's `cost` comes when the rows are sent together.
    """

    def __init__(self, rate, cost, *, records_per_step=1):
        self.now = self.cpu = 0.0
        self.delivered = self.turns = 0
        self.lags = []
        self._rate, self._cost, self._records_per_step = rate, cost, records_per_step
        self._pace = Pace(lambda: self.now, lambda: self.cpu)

    def work(self, seconds):
        self.cpu += seconds
        self.now += 10 * seconds

    def run(self, seconds, *, taken=True, failing=False):
        end = self.now + seconds
        while self.now < end:
            if not self._turn(taken, failing):
                self.now += 1
            self.lags.append(self.now - self.delivered / self._rate)

    def _turn(self, taken, failing):
        if not self._pace.begin_turn(cores_are_taken=taken):
            return False
        self.turns += 1
        logged, deadline, enough = int(self.now * self._rate), self.now + 1, failing
        sent = self.delivered
        while self.delivered < logged and self.now < deadline and not enough:
            self.delivered += 1
            self.work(0.00001)
            if self.delivered - sent == 500:
                self.work(500 * self._cost)
                sent = self.delivered
            for _ in range(self._records_per_step):
                enough = self._pace.has_done_enough(self.delivered)
        self.work((self.delivered - sent) * self._cost + 0.01)
        more = self.delivered < logged and not failing
        self._pace.end_turn(has_more=more, has_failed=failing)
        return more


@pytest.mark.parametrize(("cost", "share"), [(0.0014, 0.022), (0.00003, 0.007)])
def test_a_fast_loop_loses_little(cost, share):
    worker = Simulation(500, cost)
    worker.run(600)
    assert worker.cpu / worker.now < share
    assert worker.delivered > 11 * 600


def test_a_cheap_tracker_keeps_up_with_more_than_is_promised():
    worker = Simulation(30, 0.00001)
    worker.run(600)
    assert worker.lags[-1] < 30


@pytest.mark.parametrize("records_per_step", [1, 10])
@pytest.mark.parametrize("cost", [0.00003, 0.0014, 0.005])
def test_ten_steps_a_second_are_kept_up_with(cost, records_per_step):
    worker = Simulation(10, cost, records_per_step=records_per_step)
    worker.run(3600)
    assert max(worker.lags) < 30


@pytest.mark.parametrize("cause", ["a slow start", "an outage"])
def test_what_fell_due_meanwhile_is_made_up_at_once(cause):
    worker = Simulation(10, 0.0014)
    if cause == "an outage":
        worker.run(120, failing=True)
    else:
        worker.work(12)
    worker.run(45)
    assert worker.lags[-1] < 20


def test_a_free_core_ends_a_rest_and_every_limit():
    worker = Simulation(50, 0.0001)
    worker.run(2)
    turns = worker.turns
    worker.run(3)
    assert worker.turns == turns
    worker.run(3, taken=False)
    assert worker.turns == turns + 3 and worker.lags[-1] < 2


def test_a_script_that_never_advances_the_step_is_paced_too():
    now = 0.0
    pace = Pace(lambda: now, lambda: now)
    pace.begin_turn(cores_are_taken=True)
    now = 1.0
    assert any(pace.has_done_enough(0) for _ in range(300))


class Machine:
    """The files in which Linux counts time. Each second adds the shares that it was given."""

    def __init__(self, root, *, idle=0.0, low=0.0, ran=1.0, waited=0.0, nice=0, throttled=0.0, state="R"):
        self._root, self._nice, self._state = root, nice, state
        self._shares = idle, low, ran, waited, throttled
        self.now = 100.0
        for folder in ("proc/7", "sys/fs/cgroup"):
            (root / folder).mkdir(parents=True)
        self.sleep(0)
        self.cores = Cores(7, root=root, clock=lambda: self.now, sleep=self.sleep)

    def sleep(self, seconds):
        self.now += seconds
        idle, low, ran, waited, throttled = (round(100 * self.now * share) for share in self._shares)
        ours, other = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0)) + 1
        ticks = round(100 * self.now)
        for path, text in {
            "proc/stat": f"cpu 1 1 1 {ticks} 1\ncpu{ours} 9 {low} 9 {idle} 0\ncpu{other} 0 0 0 {ticks} 0\nintr 1\n",
            "proc/7/stat": f"7 (a) b) {self._state} {'0 ' * 10}{ran} 0 0 0 20 {self._nice} 1",
            "proc/7/schedstat": f"1 {waited * 10**7} 1",
            "sys/fs/cgroup/cpu.stat": f"usage_usec 1\nnr_periods {ticks}\nnr_throttled {throttled}\n",
        }.items():
            (self._root / path).write_text(text, encoding="ascii")


@pytest.mark.parametrize(
    ("shares", "taken"),
    [
        pytest.param({}, True, id="the trainer fills its cores, whatever other cores do"),
        pytest.param({"idle": 0.9}, False, id="a core is idle"),
        pytest.param({"low": 0.9}, False, id="workers use the spare core"),
        pytest.param({"low": 0.6, "ran": 0.4, "waited": 0.6}, True, id="workers push the trainer aside"),
        pytest.param({"low": 1.0, "nice": 5}, True, id="the trainer has a low priority itself"),
        pytest.param({"ran": 0.1}, False, id="the trainer sleeps on a busy machine"),
        pytest.param({"idle": 0.9, "throttled": 0.9}, True, id="a container is at its quota"),
    ],
)
def test_whether_a_core_is_spare(tmp_path, shares, taken):
    machine = Machine(tmp_path, **shares)
    assert machine.cores.are_taken() is taken
    machine.sleep(1)
    assert machine.cores.are_taken() is taken


def test_nothing_is_paced_where_the_system_does_not_tell(tmp_path):
    assert not Cores(7, root=tmp_path).are_taken()


def test_this_kernel_tells_who_runs_and_waits():
    assert is_runnable(os.getpid())
    assert seconds_waited(os.getpid())[str(os.getpid())] > 0


def test_the_watchdog_does_not_count_waiting_for_a_core(monkeypatch):
    armed, told, now = [], [], 0.0
    monkeypatch.setattr(watchdog.faulthandler, "dump_traceback_later", lambda left, **_: armed.append(left))
    dog = watchdog.Watchdog(told.append, lambda: now)
    dog.allow(120)
    now = 100.0
    dog.excuse({"main": 90.0, "upload": 80.0})
    now = 200.0
    dog.excuse({"main": 90.0, "upload": 80.0})
    dog.excuse({"main": 90.0, "upload": 85.0})
    assert (armed, told, dog.waited) == ([120, 110, 15], [90, 5], 95)


def test_the_trainer_spares_a_silent_worker_that_waits_for_a_core(monkeypatch):
    worker = pool._Worker(None, None)
    worker._heard_at = time.monotonic() - 2 * pool.HOOK_DEADLINE
    assert not worker._is_hung(os.getpid())
    monkeypatch.setattr(pool, "is_runnable", lambda pid: False)
    assert worker._is_hung(os.getpid())
    worker._waited = 2 * pool.HOOK_DEADLINE
    assert not worker._is_hung(os.getpid())


def test_a_resting_worker_delivers_when_waited_for_and_when_its_trainer_dies(site):
    install(site, "crowded", {"crowded": "crowded:Crowded"})
    source = """
        from probe import Seen
        from scripts import eventually
        from trackhub._workers.pool import pool

        def take_turns(count):
            goal = handle.turns + count
            eventually(lambda: handle.turns >= goal)

        run = trackhub.start(trackers=["crowded"])
        (handle,) = pool._workers[0].handles.values()
        run.step({"loss": 1.0})
        run.wait()
        assert len(Seen().series("loss")) == 1

        def is_resting():  # The end of wait() takes a moment to tell.
            run.step({"loss": 1.0})
            take_turns(2)
            return len(Seen().series("loss")) < run.global_step

        eventually(is_resting, seconds=60)
        run.wait()
        assert len(Seen().series("loss")) == run.global_step
        run.step({"last": 1.0})
        print("done", flush=True)
        os.kill(os.getpid(), 9)
    """
    with running(source) as process:
        assert process.wait() == -9
    eventually(lambda: Seen().statuses == ["killed"])
    assert Seen().series("last")


def test_a_resting_worker_notes_what_its_tracker_has_stored_meanwhile(site):
    install(site, "crowded", {"late": "crowded:CrowdedAndLate"})
    source = """
        from probe import Seen
        from scripts import eventually
        from trackhub._workers.pool import pool

        run = trackhub.start(trackers=["late"])
        (handle,) = pool._workers[0].handles.values()
        run.step({"loss": 1.0})
        eventually(lambda: run.wait(0.1) and Seen().series("loss"))

        def is_resting():
            run.step({"loss": 1.0})
            goal = handle.turns + 2
            eventually(lambda: handle.turns >= goal)
            return len(Seen().series("loss")) < run.global_step

        eventually(is_resting, seconds=60)
        sent, before = len(Seen().series("loss")), handle.progress.acknowledged
        open("stored", "w").close()
        eventually(lambda: handle.progress.acknowledged > before, seconds=30)
        assert len(Seen().series("loss")) == sent
        run.finish()
        print("done", flush=True)
    """
    with running(source) as process:
        assert process.wait() == 0
