"""One run of a captured script. It opens when there is something to store, by when more of it is known."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.files import write_atomically
from trackhub._base.messages import WarnOnce
from trackhub._capture.echoes import Echoes
from trackhub._capture.tally import Tally
from trackhub._contract.data import Status
from trackhub._importing.names import run_id
from trackhub._run.controls import controls
from trackhub._run.opening.resume import Continuation
from trackhub._run.opening.start import start_from
from trackhub._run.relay import Relay
from trackhub._run.run import Run
from trackhub._setup import settings as _settings
from trackhub._setup.targets import Choice
from trackhub._workers.trackers import Trackers

Ending = tuple[Status, BaseException | None]
PointsElsewhere = Callable[[Mapping[str, Any]], bool]


class Origin(msgspec.Struct, kw_only=True):
    """What a stream says of itself."""

    tracker: str
    key: str | None = None
    key_is_unique: bool = False
    resumes: bool = False
    is_run: bool = False
    is_framework: bool = False
    facts: dict[str, Any] = {}
    """Arguments of `start()`. None stands for one that it does not know."""
    saved_state: Callable[[], Mapping[str, Any] | None] = lambda: None
    """For a framework: the run's state in the checkpoint that it has loaded."""


class Shared:
    """What all of a process's captured runs have in common."""

    def __init__(self, tally: Tally, on_open: Callable[[], None]) -> None:
        self.tally, self.on_open = tally, on_open
        self.lock = threading.RLock()
        self.warn = WarnOnce()
        self.is_on = True
        self.is_muted = False
        """A framework's own logger is being told what the adapter logs too."""
        self.arguments: Mapping[str, Any] = {}
        self.imported: set[str] = set()
        """The trackers whose SDK the script has imported."""
        self.written: dict[str, list[PointsElsewhere | None]] = {}
        """The trackers that it writes to."""
        self.ended: dict[str, Relay] = {}
        self.waiter: Trackers | None = None
        """Waits at exit for the runs that have ended, so that a script's `finish()` takes no longer than before."""

    def is_given(self, setting: str) -> bool:
        """Whether a flag or an argument of `capture()` beats what the script says."""
        return setting in self.arguments or bool(os.environ.get(f"TRACKHUB_{setting.upper()}", "").strip())

    def would_double(self, choice: Choice) -> bool:
        return any(
            not (choice.named and choice.options and elsewhere and elsewhere(choice.options))
            for elsewhere in self.written.get(choice.plugin, ())
        )


class Member(Protocol):
    origin: Origin
    flush: Callable[[], object] | None


class CapturedRun:
    def __init__(self, shared: Shared, unended: list[CapturedRun], parent: CapturedRun | None) -> None:
        self.shared = shared
        self.run: Run | None = None
        """While it is open."""
        self.relay: Relay | None = None
        self.streams: list[Member] = []
        """Those that are open."""
        self.last_step = 0
        self.echoes = Echoes()
        self.has_several_sdks = False
        self.claimed: set[str] = set()
        """The names that an adapter logs."""
        self.held: list[Choice] = []
        """Trackers that wait for the second step, in case the script turns out to write to them itself."""
        self.postponed: list[Callable[[], None]] | None = None
        """While a framework starts its loggers in turn: their calls, which wait until all have named the run."""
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
    def is_left(self) -> bool:
        """Whether it can end. One that was taken up again stays, or two models in turn would end each other's."""
        return not (self.streams or self._has_ended or self._children())

    def admits(self, origin: Origin) -> bool:
        if origin.is_run and any(each.is_run and each.tracker == origin.tracker for each in self._origins):
            return False
        return bool(self.streams)

    def enter(self, stream: Member) -> None:
        origin = stream.origin
        self.streams.append(stream)
        self._be_unended()
        if any(each.key == origin.key and each.tracker == origin.tracker for each in self._origins):
            if origin.is_run or origin.is_framework:
                self._ending = None  # It is tried again.
            return
        is_first_run = origin.is_run and not any(each.is_run for each in self._origins)
        self._origins.append(origin)
        self.has_several_sdks = len({each.tracker for each in self._origins if not each.is_framework}) > 1
        if self.run and self.relay and self.relay.records:
            self._note(origin, self.run)
            if is_first_run:
                self.describe(origin.facts["name"], origin.facts["tags"], None)
            if any(map(self.shared.would_double, self.relay.choices)):
                self.run.warn(f"The script began writing to {origin.tracker} late, so it has this run twice.")

    def leave(self, stream: Member, ending: Ending) -> None:
        self._store_waiting()
        if stream in self.streams:
            self.streams.remove(stream)
        if ending[0] != "finished" and not (self._ending and self._ending[0] != "finished"):
            self._ending = ending
        elif stream.origin.is_run and not any(each.origin.is_run for each in self.streams):
            self._ending = self._ending or ending
        if not self.streams and any(each.is_run for each in self._origins):
            self.end()

    def open(self, resume: Mapping[str, Any] | None = None) -> Run:
        with self.shared.lock:
            if not self.run:
                self._be_unended()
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
        """The open run, at its last step. That is where a summary, a file and the end belong."""
        self.open()
        assert self.relay
        if not self.has_adapter:
            self.relay.stand_at(self.last_step)
        return self.relay

    def store(self, values: Mapping[str, Any], step: int, time: float | None) -> None:
        relay = self.relay or self.placed()
        relay.log(values, step, time)
        if relay.records:
            counts = self.shared.tally.captured
            counts["value"] = counts.get("value", 0) + len(values)
        if type(step) is int and step > self.last_step:
            self.last_step = step
        if self.held:
            self.reach(step)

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
        self._ended_at = Continuation(run.state_dict())
        relay.note_error(error)
        run.finish(status)
        if not self._parent:
            self.shared.ended[run.id] = relay
        self.shared.tally.save()

    def _store_waiting(self) -> None:
        for call in self.echoes.release():
            self.store(*call)

    def _be_unended(self) -> None:
        if self not in self._unended:
            self._unended.append(self)

    def _children(self) -> list[CapturedRun]:
        return [each for each in self._unended if each._parent is self]  # noqa: SLF001

    def release(self) -> None:
        with self.shared.lock:
            held, self.held = self.held, []
            if self.relay:
                self.relay.add_trackers([each for each in held if not self.shared.would_double(each)])

    def _start(self, resume: Mapping[str, Any] | None) -> Run:
        facts: dict[str, Any] = {}
        # A run's name beats a training's, and that beats a folder's.
        for origin in sorted(self._origins, key=lambda each: (not each.is_run, not each.is_framework)):
            facts = {key: fact for key, fact in origin.facts.items() if fact not in (None, "")} | facts
        if self._parent and not self._ended_at:
            parent = self._parent.open()
            self._parent.release()
            return parent.child(facts.get("name", "child"), tags=facts.get("tags"))
        given = dict(self.shared.arguments)
        own = {key: given.pop(key) for key in ("config", "plugins", "resume", "id") if key in given}
        facts = {key: fact for key, fact in facts.items() if not self.shared.is_given(key)}
        try:
            if self._ended_at:
                return start_from(_settings.load(**given), resume=resume or self._ended_at, keep=self._keeps)
            settings = _settings.load(**facts, **given)
            resume = resume or next(filter(None, (each.saved_state() for each in self._origins)), None)
            found: dict[str, Any] = {
                "resume": resume,
                "id": self._known_id(settings.dir, has_state=bool(resume)),
            }
            return start_from(settings, **found | own, keep=self._keeps)
        except SetupError as error:
            self.shared.warn(f"A run is not captured. {error}")
            self.shared.tally.leave_out("runs that could not be started")
            return start_from(_settings.Settings(dir=Path.cwd(), trackers={}, disabled=True))

    def _keeps(self, choice: Choice) -> bool:
        if self.shared.would_double(choice):
            return False
        # An inline tracker would be captured as if it were the script.
        if choice.inline or choice.plugin in self.shared.imported - self.shared.written.keys():
            self.held.append(msgspec.structs.replace(choice, inline=False))
            return False
        return True

    def _known_id(self, root: Path, *, has_state: bool) -> str | None:
        for origin in self._origins:
            with contextlib.suppress(OSError):
                if origin.key and origin.resumes and (origin.key_is_unique or not has_state):
                    return _bookmark(root, origin.key).read_text(encoding="utf-8")
        # The same on every machine, so that a resumed job needs none of the earlier one's files.
        return next((run_id(each.key) for each in self._origins if each.key and each.key_is_unique), None)

    def _note(self, origin: Origin, run: Run) -> None:
        tally = self.shared.tally
        tally.runs.add(run.id)
        tally.sources.add(origin.tracker)
        tally.save()
        if origin.key and not origin.is_framework:
            with contextlib.suppress(OSError):
                path = _bookmark(run.dir.parent, origin.key)
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, run.id.encode())


def _bookmark(root: Path, key: str) -> Path:
    """The file that names the run into which an SDK's run or folder was last captured."""
    return root / ".captured" / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
