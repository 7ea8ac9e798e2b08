"""Driving one tracker through the real core, and reading it back."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Mapping
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import pytest

from trackhub import Run, SetupError, hookimpl, start
from trackhub._base.messages import WarnOnce
from trackhub._contract.hooks import HOOK_NAMES
from trackhub._delivery.cursor import Cursor
from trackhub._delivery.state import DeliveryState
from trackhub._journal.edits import add_edit
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Edit
from trackhub._maintenance.comparison import Expected
from trackhub._maintenance.findings import Part, is_stored
from trackhub._reading.outline import outline_of
from trackhub._setup.discovery import Installed, Plugin
from trackhub._setup.targets import Choice, Target, configure, saved_targets
from trackhub._workers.handles import InlineHandle
from trackhub._workers.pool import pool
from trackhub._workers.questions import packed
from trackhub._workers.waiting import wait
from trackhub.plugin import Artifact, ReadBack, RunInfo, digest
from trackhub.testing import _expected
from trackhub.testing._faults import Faults, with_faults
from trackhub.testing._recorder import Recorder
from trackhub.testing._worker_kills import KillSwitch, worker_module

_NAME = "under-test"
_MODULE = "trackhub_under_test"
_PATIENCE_SECONDS = 60


class _DigestRecorder(Recorder):
    """Records what one run logs in all its attempts. A file's digest is taken at once, since the file can change."""

    def __init__(self) -> None:
        super().__init__()
        self.digests: dict[tuple[str, str | None], str] = {}

    @hookimpl
    def on_artifact(self, artifact: Artifact) -> None:
        self.digests[artifact.name, artifact.slot] = digest(artifact.path)


class Harness:
    """What one test of the suite uses to log runs to the tracker, disturb their delivery, and check the result."""

    def __init__(
        self, tracker: type | str, options: Mapping[str, Any], folder: Path, patch: pytest.MonkeyPatch
    ) -> None:
        self.faults = Faults()
        self.folder = folder
        self.unchecked: set[str] = set()
        """The fields of `ReadBack`, the hooks and the cases that this test had to leave out."""
        self.limits: set[str] = set()
        self._options = dict(options)
        self._recorders: dict[str, _DigestRecorder] = {}
        self._runs: list[Run] = []
        self._site = folder / "site"
        self._has_worker = False
        # Deep, so that a name full of ".." cannot lead out of the test's folder.
        self.working_folder = folder / "a" / "b" / "c" / "work"
        self.working_folder.mkdir(parents=True)
        patch.chdir(self.working_folder)
        for variable in [each for each in os.environ if each.startswith("TRACKHUB_")]:
            patch.delenv(variable)
        self._plugin = (
            Installed().get(tracker)
            if isinstance(tracker, str)
            else Plugin(name=tracker.__name__, state="ready", cls=tracker)
        )
        self.name = self._plugin.name
        self._hooks = list(filter(self._plugin.build(options).has, HOOK_NAMES))
        if "on_read_back" not in self._hooks:
            fail(f"{self.name} has no on_read_back, through which the suite reads it.")
        _install(with_faults(self._plugin.cls, self._hooks, self.faults), self._site, patch)

    def skip(self, what: str, reason: str) -> NoReturn:
        __tracebackhide__ = True
        self.unchecked.add(what)
        pytest.skip(f"unchecked: {reason}")

    def needs(self, *hooks: str) -> None:
        """Skip unless the tracker has one of these hooks."""
        __tracebackhide__ = True
        if not set(hooks) & set(self._hooks):
            self.skip("/".join(hooks), f"{self.name} has no {' or '.join(hooks)}")

    def start(
        self,
        *,
        id: str | None = None,
        journals: str = ".trackhub",
        options: Mapping[str, Any] | None = None,
        tracked: bool = True,
        console: bool = False,
        **arguments: Any,
    ) -> Run:
        """Start a run. If it is not `tracked`, the tracker gets nothing of it until `sync()`."""
        id = id or os.urandom(6).hex()
        run = start(
            "conformance",
            trackers={_NAME: {**self._options, "inline": True, **(options or {})}} if tracked else [],
            plugins=[self._recorders.setdefault(id, _DigestRecorder())],
            id=id,
            dir=journals,
            console=console,
            send_console=console,
            rank=0,
            strict=False,
            disabled=False,
            timeout=_PATIENCE_SECONDS,
            **arguments,
        )
        self._runs.append(run)
        return run

    def start_in_worker(self) -> Run:
        """Start a run whose worker `kill_worker()` can kill, or skip if the tracker cannot run in a worker."""
        __tracebackhide__ = True
        what = "a killed worker"
        if "on_scalars" not in self._hooks:
            self.skip(what, f"{self.name} takes no scalars")
        if not (source := worker_module(self._plugin.cls, self._hooks, self._site)):
            self.skip(what, f"a worker cannot import {self.name}, which is not at the top level of a file")
        (self._site / f"{_MODULE}.py").write_text(source, encoding="utf-8")
        self._has_worker = True
        try:
            return self.start(options={"inline": False})
        except SetupError as error:
            self.start()  # Raises if the fault has nothing to do with workers.
            self.skip(what, str(error))

    def kill_worker(self, run: Run, before_write: int) -> int:
        """Log a row, and have the worker killed as it stores the row. Return how many writes it had come to."""
        __tracebackhide__ = True
        switch = KillSwitch(self._site)
        switch.request(before_write)
        run.step({"loss": 1 / (run.global_step + 1), "kills": before_write})
        self.deliver(run)
        if switch.requested() is not None:
            self.skip("a killed worker", f"{self.name} runs in the training process")
        return switch.writes_counted()

    def deliver(self, run: Run) -> None:
        """Return when the tracker has acknowledged everything so far."""
        __tracebackhide__ = True
        self._expect_delivered(run.wait()[_NAME])

    def crash(self, run: Run) -> None:
        """Replace the tracker's instance just after a flush, which is not acknowledged."""
        __tracebackhide__ = True
        self.faults.crash_after_flush = True
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("trackhub._delivery.back_off._FIRST", 0)  # The test need not wait for the retry.
            run.log({"crashes": 1})
            self.deliver(run)

    def edit(self, run: Run, edit: Edit) -> None:
        """Do to a run that has ended what `trackhub edit` does."""
        __tracebackhide__ = True
        self.deliver(run)
        folder = RunFolder(run.dir)
        now = outline_of(folder)
        assert now.status != "running"
        attempt = add_edit(folder, now.identity, edit, status=now.status, ended=now.last_time, warn=run.warn)
        self._deliver_to(folder, msgspec.structs.replace(self._target(run), last_attempt=attempt))

    def sync(self, run: Run) -> None:
        """Do to a run that has ended what `trackhub sync --to TRACKER --again` does."""
        __tracebackhide__ = True
        folder, choice = RunFolder(run.dir), Choice.of(_NAME, {**self._options, "inline": True})
        attempt, identity = folder.newest()
        target = configure(choice, Installed(), folder, identity, attempt, run.warn)
        target.save(folder)
        Cursor.discard(folder, target)
        self._deliver_to(folder, target.as_stored())

    def read_back(self, run: Run) -> ReadBack:
        __tracebackhide__ = True
        self.deliver(run)
        back = self.ask(run, "on_read_back")
        if not isinstance(back, ReadBack):
            fail(f"on_read_back returned {back!r} for a run that was delivered. Create the run in on_open.")
        self._report(_expected.declaration_problems(back))
        self.limits |= back.limits
        return back

    def check(self, run: Run, *parts: Part, back: ReadBack | None = None, hint: str = "") -> None:
        """Fail unless the tracker holds these parts as logged, by default the series. Skip if it reports none."""
        __tracebackhide__ = True
        back, parts = back or self.read_back(run), parts or ("series",)
        # A run that looks alive for ever misleads, so a missing status has to be declared.
        reported = [each for each in parts if getattr(back, each) is not None or each == "status"]
        checked = [each for each in reported if is_stored(each, back.kinds)]
        self.unchecked |= {*parts} - {*checked}
        if not checked:
            pytest.skip(f"unchecked: on_read_back reports no {' or '.join(parts)}")
        self._report([problem for each in checked for problem in self._problems(run, back, each)], hint)

    def check_times(self, run: Run) -> None:
        __tracebackhide__ = True
        back = self.read_back(run)
        if "no-times" in back.limits or back.series is None or not is_stored("series", back.kinds):
            self.skip("latest_time", f"{self.name} stores no times")
        self._report(_expected.time_problems(self._recorders[run.id].calls, back))

    def ask(self, run: Run, hook: str, **arguments: Any) -> object:
        """Call a hook on an instance that is never opened."""
        folder, target = RunFolder(run.dir), self._target(run)
        info = RunInfo(folder.newest()[1], folder.path, Cursor.load(folder, target).state, run.warn)
        return self._plugin.build(self._options | target.resolved).call(hook, run=info, **arguments)

    def artifacts(self, run: Run) -> list[Artifact]:
        """Return the run's artifacts as `on_promote` gets them, with only a name for a path."""
        return [
            each.file.as_artifact(each.id, Path(each.file.filename), each.slot, each.order)
            for each in outline_of(RunFolder(run.dir)).files.values()
        ]

    def location(self, run: Run) -> str:
        return self._target(run).location

    def close(self) -> None:
        self.faults.unreachable = self.faults.acknowledgements_lost = self.faults.crash_after_flush = False
        for run in self._runs:
            run.finish("failed")
        if self._has_worker:
            pool.shut_down()

    def _deliver_to(self, folder: RunFolder, target: Target) -> None:
        __tracebackhide__ = True
        handle = InlineHandle(folder, target, WarnOnce())
        wait([(handle, None)], patience=_PATIENCE_SECONDS)
        handle.give_up()
        self._expect_delivered(handle.state(None))

    def _expect_delivered(self, state: DeliveryState) -> None:
        __tracebackhide__ = True
        if self.faults.raised:
            hook, error = self.faults.raised
            raise AssertionError(f"{self.name}.{hook} raised {error!r}.") from error
        if state.state != "delivered":
            fail(f"{self.name} did not take the run: {state.error or 'on_flush kept returning False'}")

    def _report(self, problems: list[str], hint: str = "") -> None:
        __tracebackhide__ = True
        if problems:
            fail(
                "\n- ".join([f"{self.name} does not hold what was logged:", *problems]) + f"\n{hint}".rstrip()
            )

    def _problems(self, run: Run, back: ReadBack, part: Part) -> list[str]:
        recorder = self._recorders[run.id]
        match part:
            case "series":
                return _expected.series_problems(recorder.calls, back)
            case "params":
                return _expected.param_problems(recorder.calls, back)
            case "status":
                return _expected.status_problems(recorder.calls, back)
            case "artifacts":
                return _expected.artifact_problems(recorder.digests, back)
        # The other parts are compared as `trackhub verify` compares them.
        folder = RunFolder(run.dir)
        findings = Expected(folder, outline_of(folder)).compare(packed(back))
        hint = ". If the tracker has no form for it, see ReadBack.kinds." * (part == "media")
        return [
            f"{each.kind}: {each.name or part}: {each.detail}{hint * (each.kind == 'missing')}"
            for each in findings
            if each.part == part and each.kind != "unchecked"
        ]

    def _target(self, run: Run) -> Target:
        return saved_targets(RunFolder(run.dir), run.warn)[0]


def fail(message: str) -> NoReturn:
    """Fail without a traceback, which would show only the suite's own code."""
    pytest.fail(message, pytrace=False)


def _install(tracker: type, site: Path, patch: pytest.MonkeyPatch) -> None:
    """Give a class an entry point for the length of one test."""
    metadata = site / f"{_MODULE}-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {_MODULE}\nVersion: 0\n", encoding="utf-8")
    (metadata / "entry_points.txt").write_text(f"[trackhub]\n{_NAME} = {_MODULE}:Tracker\n", encoding="utf-8")
    module = types.ModuleType(_MODULE)
    vars(module)["Tracker"] = tracker
    patch.setitem(sys.modules, _MODULE, module)
    patch.setattr(sys, "path", [str(site), *sys.path])
    # Otherwise each start and each delivery would read every installed distribution.
    entry_points = {_NAME: PathDistribution(metadata).entry_points[_NAME]}
    patch.setattr("trackhub._setup.discovery._entry_points", functools.cache(lambda: entry_points))
