"""Puts what an attempt logs into W&B's terms, and passes over what the run already holds."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from trackhub.plugin import Media, NameMap, Positions, Row, write_atomically
from trackhub_wandb._format.names import DIFF, EPOCH, OWN, REQUIREMENTS, STEP, media_file_name, repair_key
from trackhub_wandb._store import labels as _labels
from trackhub_wandb._store.offline import TABLES, OfflineStore, has_file
from trackhub_wandb._store.session import Session

_P = ParamSpec("_P")


def _locked(method: Callable[Concatenate[Writer, _P], None]) -> Callable[Concatenate[Writer, _P], None]:
    def locked(writer: Writer, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        with writer.session.lock:
            method(writer, *args, **kwargs)

    return locked


class Writer:
    """For a session that is open."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._run = session.run
        self._receipts = session.receipts
        self._positions = Positions({lane: mark.position for lane, mark in self._receipts.rows.items()})
        self._names = NameMap(self._run, repair_key, max_bytes=1000)
        self._defined: set[str] = set()
        self._unchanged: set[str] = set()  # those of them whose names W&B takes as they are
        self._fed: dict[str, int] = {}  # the newest position that this instance was given, by lane

    @_locked
    def params(self, params: Mapping[str, Any]) -> None:
        self.session.config.add(self.session.outlet, params)
        self.session.wrote()

    @_locked
    def rows(self, rows: Sequence[Row]) -> None:
        new = []
        for row in rows:
            values = row.values
            if not self._unchanged.issuperset(values):
                values = {self._series(name): value for name, value in values.items()}
            self._fed[row.id.source] = row.id.position
            if self._positions.add(row.id):
                new.append(self._row(row, values))
        if new:
            self.session.outlet.log(new)
            self.session.wrote()

    @_locked
    def media(self, media: Media) -> None:
        """Log its row. Online, the files that the row refers to are then sent apart from it."""
        from trackhub_wandb._store import media as _media
        from trackhub_wandb._store import sdk_files

        session, outlet, store = self.session, self.session.outlet, self.session.store
        self._fed[media.id.source] = media.id.position
        # Rich values are rows in W&B, so they share the mark of the scalars.
        held = not self._positions.add(media.id)
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            if (value := _media.native_value(self._run, media, scratch)) is None:
                return
            tables = scratch if session.online or held else outlet.file.with_name(TABLES)
            file_name, wandb_id = media_file_name(media.name), str(session.target.id)
            cell, table = sdk_files.pack(wandb_id, value, file_name, media.step, scratch, tables)
            if isinstance(store, OfflineStore):
                if "path" in cell and not (held and has_file(store.files, cell)):
                    file = outlet.file.with_name("files") / cell["path"]
                    file.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(scratch / cell["path"], file)
                    outlet.add_file(cell["path"])
                if table is not None and not held:
                    outlet.add_artifact(table, [])
        name = self._names(media.name)
        if isinstance(value, sdk_files.CustomChart):
            if name not in self._defined:
                value.set_key(name)
                outlet.chart(value.spec.config_key, value.spec.config_value)
                session.config.send(outlet)
                self._defined.add(name)
            name = f"{name}_table"
        else:
            self._series(media.name)
        if not held:
            outlet.log([self._row(media, {name: cell})])
        session.wrote()

    @_locked
    def summary(self, summary: Mapping[str, float | str]) -> None:
        if summary:
            stored = {self._names(name): value for name, value in summary.items()}
            self._run.state["summary"] = self._run.state.get("summary", {}) | stored
            self.session.outlet.summary(stored)
            self.session.wrote()

    @_locked
    def rewind(self, step: int, when: float) -> None:
        # Rows logged after the rewind are valid. They are there if the rewind is delivered again, and only
        # then does the clock decide.
        session = self.session
        if any(
            mark.step > step
            and (session.is_first_opening or self._fed.get(lane, -1) >= mark.position or mark.time <= when)
            for lane, mark in self._receipts.rows.items()
        ):
            session.label(_labels.rewound(session.labels, step))

    @_locked
    def edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        session = self.session
        labels = _labels.edited(self._run, session.target, session.labels, name, tags, note)
        if labels != session.labels and (self._run.edit_only or not session.is_late):
            session.label(labels)

    @_locked
    def console(self, new: str, position: int) -> None:
        """`new` ends at byte `position` of the attempt's output."""
        ledger, attempt = self._receipts.ledger, repr(self._run.started)
        unseen = position - ledger.console.get(attempt, 0)
        # The SDK of a joined run fills the Logs tab itself.
        if new and unseen > 0 and not (self.session.ended or self.session.target.joined):
            self.session.outlet.console(new.encode()[-unseen:].decode(errors="ignore"))
            ledger.console = ledger.console | {attempt: position}
            self._send_ledger()

    @_locked
    def error(self, traceback: str) -> None:
        session, ledger = self.session, self._receipts.ledger
        session.config.note(session.outlet, error=traceback)
        if self._run.started not in ledger.errors and not session.target.joined:
            session.outlet.console(traceback.rstrip("\n") + "\n")
            ledger.errors = [*ledger.errors, self._run.started]
        self._send_ledger()

    @_locked
    def provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        session = self.session
        session.config.note(session.outlet, git_dirty=dirty)
        session.wrote()
        # A newer attempt, or the SDK of a joined run, has written files of these names.
        if session.is_late or session.target.joined:
            return
        for name, text in {REQUIREMENTS: "".join(f"{line}\n" for line in packages), DIFF: diff}.items():
            if text and session.online:
                self._run.defer(name, {"name": name, "text": text})
            elif text:
                write_atomically(session.outlet.file.with_name("files") / name, text.encode(errors="replace"))
                session.outlet.add_file(name)

    def _send_ledger(self) -> None:
        """At once, so that a kill seldom comes between lines of the console and the note that they were sent."""
        self.session.wrote()
        self._receipts.send(self.session.outlet)

    def _series(self, name: str) -> str:
        stored = self._names(name)
        if stored not in self._defined:
            # By name, since a wildcard would move the user's own charts in a joined run.
            self.session.outlet.define(stored, STEP)
            self._defined.add(stored)
        if stored == name:
            self._unchanged.add(name)
        return stored

    def _row(self, record: Row | Media, values: Mapping[str, Any]) -> dict[str, Any]:
        row = {**values, STEP: record.step, "_timestamp": record.time, OWN: self._receipts.mark(record)}
        if record.epoch is not None:
            row[EPOCH] = record.epoch
        return row
