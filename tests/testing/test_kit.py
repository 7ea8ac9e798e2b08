"""The recorder, and proof that the conformance suite catches broken trackers."""

import math
import re
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

import trackhub
from trackhub import hookimpl, hookspecs
from trackhub.plugin import Destination, ReadBack, digest, flatten
from trackhub.testing import Call, Recorder, TrackerConformance
from trackhub.testing._bench import Bench

STORE = defaultdict(lambda: SimpleNamespace(points={}, params={}, status=None, artifacts={}))


class Sound:
    limits = frozenset()

    @hookimpl
    def on_open(self, run):
        self.held = STORE[run.id]

    @hookimpl
    def on_scalars(self, rows):
        for row in rows:
            for name, value in row.values.items():
                self.keep(row, name, value)

    def keep(self, row, name, value):
        self.held.points[row.id, name] = (name, row.step, value)

    @hookimpl
    def on_rewind(self, step):
        self.held.points = {key: point for key, point in self.held.points.items() if point[1] <= step}

    @hookimpl
    def on_params(self, params):
        self.held.params |= flatten(params)

    @hookimpl
    def on_artifact(self, artifact):
        self.held.artifacts[artifact.name, artifact.slot] = digest(artifact.path)

    @hookimpl
    def on_run_end(self, status):
        self.held.status = status

    @hookimpl
    def on_read_back(self, run):
        held, series = STORE[run.id], defaultdict(list)
        for name, step, value in held.points.values():
            series[name].append((step, value))
        return ReadBack(
            series=series,
            params=held.params,
            status=held.status,
            artifacts=held.artifacts,
            limits=self.limits,
        )


class TestSoundTracker(TrackerConformance):
    tracker = Sound


class Repeats(Sound):
    def keep(self, row, name, value):
        self.held.points[object()] = (name, row.step, value)


class TrustsItsState(Repeats):
    @hookimpl
    def on_open(self, run):
        self.held = STORE[run.id]
        if "count" in run.state:
            self.held.points = dict(list(self.held.points.items())[: run.state["count"]])

    @hookimpl
    def on_flush(self, run):
        run.state["count"] = len(self.held.points)


class StartsAfresh(Sound):
    @hookimpl
    def on_open(self, run):
        STORE.pop(run.id, None)
        self.held = STORE[run.id]


class MergesNames(Sound):
    def keep(self, row, name, value):
        super().keep(row, re.sub("[@#]", "_", name), value)


class Escapes(Sound):
    @hookimpl
    def on_configure(self):
        return Destination(location=str(Path.cwd()))

    def keep(self, row, name, value):
        if name == "../escaped":
            Path(name).touch()


class ChokesOnNan(Sound):
    def keep(self, row, name, value):
        super().keep(row, name, int(value))


class DropsLateSteps(Sound):
    def keep(self, row, name, value):
        if all(step <= row.step for _, step, _ in self.held.points.values()):
            super().keep(row, name, value)


class TakesOneRow(Sound):
    @hookimpl
    def on_scalars(self, rows):
        super().on_scalars(rows[:1])


class Rounds(Sound):
    def keep(self, row, name, value):
        super().keep(row, name, struct.unpack("f", struct.pack("f", value))[0])


class ClipsInfinity(Sound):
    def keep(self, row, name, value):
        super().keep(row, name, math.copysign(sys.float_info.max, value) if math.isinf(value) else value)


class OnePerStep(Sound):
    def keep(self, row, name, value):
        self.held.points[row.step, name] = (name, row.step, value)


class IgnoresRewind(Sound):
    on_rewind = None


class NeverKilled(Sound):
    @hookimpl
    def on_run_end(self, status):
        self.held.status = "failed" if status == "killed" else status


class PlotsTheSummary(Sound):
    @hookimpl
    def on_summary(self, summary, step):
        self.held.points["summary"] = ("val/acc", step, summary["val/acc"])


class ForgetsParams(Sound):
    @hookimpl
    def on_params(self, params):
        self.held.params = flatten(params)


class KeepsTheFirstVersion(Sound):
    @hookimpl
    def on_artifact(self, artifact):
        self.held.artifacts.setdefault((artifact.name, artifact.slot), digest(artifact.path))


class CannotBeRead(Sound):
    on_read_back = None


class CannotTell(Sound):
    @hookimpl
    def on_read_back(self, run):
        return msgspec.structs.replace(super().on_read_back(run), params=None)


class RepeatsTheConsole(Sound):
    @hookimpl
    def on_console(self, new):
        self.held.console = getattr(self.held, "console", "") + new

    @hookimpl
    def on_read_back(self, run):
        return ReadBack(console=STORE[run.id].console)


class DropsTheNote(Sound):
    @hookimpl
    def on_edit(self, note):
        self.held.note = note or ""

    @hookimpl
    def on_read_back(self, run):
        return ReadBack(note=STORE[run.id].note)


class FetchesTheLast(Sound):
    @hookimpl
    def on_fetch(self, path):
        return bool(path.write_text("weights 2", encoding="utf-8"))


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run_one_test(tracker, test):
        name, *arguments = test.split()
        bench = Bench(tracker, {}, tmp_path / str(len(list(tmp_path.iterdir()))), monkeypatch)
        try:
            getattr(TrackerConformance(), f"test_{name}")(bench, *arguments)
        finally:
            bench.close()

    return run_one_test


@pytest.mark.parametrize(
    ("tracker", "test", "message"),
    [
        (Repeats, "redelivery", "at step 3, .* at step 5 more often than logged.*row.id"),
        (TrustsItsState, "redelivery_from_the_start", "1.0 at step 1.*more often than logged"),
        (StartsAfresh, "reopening_mid_stream", "'loss' lacks 1.0 at step 1, 0.5 at step 2"),
        (StartsAfresh, "rewind another-machine", "'loss' lacks 1.0 at step 1"),
        (MergesNames, "awkward_names", "'recall@10' lacks 2.0 at step 1. No series has this name"),
        (Escapes, "awkward_names", "led outside.*safe_name"),
        (ChokesOnNan, "nan_and_extreme_values", "ChokesOnNan.on_scalars raised ValueError.*NaN"),
        (DropsLateSteps, "steps_in_any_order", "'b' lacks 2.0 at step 1"),
        (TakesOneRow, "a_backlog", r"'loss' lacks .* and \d+ more"),
        (PlotsTheSummary, "a_training_loop", "'val/acc' has 0.9 at step 4, which was never logged"),
        (ForgetsParams, "params", "'lr' is missing"),
        (KeepsTheFirstVersion, "artifacts", "notes.txt.*newest version"),
        (KeepsTheFirstVersion, "checkpoints", "'best'.*newest version"),
        (RepeatsTheConsole, "a_failure_is_explained", "a line twice.*position"),
        (DropsTheNote, "an_edit", "missing: note"),
        (FetchesTheLast, "fetching", "newest version of .'net', 'best'"),
        (CannotBeRead, "params", "has no on_read_back"),
    ],
)
def test_a_broken_tracker_fails_with_a_message_that_helps(check, tracker, test, message):
    with pytest.raises((pytest.fail.Exception, AssertionError), match=message):
        check(tracker, test)


@pytest.mark.parametrize(
    ("tracker", "test", "limit", "message"),
    [
        (Rounds, "a_training_loop", "float32", 'declare the limit "float32"'),
        (ClipsInfinity, "nan_and_extreme_values", "no-infinity", "lacks inf at step 2"),
        (OnePerStep, "steps_in_any_order", "last-per-step", "lacks 1.0 at step 100"),
        (IgnoresRewind, "rewind .trackhub", "no-rewind", 'on_rewind, or declare the limit "no-rewind"'),
        (NeverKilled, "status killed", "no-killed", "The status is 'failed'"),
    ],
)
def test_a_limit_passes_only_when_declared(check, tracker, test, limit, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        check(tracker, test)
    check(type("Declared", (tracker,), {"limits": frozenset({limit})}), test)


def test_a_misspelt_limit_is_named(check):
    with pytest.raises(pytest.fail.Exception, match="unknown limit 'float-32'"):
        check(type("Misspelt", (Sound,), {"limits": frozenset({"float-32"})}), "a_training_loop")


def test_what_a_tracker_cannot_tell_is_unchecked(check):
    with pytest.raises(pytest.skip.Exception, match="reports no params"):
        check(CannotTell, "params")


def test_the_recorder_keeps_calls_in_order():
    recorder = Recorder()
    with trackhub.start(trackers=[], plugins=[recorder]) as run:
        run.log({"loss": 0.5}, step=3)
        run.step({"loss": 0.25, "acc": 1})
    assert recorder.series("loss") == [(3, 0.5), (1, 0.25)]
    assert recorder.series("other") == []
    assert Call("on_train_batch_end", {"step": 1, "metrics": {"loss": 0.25, "acc": 1}}) in recorder.calls
    assert recorder.hooks[:3] == ["on_open", "on_pretrain_routine_start", "on_scalars"]
    assert recorder.hooks[-4:] == ["on_train_end", "on_run_end", "on_flush", "on_close"]


def test_the_recorder_has_every_hook_that_a_callback_gets():
    lacking = {name for name in vars(hookspecs) if name.startswith("on_") and not hasattr(Recorder, name)}
    assert lacking == {
        "on_batch",
        "on_read_bookmark",
        "on_configure",
        "on_console",
        "on_deferred",
        "on_early_status",
        "on_fetch",
        "on_promote",
        "on_provenance",
        "on_read_back",
        "on_silence",
        "on_table",
    }


def test_the_recorder_and_the_callbacks_import_nothing_heavy():
    code = "import sys, trackhub.testing, trackhub.callbacks; print({'pytest', 'rich', 'psutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
