"""Putting what a source has decoded into the captured run."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trackhub._capture.captured_run import CapturedRun, Ending
from trackhub._capture.state import Origin
from trackhub._contract.data import Input, Status
from trackhub._importing.names import file_name
from trackhub._journal.status import status_after
from trackhub.sources import (
    Alert,
    Axes,
    Damage,
    End,
    File,
    Item,
    LeftOut,
    Params,
    Restart,
    StepWas,
    Summary,
    Values,
)


class Stream:
    """The `trackhub.sources.Stream` that sources get."""

    def __init__(self, captured: CapturedRun, origin: Origin, flush: Callable[[], object] | None) -> None:
        self.captured, self.origin, self.flush = captured, origin, flush
        self._shared = captured.shared
        if self._shared.is_on:
            captured.enter(self)
        self._is_part = not origin.is_run_or_training and captured.has_run_or_training

    @property
    def last_step(self) -> int:
        step = self.captured.placed().highest_step() if self._shared.is_on else -1
        self.captured.last_step = max(self.captured.last_step, step)
        return step

    def log(
        self, values: Mapping[str, Any], step: int, time: float | None = None, *, step_was: StepWas = "given"
    ) -> None:
        captured, shared = self.captured, self._shared
        if shared.is_muted or not shared.is_on:
            return
        if captured.postponed is not None:
            captured.postponed.append(partial(self.log, values, step, time, step_was=step_was))
            return
        if captured.claimed:
            values = {name: value for name, value in values.items() if name not in captured.claimed}
        if self._is_part:
            values = self._named_apart(values)
        if len(shared.written) > 1:
            with shared.lock:
                captured.store_all(captured.echoes.take(self.origin.tracker, values, step, time, step_was))
        elif values:
            captured.echoes.remember(self.origin.tracker, values, step)
            captured.store(values, step, time)

    def add(self, item: Item) -> None:
        captured, shared = self.captured, self._shared
        if shared.is_muted or not shared.is_on:
            return
        if captured.postponed is not None and isinstance(item, (Params, Summary, Axes)):
            captured.postponed.append(partial(self.add, item))
        elif isinstance(item, Values):
            self.log(item.values, item.step, item.time)
        elif isinstance(item, Params):
            if item.values:
                captured.open().log_params(item.values)
                self.count("param", len(item.values))
        elif isinstance(item, Summary):
            if item.values:
                captured.placed()
                captured.open().log_summary(item.values)
                self.count("summary value", len(item.values))
        elif isinstance(item, Axes):
            for pattern, axis in item.values.items():
                captured.open().define_axis(pattern, axis)
        elif isinstance(item, File):
            self._add_file(item)
        elif isinstance(item, Input):
            captured.placed().add_input(item)
            self.count("input", 1)
        elif isinstance(item, Alert):
            captured.placed()
            captured.open().alert(item.text)
            self.count("alert", 1)
        elif isinstance(item, Restart):
            # A plain writer must not rewind what an adapter, another SDK or another process has logged.
            if not (captured.has_adapter or captured.host) and (
                self.origin.is_run or not captured.has_several_sdks
            ):
                captured.placed().rewind_to(item.step)
                captured.last_step = max(item.step, 0)
        elif isinstance(item, End):
            self.close(item.status)
        elif isinstance(item, LeftOut):
            shared.tally.leave_out(item.kind, item.count)
        elif isinstance(item, Damage):
            shared.tally.leave_out("values that could not be converted")
            shared.warn(item.message)

    def describe(
        self, *, name: str | None = None, tags: Sequence[str] | None = None, note: str | None = None
    ) -> None:
        if self._shared.is_on:
            tags = None if tags is None else tuple(tags)
            self.origin.facts |= {
                key: each for key, each in {"name": name, "tags": tags}.items() if each is not None
            }
            self.captured.describe(name, tags, note)

    def close(self, status: Status | None = None) -> None:
        error = sys.exc_info()[1]
        self.end((status or status_after(error), None if status == "finished" else error))

    def end(self, ending: Ending) -> None:
        if self._shared.is_on:
            with self._shared.lock:
                self.captured.leave(self, ending)

    def _named_apart(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Prefix each name that another writer in this run has used with this writer's label, as for folds."""
        key, writer_of = self.origin.key, self.captured.writer_of
        return {
            name if writer_of.setdefault(name, key) == key else f"{self._label}/{name}": value
            for name, value in values.items()
        }

    @cached_property
    def _label(self) -> str:
        """The part of the writer's folder that tells it from the others: `2` for folds/2/logs."""
        others = {
            part
            for key in self.captured.writer_of.values()
            if key != self.origin.key
            for part in Path(key or "").parts
        }
        own = (part for part in reversed(Path(self.origin.key or "").parts) if part not in others)
        return next(own, str(self.origin.facts["name"]))

    def _add_file(self, file: File) -> None:
        relay = self.captured.placed()
        if not relay.records:
            return
        with tempfile.TemporaryDirectory() as scratch:
            path = file.content if isinstance(file.content, Path) else Path(scratch, file_name(file.name))
            if isinstance(file.content, bytes):
                path.write_bytes(file.content)
            elif callable(file.content):
                file.content(path)
            if file.replaces:
                relay.replace_file(path, file.name, file.type, file.step)
            else:
                relay.log_file(path, file.name, file.type, file.aliases, file.metadata, file.step)
        self.count("file", 1)

    def count(self, kind: str, count: int) -> None:
        if self.captured.relay and self.captured.relay.records:
            self._shared.tally.count(kind, count)
