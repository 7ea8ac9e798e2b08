"""One event file as a source's items."""

from __future__ import annotations

import re
import struct
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trackhub.sources import Damage, Item, Values
from trackhub_tensorboard._format.events import Decoder
from trackhub_tensorboard._format.records import Reader

# The fields of an event: its time, its step unless that is 0, and a summary that ends in a `simple_value`.
_match_scalar = re.compile(
    rb"(?s)\x09.{8}(?:\x10([\x80-\xff]{0,8}[\0-\x7f]))?(\x2a.{0,1000}\x15).{4}"
).fullmatch
_double_at, _float_at = struct.Struct("<d").unpack_from, struct.Struct("<f").unpack_from
_MOST_LAYOUTS = 10_000


class EventFile:
    def __init__(self, path: Path, reader: Reader) -> None:
        self.path = path
        self.folder = path.parent
        self.rename: Callable[[str], str] = str
        self.opened: float | None = None
        self.first: Any = None
        """The first event with a summary."""
        self._reader = reader
        for event in self.events():
            self.opened = self.opened or event.wall_time
            if event.summary.value:
                self.first = event
                break

    def events(self) -> Iterator[Any]:
        return (event for event, _, _ in self._reader.events(self.path))

    def last_time(self) -> float:
        records = (record for _, record in self._reader.records(self.path) if isinstance(record, bytes))
        last = [self._reader.parse(record, self.path) for record in deque(records, maxlen=1)]
        return max(getattr(event, "wall_time", 0.0) for event in [self.first, *last])

    def items(self) -> Iterator[Item]:
        decode, shortcut = Decoder(self.path, self.rename).decode, _Shortcut()
        read = shortcut.read
        for _, record in self._reader.records(self.path):
            if isinstance(record, Damage):
                yield record
            elif values := read(record):
                yield values
            elif isinstance(event := self._reader.parse(record, self.path), Damage):
                yield event
            else:
                items = decode(event)
                shortcut.learn(record, event, items)
                yield from items


class _Shortcut:
    """Reads events of one scalar, which most are, in half of protobuf's time.

    A tag's events differ only in time, step and value. The bytes between are learnt from its first event.
    """

    def __init__(self) -> None:
        self._names: dict[bytes, str] = {}
        self._last_step: tuple[bytes | None, int] = (None, 0)

    def learn(self, record: bytes, event: Any, items: list[Item]) -> None:
        match, values = _match_scalar(record), event.summary.value
        if match and len(values) == 1 and len(self._names) < _MOST_LAYOUTS:
            plain = type(event)(summary={"value": [{"tag": values[0].tag, "simple_value": 0}]})
            if plain.SerializeToString()[:-4] == match[2] and isinstance(items[0], Values):
                [self._names[match[2]]] = items[0].values

    def read(self, record: bytes) -> Values | None:
        match = _match_scalar(record)
        if not match or (name := self._names.get(match[2])) is None:
            return None
        digits, step = self._last_step
        if match[1] != digits:
            step = 0
            for digit in reversed(match[1] or b""):
                step = step << 7 | digit & 0x7F
            self._last_step = match[1], step
        return Values(step, _double_at(record, 1)[0], {name: _float_at(record, len(record) - 4)[0]})
