"""The plugins that are called in the training process: callbacks, and the objects in `plugins=`."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trackhub._base.blame import for_trainer
from trackhub._contract.data import RecordId, Status
from trackhub._contract.hooks import HOOK_NAMES, Hooks
from trackhub._contract.info import RunInfo
from trackhub._journal.records import Kind, Record
from trackhub._journal.replay import AttemptSoFar, Replay, RunSoFar, Version, media_in

_ARGUMENTS_WITH_VALUES = {"rows", "metrics", "summary", "artifact"}


class LocalPlugins:
    """Events are queued, so what a hook logs reaches every plugin after the event that caused it."""

    def __init__(
        self, run: RunInfo, plugins: Sequence[Hooks], states: dict[str, dict[str, Any]], so_far: RunSoFar
    ) -> None:
        self.state: dict[str, Any] = {}
        """The state of the plugin being called."""
        self.need_values = any(_ARGUMENTS_WITH_VALUES & hooks.argument_names() for hooks in plugins)
        self._run = run
        self._callers: dict[str, list[tuple[Callable[[dict[str, Any]], object], dict[str, Any]]]] = {}
        """For each hook that is implemented, how to call each plugin, and that plugin's state."""
        for key, hooks in _with_keys(plugins):
            state = states.setdefault(key, {})
            for hook in filter(hooks.has, HOOK_NAMES):
                self._callers.setdefault(hook, []).append((hooks.caller(hook), state))
        self._replay = Replay(self, so_far, AttemptSoFar(), run.started)
        self._queue: deque[Record | Callable[[], object]] = deque()
        self._calling = threading.RLock()
        self._caller: int | None = None
        self._errors: list[Exception] = []
        # The count starts again in each attempt, so each attempt is a source of its own.
        self._source, self._count = f"live{round(run.started * 1e6):x}", 0
        self._ended = self._closed = False

    @property
    def is_calling(self) -> bool:
        """Whether this thread is inside a hook."""
        return self._caller == threading.get_ident()

    def open(self) -> None:
        self._queue.append(partial(self.call, "on_open"))
        self.enqueue(Record(Kind.START, 0.0, 0, None, {}))

    def enqueue(self, record: Record) -> None:
        if not self._ended:
            self._queue.append(record)

    def notify(self, hook: str) -> None:
        self._queue.append(partial(self.call, hook))
        self.drain(wait=True)

    def finish_training(self) -> None:
        self._queue.append(self._replay.finish_training)
        self._call_queued(wait=True)

    def end(self, status: Status, time: float) -> None:
        self._ended = True
        self._queue.append(partial(self._replay.end, status, time))
        self._queue.append(partial(self.call, "on_flush"))
        self._queue.append(partial(self.call, "on_close"))
        try:
            self._call_queued(wait=True)
        finally:
            self._closed = True

    def drain(self, *, wait: bool) -> None:
        """Call the queued hooks, and raise the first exception among them.

        Without `wait`, a thread leaves its events to one that is already calling: a hook may be joining it.
        """
        if self._queue and (self._caller is None or not self.is_calling):
            self._call_queued(wait)

    def _call_queued(self, wait: bool) -> None:
        """A signal handler that finishes the run gets here from within a hook, and may return to it."""
        queue, replay = self._queue, self._replay
        while queue and self._calling.acquire(wait):
            interrupted = self._caller, self._errors, self.state
            errors = self._errors = []
            try:
                self._caller = threading.get_ident()
                while queue:
                    try:
                        event = queue.popleft()
                    except IndexError:  # A signal handler has just finished the run, and taken the rest.
                        break
                    if callable(event):
                        event()
                        continue
                    self._count += 1
                    # A named tuple's own constructor is written in Python, and takes twice as long.
                    replay.feed(tuple.__new__(RecordId, (self._source, self._count)), event)
                    replay.send_rows()
            finally:
                if interrupted[0] is None:
                    self._caller = None
                else:
                    self._caller, self._errors, self.state = interrupted
                self._calling.release()
            if errors:
                raise errors[0]

    # What the replay calls

    def has(self, hook: str) -> bool:
        return hook in self._callers

    def call(self, hook: str, **arguments: Any) -> None:
        arguments["run"] = self._run
        for call, state in self._callers.get(hook, ()):
            if not self._closed:
                self.state = state
                try:
                    call(arguments)
                except Exception as error:
                    self._errors.append(for_trainer(error))

    def warn(self, message: str) -> None:
        self._run.warn(message)

    def take_file(self, version: Version) -> None:
        if (path := version.file.path_in(self._run.dir)).exists():
            self.call("on_artifact", artifact=version.as_artifact(path))

    def take_table(self, name: str) -> None:
        """Only trackers get a growing table whole."""

    def take_media(self, id: RecordId, record: Record) -> None:
        if media := media_in(id, record, self.warn):
            self.call("on_media", media=media)


def _with_keys(plugins: Sequence[Hooks]) -> list[tuple[str, Hooks]]:
    """Key each plugin's state by its class, so that adding another callback before a resume mixes up nothing."""
    seen: Counter[str] = Counter()
    keyed = []
    for hooks in plugins:
        name = type(hooks.plugin).__name__
        seen[name] += 1
        keyed.append((name if seen[name] == 1 else f"{name}#{seen[name]}", hooks))
    return keyed
