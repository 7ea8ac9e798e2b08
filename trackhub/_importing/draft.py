"""A found run, read once into scratch files. Nothing goes into a journal until the whole run has been read."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._base.secrets import mask_text
from trackhub._contract.data import Input, Status
from trackhub._contract.names import merge
from trackhub._importing.names import file_name
from trackhub._importing.output import Output
from trackhub._importing.search import explain
from trackhub._journal import frames
from trackhub._journal.frames import framed
from trackhub._journal.inputs import plain_input
from trackhub._journal.records import Kind, Record, alert_text
from trackhub._values import codec
from trackhub._values.params import plain, plain_params, text_of
from trackhub._values.scalars import Normaliser, whole_number
from trackhub.sources import (
    Alert,
    Axes,
    Console,
    Damage,
    End,
    File,
    FoundRun,
    Item,
    LeftOut,
    Params,
    Provenance,
    Restart,
    Summary,
    Values,
)

MOST_NAMES = 100_000
_MOST_MESSAGES = 20
_YEAR_3000 = 32_503_680_000.0
_REPORT_EVERY = 20_000
_LOG = Kind.LOG


class Stretch(msgspec.Struct):
    """The values between two restarts, in a file of journal frames. Each stretch becomes one attempt."""

    path: Path
    restart: Restart | None
    last_time: float = 0.0
    end: End | None = None

    def records(self) -> Iterator[Record]:
        return (entry[0] for entry in frames.read(self.path, 0, self.path.stat().st_size, lambda _: None))


class _WarningsToReport(WarnOnce):
    """Turns the warnings that a live run would get into lines of the report. Only those about a type have a key."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def __call__(self, message: str, key: object = None) -> None:
        if key:
            self._draft.left_out["values that are not numbers"] += 1
        else:
            self._draft.note_damage(f"{self._draft.run.origin}: {message}")


def is_time(time: object) -> bool:
    return isinstance(time, (int, float)) and 0 <= time < _YEAR_3000


class Draft:
    def __init__(self, run: FoundRun, scratch: Path, show: Callable[[int], None] = lambda _: None) -> None:
        self.run = run
        self.stretches: list[Stretch] = []
        self.params: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}
        self.axes: dict[str, str] = {}
        self.files: list[File] = []
        self.inputs: list[Input] = []
        self.alerts: list[Alert] = []
        self.output = Output(scratch / "output")
        self.provenance: Provenance | None = None
        self.left_out: Counter[str] = Counter()
        self.damage: list[str] = []
        self.scalars = self.media = self.last_step = 0
        self.first_time = math.inf
        self.scratch = scratch
        self._show = show
        self._names: set[str] = set()
        self._split = Normaliser(_WarningsToReport(self)).split
        self._file = self._begin(None)
        try:
            self._take_all(run.read())
            self.output.finish()
            if run.note:
                self._take(File(name="notes.md", content=mask_text(text_of(run.note)).encode()))
        except Exception as error:
            # A full disk is not damage in the source. Raise it, so that a partial run is never taken for a whole one.
            if isinstance(error, _CannotWrite):
                raise error.args[0] from None
            self.note_damage(explain(run.origin, error))
        finally:
            self._file.close()

    @property
    def is_empty(self) -> bool:
        return not (self.scalars or self.media or self.params or self.summary or self.files or self.inputs)

    def records(self) -> Iterator[Record]:
        for stretch in self.stretches:
            yield from stretch.records()

    def status(self, stretch: Stretch) -> Status:
        return (
            stretch.end.status if stretch.end else "finished" if stretch is self.stretches[-1] else "killed"
        )

    def note_damage(self, message: str) -> None:
        if len(self.damage) == _MOST_MESSAGES:
            self.damage.append(f"{self.run.origin} has more damage than is listed here.")
        elif len(self.damage) < _MOST_MESSAGES and message not in self.damage:
            self.damage.append(message)

    def _begin(self, restart: Restart | None) -> BinaryIO:
        path = self.scratch / f"{len(self.stretches)}.frames"
        self.stretches.append(Stretch(path, restart, restart.time if restart else 0.0))
        return path.open("wb", buffering=1 << 18)

    def _take_all(self, items: Iterable[Item]) -> None:
        for count, item in enumerate(items, 1):
            try:
                if type(item) is Values:
                    self._take_values(item.step, item.time, item.values)
                else:
                    self._take(item)
            except OSError as error:
                raise _CannotWrite(error) from None
            if not count % _REPORT_EVERY:
                self._show(self.scalars)

    def _take_values(self, given_step: Any, time: float, values: Mapping[str, Any]) -> None:
        step = given_step if type(given_step) is int and 0 <= given_step < 2**63 else whole_number(given_step)
        if step is None:
            self.left_out["values at a step that is no whole number from 0 up"] += len(values)
            return
        stretch = self.stretches[-1]
        if not 0 <= time < _YEAR_3000:
            self.left_out["impossible times"] += 1
            time = stretch.last_time or self.run.created or 0.0
        # Most values are floats under known names, and those need no normalising.
        scalars: Any = values if type(values) is dict else dict(values)
        for name, value in scalars.items():
            if type(value) is not float or name not in self._names:
                scalars = self._take_media(step, float(time), scalars)
                break
        if scalars:
            self._file.write(framed((_LOG, float(time), step, None, scalars)))
            self.scalars += len(scalars)
        if time > stretch.last_time:
            stretch.last_time = time
        if time < self.first_time:
            self.first_time = time
        if step > self.last_step:
            self.last_step = step

    def _take_media(self, step: int, time: float, values: Mapping[str, Any]) -> dict[str, Any]:
        """Write the rich values, and return the scalars."""
        scalars, media = self._split(values)
        self._names.update(scalars, media)
        if len(self._names) > MOST_NAMES:
            raise ValueError(f"it has more than {MOST_NAMES:,} series")
        for name, value in media.items():
            try:
                body = {"name": name, "value": codec.encode(value)}
            except ValueError as error:
                self.note_damage(f"{self.run.origin}: {name!r} at step {step} is left out. {error}")
            else:
                self._file.write(framed((Kind.MEDIA, time, step, None, body)))
                self.media += 1
        return scalars

    def _take(self, item: Item) -> None:
        if isinstance(item, Params):
            self.params = merge(self.params, plain_params(item.values, _WarningsToReport(self)))
        elif isinstance(item, Summary):
            summary, media = self._split(item.values, allow_text=True)
            self.summary |= plain(summary)
            if media:
                self._take_values(
                    self.last_step, self.stretches[-1].last_time or self.run.created or 0, media
                )
        elif isinstance(item, Axes):
            self.axes |= plain(dict(item.values))
        elif isinstance(item, File):
            if isinstance(item.content, bytes):
                path = self.scratch / os.urandom(8).hex() / file_name(item.name)
                path.parent.mkdir()
                path.write_bytes(item.content)
                item = msgspec.structs.replace(item, content=path)
            self.files.append(item)
        elif isinstance(item, Input):
            self.inputs.append(plain_input(item.name, item.type, item.uri, item.digest))
        elif isinstance(item, Alert):
            step, time = whole_number(item.step), item.time if is_time(item.time) else None
            self.alerts.append(Alert(alert_text(text_of(item.text)), step, time))
        elif isinstance(item, Restart):
            self._file.close()
            time = item.time if is_time(item.time) else self.stretches[-1].last_time
            self.last_step = max(item.step, 0)
            self._file = self._begin(Restart(max(item.step, -1), time))
        elif isinstance(item, End):
            self.stretches[-1].end = item if is_time(item.time) else End(item.status)
        elif isinstance(item, Console):
            self.output.add(item.text)
        elif isinstance(item, Provenance):
            self.provenance = item
        elif isinstance(item, LeftOut):
            self.left_out[item.kind] += item.count
        elif isinstance(item, Damage):
            self.note_damage(item.message)
        else:
            raise TypeError(f"its source yielded a {type(item).__name__}")


class _CannotWrite(Exception):
    pass
