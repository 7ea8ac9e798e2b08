"""The plugins that are called in the training process: callbacks, and the objects in `plugins=`."""

from __future__ import annotations

import operator
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pluggy

from trackhub._base.blame import for_trainer
from trackhub._contract.data import RecordId, Status
from trackhub._contract.hooks import HOOK_NAMES, Hooks, caller_of
from trackhub._contract.info import RunInfo
from trackhub._journal.records import Kind, Record
from trackhub._journal.replay import AttemptSoFar, Replay, RunSoFar, Version, media_in

_ARGUMENTS_WITH_VALUES = {"rows", "metrics", "summary", "artifact"}

_State = dict[str, Any]
_Caller = Callable[[dict[str, Any]], object]
_Callers = Sequence[tuple[_Caller, _State]]
"""Functions that each call one method with a dict of arguments, and the state of that method's plugin."""


class LocalPlugins:
    """Events are queued, so what a hook logs reaches every plugin after the event that caused it."""

    def __init__(
        self, run: RunInfo, plugins: Sequence[Hooks], states: dict[str, dict[str, Any]], so_far: RunSoFar
    ) -> None:
        self.state: dict[str, Any] = {}
        """The state of the plugin being called."""
        self.need_values = any(_ARGUMENTS_WITH_VALUES & hooks.argument_names() for hooks in plugins)
        self._run = run
        plugin_states = [(hooks, states.setdefault(key, {})) for key, hooks in _with_keys(plugins)]
        self._callers: dict[str, _Callers] = {}
        """For each hook that is implemented, its methods in the order in which they are called."""
        for hook in HOOK_NAMES:
            if methods := [(each, state) for hooks, state in plugin_states for each in hooks.methods(hook)]:
                self._callers[hook] = self._in_order(hook, methods)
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

        Without `wait`, a thread leaves its events to a thread that is already calling hooks, because one of those
        hooks may be waiting for this thread to end.
        """
        if self._queue and (self._caller is None or not self.is_calling):
            self._call_queued(wait)

    def _call_queued(self, wait: bool) -> None:
        """Empty the queue. This can nest: a signal handler may finish the run in a hook, and then return to it."""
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

    def _in_order(self, hook: str, methods: list[tuple[pluggy.HookImpl, _State]]) -> _Callers:
        """Order methods as pluggy does, except that those with the same mark keep the order given."""
        methods = sorted(methods, key=lambda each: 1 if each[0].trylast else -each[0].tryfirst)
        wrappers = [(each, state) for each, state in methods if each.wrapper or each.hookwrapper]
        callers = [(_direct_caller(each), state) for each, state in methods if (each, state) not in wrappers]
        for wrapper, state in reversed(wrappers):
            callers = [(partial(self._call_wrapped, caller_of(hook, [wrapper]), state, callers), state)]
        return callers

    def _call_wrapped(
        self, wrapper: pluggy.HookCaller, state: _State, inner: _Callers, arguments: dict[str, Any]
    ) -> None:
        """Call a wrapper around `inner`. All of those are called, and the wrapper sees their first exception."""

        def call_inner() -> None:
            errors = []
            for call, inner_state in inner:
                if not self._closed:
                    self.state = inner_state
                    try:
                        call(arguments)
                    except Exception as error:
                        errors.append(error)
            self.state = state
            if errors:
                raise errors[0]

        wrapper.call_extra([call_inner], arguments)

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
        """Do nothing, since only trackers get `on_table`."""

    def take_media(self, id: RecordId, record: Record) -> None:
        if media := media_in(id, record, self.warn):
            self.call("on_media", media=media)


def _direct_caller(method: pluggy.HookImpl) -> _Caller:
    """Call a method without pluggy, whose own call takes longer than writing a step to the journal."""
    function, names, optional = method.function, method.argnames, method.kwargnames
    if optional:
        return lambda arguments: function(
            *[arguments[name] for name in names],
            **{name: arguments[name] for name in optional if name in arguments},
        )
    if len(names) < 2:
        return lambda arguments: function(*[arguments[name] for name in names])
    pick = operator.itemgetter(*names)
    return lambda arguments: function(*pick(arguments))


def _with_keys(plugins: Sequence[Hooks]) -> list[tuple[str, Hooks]]:
    """Key each plugin's state by its class, so that adding another callback before a resume mixes up nothing."""
    seen: Counter[str] = Counter()
    keyed = []
    for hooks in plugins:
        name = type(hooks.plugin).__name__
        seen[name] += 1
        keyed.append((name if seen[name] == 1 else f"{name}#{seen[name]}", hooks))
    return keyed
