"""A captured script's run, which opens only when there is something to store, since its name and tags come late."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.leases import Lease
from trackhub._base.messages import say
from trackhub._capture.echoes import Call, Echoes
from trackhub._capture.last_run_id import LastRunId
from trackhub._capture.state import Origin, Shared
from trackhub._contract.data import Status
from trackhub._importing.names import run_id
from trackhub._journal.folder import RunFolder
from trackhub._run.controls import controls
from trackhub._run.opening.resume import Continuation
from trackhub._run.opening.start import start_from
from trackhub._run.ranks import detect_rank
from trackhub._run.relay import Relay
from trackhub._run.run import Run, guest_of
from trackhub._setup import settings as _settings
from trackhub._setup.targets import Choice

NOT_SETTINGS = ("config", "plugins", "resume", "id")
"""The arguments of `capture()` that go to the run itself."""
Ending = tuple[Status, BaseException | None]


class Member(Protocol):
    origin: Origin
    flush: Callable[[], object] | None


class CapturedRun:
    def __init__(self, shared: Shared, unended: list[CapturedRun], parent: CapturedRun | None) -> None:
        self.shared = shared
        self.run: Run | None = None
        """None unless the run is open."""
        self.relay: Relay | None = None
        self.streams: list[Member] = []
        """The streams that are open."""
        self.last_step = 0
        self.echoes = Echoes()
        self.has_several_sdks = False
        self.writer_of: dict[str, str | None] = {}
        """For each series name, the key of the first plain writer that logged it in an SDK's run or a training."""
        self.host: Lease | None = None
        """The lease of the process that owns the run, while this process only adds to it."""
        self.claimed: set[str] = set()
        """The names that an adapter logs. The same names from the trainer's own loggers are dropped as copies."""
        self.deferred: list[Choice] = []
        """Trackers that are added only at the second step, in case the script turns out to write to them itself."""
        self.postponed: list[Callable[[], None]] | None = None
        """Calls that wait while a framework starts its loggers in turn, so that each logger can still name the run."""
        self._first_step: int | None = None
        self._unended, self._parent = unended, parent
        self._origins: list[Origin] = []
        self._ending: Ending | None = None
        self._ended_at: Continuation | None = None
        self._has_ended = False

    @property
    def has_adapter(self) -> bool:
        return any(each.is_framework for each in self._origins)

    @property
    def has_run_or_training(self) -> bool:
        """Whether an SDK's run or a framework's training is open in this run."""
        return any(each.origin.is_run_or_training for each in self.streams)

    @property
    def can_end(self) -> bool:
        """Whether the run can end.

        A run stays open once it has been resumed. Otherwise two models that train in turn would end each other's runs.
        """
        return not (self.streams or self._has_ended or self._children())

    def admits(self, origin: Origin) -> bool:
        same_sdk = [each for each in self._origins if each.tracker == origin.tracker]
        if origin.is_run and any(each.is_run for each in same_sdk):
            return False
        if not origin.is_run_or_training and same_sdk:
            return self.has_run_or_training  # Writers in different folders are different trainings.
        return bool(self.streams)

    def enter(self, stream: Member) -> None:
        origin = stream.origin
        self.streams.append(stream)
        self._mark_unended()
        if any(each.key == origin.key and each.tracker == origin.tracker for each in self._origins):
            if origin.is_run_or_training or not any(each.is_run_or_training for each in self._origins):
                self._ending = None  # The script tries again, so the earlier failure no longer counts.
            return
        is_first_run = origin.is_run and not any(each.is_run for each in self._origins)
        self._origins.append(origin)
        self.has_several_sdks = len({each.tracker for each in self._origins if not each.is_framework}) > 1
        if self.run and self.relay and self.relay.records:
            self._note(origin, self.run)
            if is_first_run:
                self.describe(origin.facts["name"], origin.facts["tags"], None)
            if any(map(self.shared.would_duplicate, self.relay.choices)):
                self.run.warn(f"The script began writing to {origin.tracker} late, so it has this run twice.")

    def leave(self, stream: Member, ending: Ending) -> None:
        self._store_waiting()
        if stream in self.streams:
            self.streams.remove(stream)
        if ending[0] != "finished" and not (self._ending and self._ending[0] != "finished"):
            self._ending = ending
        elif stream.origin.is_run and not any(each.origin.is_run for each in self.streams):
            self._ending = self._ending or ending
        if self.streams:
            return
        if any(each.is_run for each in self._origins):
            self.end()
        elif not self.has_adapter:
            self._ending = self._ending or ending
            # Some scripts open a writer for each step, so a run that has been reopened once stays open. Not in a
            # child of multiprocessing, though, since its pool may kill it without notice.
            if not self._has_ended or _is_multiprocessing_child():
                self.end()

    def open(self, resume: Mapping[str, Any] | None = None) -> Run:
        with self.shared.lock:
            if not self.run:
                self._mark_unended()
                run = self._start(resume)
                self.run, self.relay = run, controls(run).relay()
                self.shared.waiter = self.relay.end_without_waiting(self.shared.waiter)
                self.shared.on_open()
                if self.relay.records:
                    for origin in self._origins:
                        self._note(origin, run)
            postponed, self.postponed = self.postponed, None
            for call in postponed or ():
                call()
            return self.run

    def placed(self) -> Relay:
        """Open the run and move it to its last step, which is where a summary, a file and the end belong."""
        self.open()
        assert self.relay
        if not self.has_adapter:
            self.relay.stand_at(self.last_step)
        return self.relay

    def store(self, values: Mapping[str, Any], step: int, time: float | None) -> None:
        if self.host and not self.host.is_held():
            self._outlive_host()
        relay = self.relay or self.placed()
        relay.log(values, step, time)
        if relay.records:
            self.shared.tally.captured["value"] += len(values)
        if type(step) is int and step > self.last_step:
            self.last_step = step
        if self.deferred:
            self.reach(step)

    def store_all(self, calls: list[Call]) -> None:
        """Store the calls that `echoes` has returned, and save the numbers that it holds back, in case of a kill."""
        for call in calls:
            self.store(*call)
        if changes := self.echoes.changes:
            self.echoes.changes = {}
            controls(self.run or self.open()).held.update(changes)

    def reach(self, step: int) -> None:
        if self._first_step is None:
            self._first_step = step
        elif step != self._first_step:
            self.release()

    def describe(self, name: str | None, tags: tuple[str, ...] | None, note: str | None) -> None:
        name = None if self.shared.is_given("name") else name
        tags = None if self.shared.is_given("tags") else tags
        if note is not None or (self.run and (name or tags is not None)):
            self.placed().edit(name, tags, note)

    def end(self, of_script: Ending | None = None) -> None:
        with self.shared.lock:
            try:
                self._store_waiting()
                for child in self._children():
                    child.end(of_script)
                if self.run or (not self._has_ended and any(each.is_run for each in self._origins)):
                    self._finish(of_script)
            finally:
                self.run = self.relay = None
                self.streams.clear()
                self._has_ended = True
                if self in self._unended:
                    self._unended.remove(self)

    def _finish(self, of_script: Ending | None) -> None:
        run, relay = self.open(), self.placed()
        self.release()
        status, error = self._ending or of_script or ("finished", None)
        if self.host:
            self._outlive_host()
            self.shared.tally.save()
            return
        self._ended_at = Continuation(run.state_dict())
        relay.note_error(error)
        run.finish(status)
        if not self._parent:
            self.shared.ended[run.id] = relay
            if relay.choices and relay.records:
                self.shared.tally.unawaited.add(str(run.dir))
        self.shared.tally.save()

    def _outlive_host(self) -> None:
        """Stop adding to another process's attempt. Anything that is logged later resumes the run."""
        with self.shared.lock:
            if self.host and self.run:
                self.run.finish()
                self.run = self.relay = self.host = None
                self._origins[0].resumes = True

    def _store_waiting(self) -> None:
        self.store_all(self.echoes.release())

    def _mark_unended(self) -> None:
        if self not in self._unended:
            self._unended.append(self)

    def _children(self) -> list[CapturedRun]:
        return [each for each in self._unended if each._parent is self]  # noqa: SLF001

    def release(self) -> None:
        with self.shared.lock:
            deferred, self.deferred = self.deferred, []
            if self.relay:
                self.relay.add_trackers([each for each in deferred if not self._is_duplicate(each)])

    def _start(self, resume: Mapping[str, Any] | None) -> Run:
        facts: dict[str, Any] = {}
        # The name of an SDK's run wins over a training's name, which wins over a folder's.
        for origin in sorted(self._origins, key=lambda each: (not each.is_run, not each.is_framework)):
            facts = {key: fact for key, fact in origin.facts.items() if fact not in (None, "")} | facts
        if self._parent and not self._ended_at:
            parent = self._parent.open()
            self._parent.release()
            return parent.child(facts.get("name", "child"), tags=facts.get("tags"))
        given = dict(self.shared.arguments)
        own: dict[str, Any] = {key: given.pop(key) for key in NOT_SETTINGS if key in given}
        facts = {key: fact for key, fact in facts.items() if not self.shared.is_given(key)}
        try:
            settings = _settings.load(**given) if self._ended_at else _settings.load(**facts, **given)
            start = partial(self._start_own, settings, resume, own)
            key = None if any(each.is_run_or_training for each in self._origins) else self._origins[0].key
            rank = detect_rank(lambda _: None) if settings.rank is None else settings.rank
            return (
                self._share_folder(settings, key, start)
                if key and not (rank or settings.disabled)
                else start()
            )
        except SetupError as error:
            self.shared.warn(f"A run is not captured. {error}")
            self.shared.tally.leave_out("runs that could not be started")
            return start_from(_settings.Settings(dir=Path.cwd(), trackers={}, disabled=True))

    def _start_own(
        self, settings: _settings.Settings, resume: Mapping[str, Any] | None, own: dict[str, Any]
    ) -> Run:
        if self._ended_at:
            return start_from(settings, resume=resume or self._ended_at, keep=self._keeps)
        resume = resume or next(filter(None, (each.saved_state() for each in self._origins)), None)
        found: dict[str, Any] = {"resume": resume, "id": self._known_id(settings, has_state=bool(resume))}
        return start_from(settings, **found | own, keep=self._keeps)

    def _share_folder(self, settings: _settings.Settings, key: str, start: Callable[[], Run]) -> Run:
        """Processes that write to the same folder at the same time share one run, which the first of them owns."""
        last_id = LastRunId(settings.dir, key)
        with last_id.held():
            id = last_id.read()
            if id and id not in self.shared.owned and (folder := RunFolder(settings.dir / id)).is_live():
                self.host = folder.owner_lease(folder.newest()[0])
                return guest_of(folder)
            run = start()
            self.shared.owned.add(run.id)
            last_id.write(run.id)
            return run

    def _keeps(self, choice: Choice) -> bool:
        if self._is_duplicate(choice):
            return False
        # An inline tracker would be captured as if it were the script.
        if choice.inline or choice.plugin in self.shared.imported - self.shared.written.keys():
            self.deferred.append(msgspec.structs.replace(choice, inline=False))
            return False
        return True

    def _is_duplicate(self, choice: Choice) -> bool:
        is_duplicate = self.shared.would_duplicate(choice)
        if is_duplicate and choice.named and choice.name not in self.shared.explained:
            self.shared.explained.add(choice.name)
            say(
                f"{choice.name} gets no second copy, since the script writes to it itself. For a copy in another "
                f"place, give it options under [tool.trackhub.trackers.{choice.name}] in pyproject.toml."
            )
        return is_duplicate

    def _known_id(self, settings: _settings.Settings, *, has_state: bool) -> str | None:
        # A plain writer's folder identifies the run only if there is no SDK's run or training in it.
        origins = [each for each in self._origins if each.is_run_or_training] or self._origins
        for origin in origins:
            resumes = origin.resumes and (origin.key_is_unique or not has_state)
            if origin.key and resumes and (id := LastRunId(settings.dir, origin.key).read()):
                return id
            if origin.former_key and (id := LastRunId(settings.dir, origin.former_key).read()):
                with contextlib.suppress(SetupError):
                    if settings.project in (None, RunFolder(settings.dir / id).newest()[1].project):
                        return id
        # Derive the id from the SDK's own, so that a job resumed on another machine needs no file of this one.
        return next((run_id(each.key) for each in origins if each.key and each.key_is_unique), None)

    def _note(self, origin: Origin, run: Run) -> None:
        tally = self.shared.tally
        tally.runs.add(run.id)
        tally.sources.add(origin.tracker)
        tally.save()
        if origin.key and not origin.is_framework:
            LastRunId(run.dir.parent, origin.key).write(run.id)


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())
