"""One event file as a source's items."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trackhub.sources import Damage, Item, Values
from trackhub_tensorboard._format.events import Decoder
from trackhub_tensorboard._format.records import parsed, records_in

# The fields of an event: its time, its step unless that is 0, and a summary that ends in a `simple_value`.
_match_scalar = re.compile(
    rb"(?s)\x09.{8}(?:\x10([\x80-\xff]{0,8}[\0-\x7f]))?(\x2a.{0,1000}\x15).{4}"
).fullmatch
_double_at, _float_at = struct.Struct("<d").unpack_from, struct.Struct("<f").unpack_from
_MOST_LAYOUTS = 10_000


@dataclass
class EventFile:
    path: Path
    rename: Callable[[str], str] = str

    def items(self) -> Iterator[Item]:
        decode, shortcut = Decoder(self.path, self.rename).decode, _Shortcut()
        read = shortcut.read
        for record in records_in(self.path):
            if isinstance(record, Damage):
                yield record
            elif values := read(record):
                yield values
            elif isinstance(event := parsed(record, self.path), Damage):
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
