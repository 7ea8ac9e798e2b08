"""Capture within one process: wrapping the SDKs, and deciding which of their streams are one run."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from trackhub._base.messages import describe
from trackhub._base.public import public
from trackhub._capture import wrapping
from trackhub._capture.captured_run import NOT_SETTINGS, CapturedRun
from trackhub._capture.sources import installed_sources
from trackhub._capture.spare_run import SpareRun
from trackhub._capture.state import Origin, Shared
from trackhub._capture.stream import Stream
from trackhub._capture.tally import Tally, new_notes_folder, say_last_line
from trackhub._capture.watch import notes_folder, watch_imports
from trackhub._contract.data import Status
from trackhub._importing.names import folder_name
from trackhub._run.ending.exit import open_runs
from trackhub._run.opening import start
from trackhub._run.other_ranks.link import link
from trackhub._setup import settings
from trackhub._setup.checking import check_plugins
from trackhub._workers.process import WorkerProcess
from trackhub.sources import Stream as AnyStream

_session: CaptureSession | None = None


@public("trackhub")
def capture(project: str | os.PathLike[str] | None = None, **start_arguments: Any) -> None:
    """For the rest of this process, record what is given to a tracker's SDK, and attach the frameworks' adapters.

    It does what `trackhub run` does. The arguments are those of `start()`, and override what the script tells its SDK.
    Calling it again ends the runs so far, and sets the arguments for later runs.
    """
    global _session
    start.refuse_unknown(start_arguments)
    arguments = {
        key: each for key, each in {"project": project, **start_arguments}.items() if each is not None
    }
    found = settings.load(**arguments)
    if not found.disabled:
        check_plugins(found, found.trackers or ())
    if not _session:
        _session = CaptureSession(notes := new_notes_folder())
        atexit.register(_say_last_line, notes, os.getpid())
    _session.begin(arguments)
    watch_imports([name for source in installed_sources() for name in source.modules], _session.wrap_module)


def launched() -> CaptureSession:
    """Return this process's session, creating it if `trackhub run` launched the process and it has none yet."""
    global _session
    _session = _session or CaptureSession(notes_folder() or new_notes_folder())
    return _session


def current() -> CaptureSession | None:
    """Return the session if this process is being captured, otherwise None."""
    return _session if _session and _session.shared.is_on else None


def _say_last_line(notes: str, speaker: int) -> None:
    if os.getpid() == speaker:
        say_last_line(notes)


class CaptureSession:
    def __init__(self, notes: str) -> None:
        self.shared = Shared(Tally(notes), self._end_with_script)
        self._wrapped: set[str] = set()
        self._runs: list[CapturedRun] = []
        """The runs that have not ended, the newest last."""
        self._by_key: dict[str, CapturedRun] = {}
        self._flushes: dict[Callable[[], object], str] = {}
        self._awaits_exit = False
        WorkerProcess.detaches = True
        start.on_start.append(self.stop_capturing)
        link.watch()
        os.register_at_fork(after_in_child=self._forget_parent)

    def begin(self, arguments: Mapping[str, Any]) -> None:
        self._end_all(None)
        self._by_key.clear()
        self.shared.arguments, self.shared.is_on = arguments, True

    def stop_capturing(self) -> None:
        """Stop capturing, since the script logs through trackhub itself."""
        if self.shared.is_on:
            self._end_all(None)
            self.shared.is_on = WorkerProcess.detaches = False
            self.shared.tally.note_own_logging()

    def wrap_module(self, name: str) -> None:
        if name not in self._wrapped:
            self._wrapped.add(name)
            for source in installed_sources():
                if name in source.modules:
                    self.shared.imported.add(source.tracker)
                    with self.guard(name):
                        source.on_import(sys.modules[name], self)

    # What sources call

    def open(
        self,
        *,
        tracker: str,
        id: str | None = None,
        former_id: str | None = None,
        folder: Path | None = None,
        resumes: bool = False,
        name: str | None = None,
        name_is_made_up: bool = False,
        project: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        parent: AnyStream | None = None,
        is_run: bool = True,
        points_elsewhere: Callable[[Mapping[str, Any]], bool] | None = None,
        flush: Callable[[], object] | None = None,
    ) -> Stream:
        place = id or (folder and os.path.abspath(folder))
        if folder and name == folder.name:
            name = folder_name(folder.absolute())
        if name and (name_is_made_up or not is_run):
            name = settings.MadeUpName(name)
        origin = Origin(
            tracker=tracker,
            key=f"{tracker}:{place}" if place else None,
            former_key=f"{tracker}:{former_id}" if former_id else None,
            key_is_unique=bool(id),
            resumes=resumes or bool(id),
            is_run=is_run,
            facts={"name": name, "project": project, "group": group, "tags": tuple(tags) or None},
        )
        self.shared.written.setdefault(tracker, []).append(points_elsewhere)
        return self.join(origin, parent.captured if isinstance(parent, Stream) else None, flush)

    def expect(
        self,
        tracker: str,
        *,
        points_elsewhere: Callable[[Mapping[str, Any]], bool] | None = None,
        flush: Callable[[], object] | None = None,
    ) -> None:
        self.shared.written.setdefault(tracker, []).append(points_elsewhere)
        if flush:
            self._flushes[flush] = tracker
        self._end_with_script()

    def spare_run(self, folder: Path) -> SpareRun:
        shared = self.shared
        named = {} if shared.is_given("name") else {"name": folder_name(folder.absolute())}
        given = {key: each for key, each in shared.arguments.items() if key not in NOT_SETTINGS}
        return SpareRun(settings.load(**given | named | ({} if shared.is_on else {"disabled": True})))

    @property
    def is_in_run(self) -> bool:
        return any(run.has_run_or_training for run in self._runs)

    def wrap(self, owner: object, name: str, after: Callable[..., object]) -> None:
        shared, what = self.shared, getattr(getattr(owner, name), "__qualname__", name)

        def decorate(function: Callable[..., Any], *bound: object) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = function(*args, **kwargs)
                try:
                    if shared.is_on:
                        after(result, *bound, *args, **kwargs)
                except Exception as error:
                    self.report_failure(f"A call of {what}", error)
                return result

            return call

        wrapping.wrap(owner, name, decorate)

    def guard(self, what: str) -> _Guard:
        return _Guard(self, what)

    def leave_out(self, kind: str) -> None:
        self.shared.tally.leave_out(kind)
        if not self._awaits_exit:  # Registering can search every module, and this may come at each step.
            self._end_with_script()

    def report_failure(self, what: str, error: BaseException) -> None:
        self.leave_out("calls that capture failed on")
        self.shared.warn(f"{what} is not captured ({describe(error)}).", key=what)

    # Which streams are one run

    def join(
        self, origin: Origin, parent: CapturedRun | None = None, flush: Callable[[], object] | None = None
    ) -> Stream:
        with self.shared.lock:
            run = self._by_key.get(origin.key or "") if origin.resumes else None
            if not (origin.is_run_or_training or parent):
                run = next((each for each in reversed(self._runs) if each.has_run_or_training), run)
            if not (run or parent):
                run = next((each for each in reversed(self._runs) if each.admits(origin)), None)
            run = run or CapturedRun(self.shared, self._runs, parent)
            if not parent:
                for other in list(self._runs):
                    if other is not run and other.can_end:
                        other.end()
            if origin.key:
                self._by_key[origin.key] = run
            stream = Stream(run, origin, flush)
            self._end_with_script()
            return stream

    def _end_with_script(self) -> None:
        # Exit handlers run newest first. This one must be the newest, to flush the streams before their runs end.
        open_runs.remove(id(self))
        open_runs.add(id(self), self._at_exit)
        self._awaits_exit = True

    def _at_exit(self, status: Status) -> None:
        self._end_all((status, open_runs.ending))
        self.shared.tally.save()
        if self.shared.waiter:
            self.shared.waiter.finish()
            self.shared.tally.unawaited.clear()
            self.shared.tally.save()
        for relay in self.shared.ended.values():
            relay.say_end()

    def _end_all(self, ending: tuple[Status, BaseException | None] | None) -> None:
        own = [(each.flush, each.origin.tracker) for run in self._runs for each in run.streams if each.flush]
        for flush, tracker in [*self._flushes.items(), *own]:
            with self.guard(f"The last of what went to {tracker}"):
                flush()
        while self._runs:
            with self.guard("The end of a run"):
                self._runs[-1].end(ending)

    def _forget_parent(self) -> None:
        """Reset the session in a forked child. Inherited streams log on as guests, and new ones start new runs."""
        shared = self.shared
        shared.lock, shared.tally, shared.waiter = threading.RLock(), Tally(shared.tally.notes), None
        shared.ended.clear()
        shared.owned.clear()
        self._awaits_exit = False
        self._runs[:] = [each for each in self._runs if not each.run]


class _Guard:
    def __init__(self, session: CaptureSession, what: str) -> None:
        self._session, self._what = session, what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if is_fault := isinstance(error, Exception):
            self._session.report_failure(self._what, error)
        return is_fault
