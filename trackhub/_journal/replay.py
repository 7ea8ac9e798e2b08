"""Turning records into hook calls. The journal holds only what the trainer said; implied events are added here."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec

from trackhub._contract.data import Artifact, Input, Media, RecordId, Row, Status
from trackhub._contract.names import merge
from trackhub._journal.records import Edit, Kind, Provenance, Record
from trackhub._journal.snapshots import StoredFile

_BATCH_VALUES = 5000
# Files are ordered by a count that starts here. Format 1 stored a Unix time instead, and new files must sort later.
_FIRST_ORDER = 10**10


class Phase(enum.IntEnum):
    NEW = 0
    SETTING_UP = 1
    SET_UP = 2
    TRAINING = 3
    TRAINED = 4


# Looking up an enum's member is slow enough to show in the time of a step with a callback.
_STEP, _TRAINING = Kind.STEP, Phase.TRAINING


class TableSize(msgspec.Struct):
    """The number of rows in a growing table, including those that a rewind took back."""

    logged: int = 0
    sent: int = 0
    """How many rows had been logged at the last `on_table`."""


class RunSoFar(msgspec.Struct):
    """What carries over from one attempt to the next."""

    params: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    checkpoints_sent: dict[str, str] = {}
    slots_taken_back: int = 0
    """How many rewinds have emptied slots. A checkpoint that returns to its slot needs a new id."""
    axes: dict[str, str] = {}
    tables: dict[str, TableSize] = {}

    def follow(self, record: Record) -> None:
        if record.kind is Kind.PARAMS:
            self.params = merge(self.params, record.body)
        elif record.kind is Kind.SUMMARY:
            self.summary = self.summary | record.body
        elif record.kind is Kind.AXES:
            self.axes = self.axes | {pattern: str(axis) for pattern, axis in record.body.items()}
        elif record.kind is Kind.REWIND and (keys := record.body.get("summary")):
            self.summary = {key: value for key, value in self.summary.items() if key not in keys}


class AttemptSoFar(msgspec.Struct):
    phase: Phase = Phase.NEW
    step: int = 0
    open_epoch: int | None = None
    epoch_metrics: dict[str, Any] = {}
    checkpoints_held: dict[str, dict[str, StoredFile]] = {}
    file_records: int = 0
    inputs_held: list[Input] = []
    """The inputs whose digest is still to come."""
    edit: Edit | None = None
    """The attempt's newest edit, without its note."""


class Version(msgspec.Struct, frozen=True):
    """One version of an artifact or of a checkpoint's slot, as trackers get it."""

    id: RecordId
    file: StoredFile
    slot: str | None
    order: tuple[float, int]

    def as_artifact(self, path: Path) -> Artifact:
        return self.file.as_artifact(self.id, path, self.slot, self.order)


class EventReceiver(Protocol):
    """What a replay sends its events to, such as a tracker or a run's callbacks."""

    def has(self, hook: str) -> bool: ...

    def call(self, hook: str, **arguments: Any) -> Any: ...

    def warn(self, message: str) -> None: ...

    def take_file(self, version: Version) -> None: ...

    def take_media(self, id: RecordId, record: Record) -> None: ...

    def take_table(self, name: str) -> None: ...


def appended_rows(record: Record) -> int:
    """How many rows a `MEDIA` record adds to a growing table."""
    value = record.body.get("value")
    return len(value.get("rows", ())) if isinstance(value, dict) and value.get("append") else 0


def media_in(id: RecordId, record: Record, warn: Callable[[str], None]) -> Media | None:
    from trackhub._values import codec
    from trackhub._values.table import Table, with_step

    try:
        name, value = str(record.body["name"]), codec.decode(record.body["value"])
    except (KeyError, ValueError) as error:
        warn(f"A rich value at step {record.step} cannot be read ({error}).")
        return None
    if isinstance(value, Table) and value.append:
        value = with_step(value, record.step)
    return Media(id=id, step=record.step, epoch=record.epoch, time=record.time, name=name, value=value)


class Replay:
    def __init__(self, receiver: EventReceiver, run: RunSoFar, attempt: AttemptSoFar, started: float) -> None:
        self._started = started
        self._receiver = receiver
        self._run = run
        self._attempt = attempt
        self._rows: list[Row] = []
        self._values_batched = 0

    def feed(self, id: RecordId, record: Record, late_axes: Mapping[str, float] | None = None) -> None:
        kind, body = record.kind, record.body
        if self._attempt.phase < _TRAINING:
            self._reach(_TRAINING if kind is _STEP else Phase.SETTING_UP)
        if kind is _STEP:
            self._attempt.step = record.step
            self._add_row(id, record, late_axes)
            if self._receiver.has("on_train_batch_end"):
                self._call("on_train_batch_end", step=record.step, metrics=body)
        elif kind is Kind.LOG:
            self._add_row(id, record, late_axes)
        elif kind is Kind.PRETRAIN_ROUTINE_END:
            self._reach(Phase.SET_UP)
        elif kind is Kind.TRAIN_START:
            self._reach(Phase.TRAINING)
        elif kind is Kind.EPOCH_START:
            self._reach(Phase.TRAINING)
            self._close_epoch(self._attempt.step)
            self._attempt.open_epoch = record.epoch
            self._call("on_train_epoch_start", epoch=record.epoch)
        elif kind is Kind.EPOCH_END:
            self._close_epoch(record.step)
        elif kind is Kind.PARAMS:
            self._run.follow(record)
            self._call("on_params", params=body)
        elif kind is Kind.SUMMARY:
            self._run.follow(record)
            self._call("on_summary", summary=body, step=record.step, time=record.time)
        elif kind is Kind.AXES:
            self._run.follow(record)
            self._call("on_axes", axes=self._run.axes)
        elif kind is Kind.REWIND:
            self._rewind(record)
        elif kind is Kind.MEDIA:
            if self._receiver.has("on_media"):
                self.send_rows()
                self._receiver.take_media(id, record)
            if rows := appended_rows(record):
                self._run.tables.setdefault(str(record.body.get("name")), TableSize()).logged += rows
                # The whole table is sent only when it has grown by half, so the total cost is linear in its rows.
                self._send_tables(lambda size: size.logged >= 1.5 * size.sent)
        elif kind is Kind.ARTIFACT:
            self._attempt.file_records += 1
            if file := self._parse(body, StoredFile):
                self._send_file(id, file, self._parse(body.get("slot"), str | None))
        elif kind is Kind.CHECKPOINT:
            self._attempt.file_records += 1
            self._take_checkpoint(body)
        elif kind is Kind.ALERT:
            self._call("on_alert", text=str(body.get("text", "")), step=record.step, time=record.time)
        elif kind is Kind.INPUT and (input := record.parsed(Input)):
            self._take_input(input, is_hashing=bool(body.get("hashing")))
        elif kind is Kind.ERROR:
            traceback = str(body.get("traceback", ""))
            self._call("on_error", traceback=traceback, step=record.step, time=record.time)
        elif kind is Kind.PROVENANCE and (found := record.parsed(Provenance)):
            diff = found.diff if found.send_diff else None
            self._call("on_provenance", packages=found.packages, dirty=found.dirty, diff=diff)
        elif kind is Kind.EDIT and (edit := record.parsed(Edit)):
            self._attempt.edit = Edit(edit.name, edit.tags)
            self._call("on_edit", name=edit.name, tags=edit.tags, note=edit.note)

    def finish_training(self) -> None:
        self._reach(Phase.TRAINING)
        self._close_epoch(self._attempt.step)
        self._send_held_checkpoints()
        if self._attempt.phase < Phase.TRAINED:
            self._attempt.phase = Phase.TRAINED
            self._call("on_train_end", summary=self._run.summary)

    def wind_up(self, status: Status) -> None:
        """Send everything that is due before `on_run_end`, such as the checkpoints that were held back."""
        self._reach(Phase.SETTING_UP)
        if status == "finished":
            self.finish_training()
        self._send_held_checkpoints()
        self._send_tables(lambda size: size.logged > size.sent)
        for input in list(self._attempt.inputs_held):
            self._take_input(input, is_hashing=False)

    def end(self, status: Status, time: float, *, uploading: bool = False) -> None:
        self.wind_up(status)
        self._call("on_run_end", status=status, time=time, uploading=uploading)
        self.send_rows()

    def send_rows(self) -> None:
        if self._rows:
            rows, self._rows, self._values_batched = self._rows, [], 0
            self._receiver.call("on_scalars", rows=rows)

    def _call(self, hook: str, **arguments: Any) -> None:
        # Pending rows go first to keep the order. An event that the plugin does not listen to need not end a batch.
        if self._receiver.has(hook):
            self.send_rows()
            self._receiver.call(hook, **arguments)

    def _reach(self, phase: Phase) -> None:
        while self._attempt.phase < phase:
            reached = self._attempt.phase = Phase(self._attempt.phase + 1)
            if reached == Phase.SETTING_UP:
                self._call("on_pretrain_routine_start")
            elif reached == Phase.SET_UP:
                self._call("on_pretrain_routine_end")
            else:
                self._call("on_train_start", params=self._run.params)

    def _close_epoch(self, step: int) -> None:
        epoch, metrics = self._attempt.open_epoch, self._attempt.epoch_metrics
        if epoch is not None:
            self._attempt.open_epoch, self._attempt.epoch_metrics = None, {}
            self._call("on_fit_epoch_end", epoch=epoch, step=step, metrics=metrics)

    def _add_row(self, id: RecordId, record: Record, late_axes: Mapping[str, float] | None) -> None:
        values = record.body
        if self._attempt.open_epoch is not None and self._receiver.has("on_fit_epoch_end"):
            self._attempt.epoch_metrics.update(values)
        if values and self._receiver.has("on_scalars"):
            self._rows.append(
                Row(
                    id=id,
                    step=record.step,
                    epoch=record.epoch,
                    time=record.time,
                    values=values,
                    late_axes=late_axes or {},
                )
            )
            self._values_batched += len(values)
            if self._values_batched >= _BATCH_VALUES:
                self.send_rows()

    def _rewind(self, record: Record) -> None:
        self._run.follow(record)
        slots = record.body.get("slots") or ()
        checkpoints = [(name, slot) for slot, name in slots]
        self._call("on_rewind", step=record.step, time=record.time, checkpoints=checkpoints)
        self._send_tables(lambda _: True)
        if slots:
            self._run.slots_taken_back += 1
            for slot, name in slots:
                self._run.checkpoints_sent.pop(f"{slot}/{name}", None)
                self._attempt.checkpoints_held.get(name, {}).pop(slot, None)
        if keys := record.body.get("summary"):
            # Most trackers cannot delete from a summary, so the values are overwritten with NaN.
            self._call(
                "on_summary", summary=dict.fromkeys(keys, math.nan), step=record.step, time=record.time
            )

    def _send_tables(self, is_due: Callable[[TableSize], bool]) -> None:
        for name, size in self._run.tables.items():
            if is_due(size):
                size.sent = size.logged
                if self._receiver.has("on_table"):
                    self._receiver.take_table(name)

    def _take_input(self, input: Input, *, is_hashing: bool) -> None:
        bare = msgspec.structs.replace(input, digest=None)
        others = [each for each in self._attempt.inputs_held if each != bare]
        self._attempt.inputs_held = [*others, bare] if is_hashing else others
        if not is_hashing:
            self._call("on_input", input=input)

    def _take_checkpoint(self, body: Mapping[str, Any]) -> None:
        if slots := self._parse(body.get("slots"), dict[str, StoredFile]):
            self._attempt.checkpoints_held[str(body.get("name"))] = slots
            if "best" in slots:
                self._send_checkpoint("best", slots["best"])

    def _send_held_checkpoints(self) -> None:
        held, self._attempt.checkpoints_held = self._attempt.checkpoints_held, {}
        for slots in held.values():
            for slot, file in slots.items():
                self._send_checkpoint(slot, file)

    def _send_checkpoint(self, slot: str, file: StoredFile) -> None:
        key = f"{slot}/{file.name}"
        if self._run.checkpoints_sent.get(key) != file.token:
            self._run.checkpoints_sent[key] = file.token
            self._send_file(RecordId(f"{file.token}.{slot}", self._run.slots_taken_back), file, slot)

    def _send_file(self, id: RecordId, file: StoredFile, slot: str | None) -> None:
        if self._receiver.has("on_artifact"):
            self.send_rows()
            self._receiver.take_file(
                Version(id, file, slot, (self._started, _FIRST_ORDER + self._attempt.file_records))
            )

    def _parse(self, data: Any, shape: Any) -> Any:
        try:
            return msgspec.convert(data, shape)
        except msgspec.ValidationError as error:
            self._receiver.warn(f"The record of an artifact cannot be read ({error}).")
            return None
