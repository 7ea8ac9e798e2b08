"""Driving one tracker through the real core, and reading it back."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import pytest

from trackhub import Run, hookimpl, start
from trackhub._base.messages import WarnOnce
from trackhub._contract.hooks import register
from trackhub._delivery.cursor import Cursor
from trackhub._delivery.state import DeliveryState
from trackhub._journal.edits import add_edit
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Edit
from trackhub._maintenance.comparison import Expected
from trackhub._maintenance.findings import Part
from trackhub._reading.outline import outline_of
from trackhub._setup.discovery import Installed, Plugin
from trackhub._setup.targets import Target, saved_targets
from trackhub._workers.handles import InlineHandle
from trackhub._workers.questions import packed
from trackhub._workers.waiting import wait
from trackhub.plugin import Artifact, ReadBack, RunInfo, digest
from trackhub.testing import _expected
from trackhub.testing._probe import Faults, with_faults
from trackhub.testing._recorder import Recorder

_NAME = "under-test"
_MODULE = "trackhub_under_test"
_PATIENCE_SECONDS = 60


class _Witness(Recorder):
    """What one run has logged, in all its attempts."""

    def __init__(self) -> None:
        super().__init__()
        self.digests: dict[tuple[str, str | None], str] = {}

    @hookimpl
    def on_artifact(self, artifact: Artifact) -> None:
        self.digests[artifact.name, artifact.slot] = digest(artifact.path)


class Bench:
    def __init__(
        self, tracker: type | str, options: Mapping[str, Any], folder: Path, patch: pytest.MonkeyPatch
    ) -> None:
        self.faults = Faults()
        self.folder = folder
        self._options = dict(options)
        self._witnesses: dict[str, _Witness] = {}
        self._runs: list[Run] = []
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
        instance = self._plugin.instantiate(options)
        self._has = register([instance])[0].has
        if not self._has("on_read_back"):
            pytest.fail(f"{self._plugin.name} has no on_read_back, through which the suite reads it.", False)
        _install(with_faults(instance, self.faults), folder / "site", patch)

    def needs(self, *hooks: str) -> None:
        """Skip unless the tracker has one of these hooks."""
        if not any(map(self._has, hooks)):
            pytest.skip(f"unchecked: {self._plugin.name} has no {' or '.join(hooks)}")

    def start(
        self,
        *,
        id: str | None = None,
        journals: str = ".trackhub",
        options: Mapping[str, Any] | None = None,
        console: bool = False,
        **arguments: Any,
    ) -> Run:
        id = id or os.urandom(6).hex()
        run = start(
            "conformance",
            trackers={_NAME: {**self._options, **(options or {}), "inline": True}},
            plugins=[self._witnesses.setdefault(id, _Witness())],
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

    def deliver(self, run: Run) -> None:
        """Return when the tracker has acknowledged everything so far."""
        __tracebackhide__ = True
        self._expect_delivered(run.wait()[_NAME])

    def _expect_delivered(self, state: DeliveryState) -> None:
        __tracebackhide__ = True
        if self.faults.raised:
            hook, error = self.faults.raised
            raise AssertionError(f"{self._plugin.name}.{hook} raised {error!r}.") from error
        if state.state != "delivered":
            cause = state.error or "on_flush kept returning False"
            pytest.fail(f"{self._plugin.name} did not take the run: {cause}", False)

    def crash(self, run: Run) -> None:
        """Replace the tracker's instance just after a flush, which is not acknowledged."""
        self.faults.crash_after_flush = True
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
        target = msgspec.structs.replace(self._target(run), last_attempt=attempt)
        handle = InlineHandle(folder, target, WarnOnce())
        wait([(handle, None)], patience=_PATIENCE_SECONDS)
        handle.give_up()
        self._expect_delivered(handle.state(None))

    def held(self, run: Run) -> ReadBack:
        __tracebackhide__ = True
        self.deliver(run)
        back = self.ask(run, "on_read_back")
        if not isinstance(back, ReadBack):
            pytest.fail(f"on_read_back returned {back!r} for a run that the tracker has taken.", False)
        return back

    def check(self, run: Run, field: Part = "series", *more: Part) -> None:
        """Fail unless the tracker holds what was logged, or skip if it can tell of none of these fields."""
        __tracebackhide__ = True
        back = self.held(run)
        fields = [each for each in dict.fromkeys((field, *more)) if getattr(back, each) is not None]
        if not fields:
            pytest.skip(f"unchecked: on_read_back reports no {' or '.join((field, *more))}")
        if problems := [problem for each in fields for problem in self._problems(run, back, each)]:
            pytest.fail(
                "\n- ".join([f"{self._plugin.name} does not hold what was logged:", *problems]), False
            )

    def ask(self, run: Run, hook: str, **arguments: Any) -> object:
        """Call a hook on an instance that is never opened."""
        folder, target = RunFolder(run.dir), self._target(run)
        info = RunInfo(folder.newest()[1], folder.path, Cursor.load(folder, target).state, run.warn)
        return self._plugin.build(self._options | target.resolved).call(hook, run=info, **arguments)

    def _problems(self, run: Run, back: ReadBack, field: Part) -> list[str]:
        witness = self._witnesses[run.id]
        return {
            "series": lambda: _expected.series_problems(witness.calls, back),
            "params": lambda: _expected.param_problems(witness.calls, back),
            "status": lambda: _expected.status_problems(witness.calls, back),
            "artifacts": lambda: _expected.artifact_problems(witness.digests, back),
        }.get(field, lambda: self._findings(run, back, field))()

    def location(self, run: Run) -> str:
        return self._target(run).location

    def close(self) -> None:
        self.faults.unreachable = self.faults.acknowledgements_lost = self.faults.crash_after_flush = False
        for run in self._runs:
            run.finish("failed")

    def _findings(self, run: Run, back: ReadBack, part: Part) -> list[str]:
        """What `trackhub verify` would say of one part."""
        folder = RunFolder(run.dir)
        findings = Expected(folder, outline_of(folder)).compare(packed(back))
        return [
            f"{each.kind}: {each.name or part}: {each.detail}"
            for each in findings
            if each.part == part and each.kind != "unchecked"
        ]

    def _target(self, run: Run) -> Target:
        return saved_targets(RunFolder(run.dir), run.warn)[0]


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
