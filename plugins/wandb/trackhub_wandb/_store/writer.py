"""Puts what an attempt logs into the SDK's calls, and passes over what the run already holds."""

from __future__ import annotations

import functools
import json
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from trackhub.plugin import AxisValues, Input, Media, NameMap, Row, TextFiles
from trackhub_wandb._format.names import DIFF, EPOCH, FILLED, REQUIREMENTS, STEP, repair_key
from trackhub_wandb._sdk import runs
from trackhub_wandb._store import labels as _labels
from trackhub_wandb._store.media import pack, write_file
from trackhub_wandb._store.offline import TABLES, OfflineStore, has_file
from trackhub_wandb._store.session import Session

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _writes(method: Callable[Concatenate[Writer, _P], _T]) -> Callable[Concatenate[Writer, _P], _T]:
    @functools.wraps(method)
    def writes(writer: Writer, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with writer.session.lock:
            writer.session.open()
            writer.session.receipts.wrote()
            return method(writer, *args, **kwargs)

    return writes


class Writer:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._run = session.run
        self._names = NameMap(self._run, repair_key, max_bytes=1000)
        self._unchanged: set[str] = set()  # the series whose names W&B takes as they are
        self._newest_given: dict[str, int] = {}  # a position for each lane
        self._axes = AxisValues(self._run.state)
        self._known_axes: set[str] = set()  # those that have had a value
        self._drawn_against: dict[str, str | None] = {}  # by series, as last declared

    @_writes
    def describe_trainer(self) -> None:
        """Fill the overview page. The SDK's own probe could only describe the worker."""
        environment = self._run.environment
        try:
            words = shlex.split(environment.get("command", ""))
        except ValueError:
            words = environment["command"].split()
        program = os.path.basename(environment.get("program", ""))
        after_program = next(
            (at + 1 for at, word in enumerate(words) if os.path.basename(word) == program), 1
        )
        names = {"program": "program", "root": "cwd", "host": "host", "username": "user", "python": "python"}
        facts: dict[str, Any] = {theirs: environment.get(ours) for theirs, ours in names.items()}
        facts |= {"args": words[after_program:], "git": {"commit": environment.get("git_commit")}}
        facts["startedAt"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._run.created))
        self._add_text("wandb-metadata.json", json.dumps(facts).encode())

    @_writes
    def params(self, params: Mapping[str, Any]) -> None:
        self.session.config.add(params)

    @_writes
    def input(self, input: Input) -> None:
        self.session.config.add_input(input)

    @_writes
    def rows(self, rows: Sequence[Row]) -> None:
        session = self.session
        for row in rows:
            values, axes = row.values, self._axes.follow(row)
            if not self._known_axes.issuperset(axes):
                self._known_axes.update(axes)
                self._redeclare()
            if not (self._unchanged.issuperset(values) and session.defined.issuperset(values)):
                values = {self._series(name): value for name, value in values.items()}
            self._newest_given[row.id.source] = row.id.position
            if not session.receipts.holds(row):
                # The SDK could repeat the axes itself, but then `verify` could not tell them from logged points.
                filled = {self._names(axis): axes[axis] for axis in axes if axis not in row.values}
                self._log(row, {**values, **filled, FILLED: json.dumps([*filled])} if filled else values)

    @_writes
    def axes(self, axes: Mapping[str, str]) -> None:
        self._axes.define(axes)
        self.session.config.note(axes=json.dumps(axes))
        self._redeclare()

    @_writes
    def table(self, path: Path) -> None:
        self._add_file(f"tables/{path.name}", path.read_bytes())

    @_writes
    def media(self, media: Media) -> str | None:
        """Log the value's row, and return the name of its file. Online, the files are then sent apart from the row."""
        session, native, store = self.session, self.session.native, self.session.store
        self._newest_given[media.id.source] = media.id.position
        held = session.receipts.holds(media)
        with tempfile.TemporaryDirectory() as scratch:
            tables = Path(scratch) if session.online or held else Path(native.settings.sync_dir, TABLES)
            if (packed := pack(self._run, str(session.target.id), media, tables)) is None:
                return None
        if isinstance(store, OfflineStore):
            if packed.data is not None and not (held and has_file(store.files, packed.cell)):
                self._add_file(packed.cell["path"], packed.data)
            if packed.table is not None and not held:
                native.log_artifact(packed.table)
        name = self._names(media.name)
        if packed.chart is None:
            self._series(media.name, is_scalar=False)
        else:
            if name not in session.defined:
                packed.chart.set_key(name)
                runs.show_chart(native, self._run, packed.chart)
                session.config.send()
                session.defined.add(name)
            name = f"{name}_table"
        if not held:
            self._log(media, {name: packed.cell})
        return packed.cell.get("path")

    @_writes
    def summary(self, summary: Mapping[str, float | str]) -> None:
        stored = {self._names(name): value for name, value in summary.items()}
        self._run.state["summary"] = self._run.state.get("summary", {}) | stored
        self.session.native.summary.update(stored)

    @_writes
    def rewind(self, step: int, when: float) -> None:
        # Rows logged after the rewind are valid. They are there if the rewind is delivered again, and only
        # then does the clock decide.
        session = self.session
        if any(
            mark.step > step
            and (
                session.is_first_opening
                or self._newest_given.get(lane, -1) >= mark.position
                or mark.time <= when
            )
            for lane, mark in session.receipts.rows.items()
        ):
            session.label(_labels.rewound(session.labels, step))

    @_writes
    def edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        session = self.session
        labels = _labels.edited(self._run, session.target, session.labels, name, tags, note)
        if labels != session.labels and (self._run.edit_only or not session.is_late):
            session.label(labels)

    @_writes
    def console(self, new: str, position: int) -> None:
        """`new` ends at byte `position` of the attempt's output."""
        session, attempt = self.session, repr(self._run.started)
        ledger = session.receipts.ledger
        if (unseen := position - ledger.console.get(attempt, 0)) > 0:
            runs.write_console(session.native, new.encode()[-unseen:].decode(errors="ignore"))
            ledger.console = ledger.console | {attempt: position}
            # At once, so that a kill seldom comes between the lines and the note that they were sent.
            session.receipts.send()

    @_writes
    def error(self, traceback: str) -> None:
        session, ledger = self.session, self.session.receipts.ledger
        session.config.note(error=traceback)
        if self._run.started not in ledger.errors and not session.target.joined:
            runs.write_console(session.native, traceback.rstrip("\n") + "\n")
            ledger.errors = [*ledger.errors, self._run.started]
        session.receipts.send()

    @_writes
    def provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        session = self.session
        session.config.note(git_dirty=dirty)
        # A newer attempt, or the SDK of a joined run, has written files of these names.
        if not (session.is_late or session.target.joined):
            for name, data in (
                TextFiles(packages=REQUIREMENTS, diff=DIFF).for_provenance(packages, diff).items()
            ):
                if data:
                    self._add_text(name, data)

    def _add_text(self, name: str, data: bytes) -> None:
        if self.session.online:
            self._run.defer(name, {"name": name, "text": data.decode()})
        else:
            self._add_file(name, data)

    def _add_file(self, name: str, data: bytes) -> None:
        folder = self.session.native.dir
        write_file(path := Path(folder, name), data)
        self.session.native.save(str(path), base_path=folder, policy="end")

    def _redeclare(self) -> None:
        for name, axis in list(self._drawn_against.items()):
            if axis != self._axes.axis_of(name):
                self.session.defined.discard(self._names(name))
                self._series(name)

    def _series(self, name: str, *, is_scalar: bool = True) -> str:
        stored = self._names(name)
        if stored not in self.session.defined:
            # By name, since a wildcard would move the user's own charts in a joined run.
            axis = self._axes.axis_of(name) if is_scalar else None
            if is_scalar:
                self._drawn_against[name] = axis
            along = self._names(axis) if axis else STEP
            self.session.native.define_metric(stored, step_metric=along, step_sync=False)
            self.session.defined.add(stored)
        if stored == name:
            self._unchanged.add(name)
        return stored

    def _log(self, record: Row | Media, values: Mapping[str, Any]) -> None:
        row = {**values, STEP: record.step, "_timestamp": record.time}
        if record.epoch is not None:
            row[EPOCH] = record.epoch
        self.session.receipts.log(record, row)
