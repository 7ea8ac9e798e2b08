"""`on_batch` and its bookmark."""

import contextlib
import itertools
import random
import sys
from pathlib import Path

import pytest
from scripts import install

import trackhub
from trackhub import hookimpl
from trackhub._base.messages import WarnOnce
from trackhub._contract import batching
from trackhub._contract.hooks import register
from trackhub._contract.info import Identity
from trackhub._delivery.cursor import Cursor
from trackhub._journal.folder import RunFolder
from trackhub._run.controls import controls
from trackhub._run.logging.clock import Clock
from trackhub._setup.targets import saved_targets
from trackhub._workers.handles import InlineHandle
from trackhub._workers.waiting import wait
from trackhub.plugin import RecordId, RecordRejected, Row, RunInfo, RunRefused, background


class Store:
    """A tracker that does as each batch says."""

    def __init__(self):
        self.rows, self.params, self.summary, self.media, self.batches = [], {}, {}, {}, []
        self.status = self.bookmark = None

    @hookimpl
    def on_read_bookmark(self):
        return self.bookmark

    @hookimpl
    def on_batch(self, batch):
        if "bad" in batch.params or any("bad" in row.values for row in batch.rows):
            raise RecordRejected("no bad names")
        if batch.rewind:
            step, until = batch.rewind
            self.rows = [row for row in self.rows if row.step <= step or row.time > until]
            self.media = {
                id: each for id, each in self.media.items() if each.step <= step or each.time > until
            }
        self.rows += batch.rows
        self.params |= batch.params
        self.summary |= batch.summary
        self.status, self.bookmark = batch.status or self.status, batch.bookmark
        self.batches.append(batch)

    def series(self):
        return sorted((row.step, row.values["loss"]) for row in self.rows)


class MediaStore(Store):
    @hookimpl
    def on_media(self, media):
        self.media[media.id] = media


class BackgroundStore(Store):
    @hookimpl
    @background
    def on_media(self, media):
        self.media[media.id] = media


@pytest.fixture(autouse=True)
def _no_time_passes(monkeypatch):
    monkeypatch.setattr(batching, "monotonic", lambda: 0.0)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Install a class as the tracker "store", with all its instances sharing one object's attributes."""

    def install_class(cls):
        store = cls()
        shared = type("Shared", (cls,), {"__init__": lambda self: setattr(self, "__dict__", vars(store))})
        monkeypatch.setattr(sys.modules[__name__], "Shared", shared, raising=False)
        install(tmp_path / "site", "store", {"store": f"{__name__}:Shared"})
        monkeypatch.syspath_prepend(tmp_path / "site")
        return store

    return install_class


def events_of(started, *, steps, rewind=None, params=(), status="finished", clock=None):
    """An attempt's hook calls. Each value is the attempt's start, and `clock` is what its machine's clock says."""
    times = itertools.count(started if clock is None else clock)
    events = [("on_pretrain_routine_start", {}), ("on_params", {"params": dict.fromkeys(params, started)})]
    if rewind is not None:
        events.append(("on_rewind", {"step": rewind, "time": float(next(times)), "checkpoints": []}))
    for step in steps:
        id = RecordId(str(started), step)
        row = Row(id=id, step=step, epoch=None, time=next(times), values={"loss": started})
        events.append(("on_scalars", {"rows": [row]}))
    return [*events, ("on_run_end", {"status": status, "time": next(times), "uploading": False})]


def opened(store, started):
    """Return a function that passes events to a new instance, and flushes."""
    identity = Identity(id="job", project="demo", name="job", created=0, started=started)
    run, (hooks,) = RunInfo(identity, Path(), {}, print), register([store])
    hooks.call("on_open", run=run)

    def deliver(events):
        for hook, arguments in [*events, ("on_flush", {})]:
            hooks.call(hook, run=run, **arguments)

    return deliver


ATTEMPTS = {
    1000: events_of(1000, steps=[1, 2, 3, 4, 5], params="ab", status="killed"),
    2000: events_of(2000, steps=[3, 4, 5, 6], rewind=2, params="bc", status="failed"),
    3000: events_of(3000, steps=[5], rewind=4, params="c"),
}
SERIES = [(1, 1000), (2, 1000), (3, 2000), (4, 2000), (5, 3000)]


@pytest.mark.parametrize("order", list(itertools.permutations(ATTEMPTS)), ids=str)
def test_attempts_in_any_order_cut_short_and_repeated_give_the_same_run(order):
    store, chance = Store(), random.Random(str(order))
    for started in order * 2:
        events = ATTEMPTS[started]
        opened(store, started)(events[: chance.randrange(len(events))])
        opened(store, started)(events)
    assert store.series() == SERIES
    assert store.params == {"a": 1000, "b": 2000, "c": 3000}
    assert store.status == "finished"


def test_an_attempt_that_is_still_open_learns_that_it_has_become_late():
    store = Store()
    first = opened(store, 1000)
    first(ATTEMPTS[1000][:3])
    opened(store, 2000)(ATTEMPTS[2000][:-1])
    first(ATTEMPTS[1000][3:])
    assert store.series() == [(1, 1000), (2, 1000), (3, 2000), (4, 2000), (5, 2000), (6, 2000)]
    assert store.status == "running"


def test_a_rewind_on_a_slow_clock_takes_back_the_older_points():
    store = Store()
    opened(store, 1000)(events_of(1000, steps=[1, 2]))
    opened(store, 2000)(events_of(2000, steps=[2], rewind=1, clock=500))
    assert store.series() == [(1, 1000), (2, 2000)]


def test_a_late_rewind_spares_a_newer_attempt_on_a_slow_clock():
    store = Store()
    opened(store, 3000)(events_of(3000, steps=[3], rewind=2, clock=500))
    opened(store, 2000)(events_of(2000, steps=[2, 3], rewind=1))
    assert store.series() == [(2, 2000), (3, 3000)]


def test_a_bookmark_of_format_1_is_read():
    store = Store()
    store.bookmark = (
        '{"format":1,"batches":3,"positions":{"2000":6},"attempts":[{"started":2000.0,'
        '"times":[2001,2004],"rewinds":[[2000.0,2]],"keys":["06b105e11f","618c4f3e25"]}]}'
    )
    for started in (1000, 2000):
        opened(store, started)(ATTEMPTS[started])
    assert store.batches[0].params == {"a": 1000}
    assert [row.step for batch in store.batches for row in batch.rows] == [1, 2]
    assert not any(batch.rewind for batch in store.batches)


def test_a_bookmark_that_was_cut_short_is_refused():
    store = Store()
    opened(store, 1000)(ATTEMPTS[1000])
    store.bookmark = store.bookmark[:-1]
    with pytest.raises(RunRefused, match="whole and unchanged"):
        opened(store, 1000)


def test_a_server_that_shows_an_old_bookmark_loses_no_notes():
    store = Store()
    deliver = opened(store, 2000)
    for event in ATTEMPTS[2000]:
        store.bookmark = None
        deliver([event])
    opened(store, 2000)(ATTEMPTS[2000])
    assert [step for step, _ in store.series()] == [3, 4, 5, 6]


def test_the_bookmark_grows_with_neither_rows_nor_repeated_params():
    store = Store()
    for started in range(1000, 11000, 1000):
        opened(store, started)(events_of(started, steps=range(100), params=map(str, range(100))))
    assert len(store.bookmark) < 100 * 13 + 10 * 150


def test_an_early_status_is_sent_at_once():
    store = Store()
    opened(store, 1000)([("on_early_status", {"status": "killed", "time": 1234.0}), *ATTEMPTS[1000][2:3]])
    assert [(each.status, each.status_time) for each in store.batches] == [("killed", 1234.0), (None, None)]


def test_an_object_in_plugins_gets_a_row_without_a_flush_once_a_second_has_passed(monkeypatch):
    store = Store()
    with trackhub.start(trackers=[], plugins=[store]) as run:
        monkeypatch.setattr(batching, "monotonic", lambda: 2.0)
        run.step({"loss": 1.0})
        assert store.series() == [(1, 1.0)]


def test_on_batch_needs_on_read_bookmark():
    with pytest.raises(trackhub.SetupError, match="needs on_read_bookmark"):
        register([type("Half", (), {"on_batch": Store.on_batch})()])


def test_an_object_in_plugins_gets_bounded_batches_and_a_resumed_attempt():
    store, other = Store(), Store()
    with trackhub.start(trackers=[], plugins=[store, other], config={"model": {"depth": 3}}) as run:
        for _ in range(3):
            run.step({"loss": 1.0} | dict.fromkeys(map(str, range(3000)), 0.0))
        run.log_summary({"verdict": "good"})
    assert [len(batch.rows) for batch in store.batches] == [2, 1]
    assert [batch.status for batch in store.batches] == ["running", "finished"]
    assert store.batches[0].status_time == run.started
    assert store.params == {"model/depth": 3}
    assert store.summary == {"verdict": "good"}
    assert other.batches == store.batches
    with trackhub.start(trackers=[], plugins=[store], resume=run.state_dict()) as run:
        run.step({"loss": 2.0})
    assert store.series()[3:] == [(4, 2.0)]


def test_only_what_is_rejected_is_passed_over(installed):
    store = installed(Store)
    run = trackhub.start(trackers={"store": {"inline": True}}, config={"lr": 0.1, "bad": 1})
    for name in ("loss", "bad", "loss"):
        run.step({name: 1.0})
    assert run.finish()["store"].rejected == 2
    assert store.series() == [(1, 1.0), (3, 1.0)]
    assert store.params == {"lr": 0.1}
    assert store.status == "finished"


@pytest.mark.parametrize("cls", [MediaStore, BackgroundStore])
def test_delivering_again_brings_back_nothing_that_a_rewind_within_the_attempt_took(cls, installed):
    store = installed(cls)
    with trackhub.start(trackers={"store": {"inline": True}}) as run:
        run.step({"loss": 1.0, "note": trackhub.Text("kept")})
        for _ in range(2):
            run.step({"loss": 9.0, "note": trackhub.Text("rewound")})
        controls(run).move_to(Clock(step=1, stepped=True), rewind=True)
        run.step({"loss": 2.0, "note": trackhub.Text("new")})
    batches = len(store.batches)
    deliver_again(run)
    assert len(store.batches) > batches
    assert store.series() == [(1, 1.0), (2, 2.0)]
    assert [each.value.text for each in store.media.values()] == ["kept", "new"]


def test_an_old_machines_error_and_axes_replace_only_what_no_newer_attempt_has_stored(installed):
    class Described(Store):
        @hookimpl
        def on_error(self, traceback):
            self.summary["traceback"] = traceback

        @hookimpl
        def on_axes(self, axes):
            self.summary["axes"] = axes

    store, runs = installed(Described), []
    for machine in ("old", "new"):
        options = {"id": "job", "dir": machine, "trackers": {"store": {"inline": True}}}
        with contextlib.suppress(KeyError), trackhub.start(**options) as run:
            runs.append(run)
            run.step({"loss": 1.0})
            if machine == "old":
                run.define_axis("*", "epoch")
            raise KeyError(f"{machine} machine")
    del store.summary["axes"]
    deliver_again(runs[0])
    assert "KeyError: 'new machine'" in store.summary["traceback"]
    assert store.summary["axes"] == {"*": "epoch"}


def deliver_again(run):
    folder = RunFolder(run.dir)
    (target,) = saved_targets(folder, print)
    Cursor.discard(folder, target)
    wait([(InlineHandle(folder, target, WarnOnce()), None)], patience=60)
