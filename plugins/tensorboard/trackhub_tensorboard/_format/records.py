"""Reading the events of one file. TensorBoard's own reader stops at the first damage, and is many times slower."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from trackhub.sources import Damage

HEAD, TAIL = 12, 4
"""The bytes around an event: before it the length and the length's checksum, and after it its own checksum."""
MOST_BYTES = 256_000_000
_CHUNK = 1 << 16
_HEAD = struct.Struct("<QI")
_checksum_at = struct.Struct("<I").unpack_from
_POSSIBLE_LENGTH = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4})", re.DOTALL)


Checksum = Callable[[bytes], int]


def checksums() -> Checksum:
    """Load the function for the format's masked CRC-32C. A captured script may lack its library."""
    from google_crc32c import value

    def checksum(data: bytes) -> int:
        crc: int = value(data)
        return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

    return checksum


class Reader:
    """By default it uses TensorBoard's `Event`, and verifies checksums.

    Capture passes the `Event` of the script's own SDK, and then needs no other library and verifies nothing.
    """

    def __init__(self, event_class: Any = None) -> None:
        self._checksum = None if event_class else checksums()
        if not event_class:
            from tensorboard.compat.proto.event_pb2 import Event

            event_class = Event
        self._parse = event_class.FromString

    def events(self, path: Path, start: int = 0) -> Iterator[tuple[Any, int, int]]:
        """Yield each sound event from the byte `start` on, with the offset and the length of its record."""
        for offset, record in self.records(path, start):
            if not isinstance(record, Damage) and not isinstance(event := self.parse(record, path), Damage):
                yield event, offset, HEAD + len(record) + TAIL

    def parse(self, record: bytes, path: Path) -> Any:
        try:
            return self._parse(record)
        except DecodeError:
            return Damage(f"{path} has a record that is no event.")

    def records(self, path: Path, offset: int = 0) -> Iterator[tuple[int, bytes | Damage]]:
        """Yield each event's offset and bytes, and a `Damage` for each stretch that cannot be read."""
        try:
            if not (size := path.stat().st_size):
                yield 0, Damage(f"{path} is empty.")
            while offset < size:
                start, chunk = offset, _read(path, offset, min(_CHUNK, size - offset))
                length = self._length(chunk, 0)
                if len(chunk) < HEAD or (length is not None and offset + HEAD + length + TAIL > size):
                    yield (
                        start,
                        Damage(f"{path} is cut short: its last event, at byte {start:,}, is not whole."),
                    )
                    return
                if length is None:
                    offset = self._next_head(path, offset + 1, size)
                    yield start, Damage(f"{path} is damaged from byte {start:,} to {offset:,}.")
                elif length > MOST_BYTES:
                    offset += HEAD + length + TAIL
                    too_large = f"an event of more than {MOST_BYTES // 10**6} MB"
                    yield start, Damage(f"{path} has {too_large}, at byte {start:,}.")
                else:
                    if HEAD + length + TAIL > len(chunk):
                        chunk = _read(path, offset, HEAD + length + TAIL)
                    records, used = self._records_of(chunk, path, offset)
                    yield from records
                    offset += used or size
        except OSError as error:
            yield offset, Damage(f"{path} cannot be read: {error.strerror}")

    def _records_of(
        self, chunk: bytes, path: Path, offset: int
    ) -> tuple[list[tuple[int, bytes | Damage]], int]:
        """The whole records at the start of a chunk, and how many bytes they take."""
        records: list[tuple[int, bytes | Damage]] = []
        lengths: dict[bytes, int | None] = {}
        at, size, checksum = 0, len(chunk), self._checksum
        while True:
            head = chunk[at : at + HEAD]
            if (length := lengths.get(head)) is None:
                length = lengths[head] = self._length(head, 0)
            if length is None or (end := at + HEAD + length) + TAIL > size:
                return records, at
            body = chunk[at + HEAD : end]
            if not checksum or checksum(body) == _checksum_at(chunk, end)[0]:
                records.append((offset + at, body))
            else:
                records.append((offset + at, Damage(f"{path} has a damaged event at byte {offset + at:,}.")))
            at = end + TAIL

    def _length(self, data: bytes, at: int) -> int | None:
        if len(data) < at + HEAD:
            return None
        length, stated = _HEAD.unpack_from(data, at)
        return int(length) if not self._checksum or self._checksum(data[at : at + 8]) == stated else None

    def _next_head(self, path: Path, offset: int, size: int) -> int:
        for start in range(offset, size, _CHUNK):
            chunk = _read(path, start, _CHUNK + HEAD - 1)
            for match in _POSSIBLE_LENGTH.finditer(chunk):
                if self._length(chunk, match.start()) is not None:
                    return start + match.start()
        return size


def _read(path: Path, offset: int, count: int) -> bytes:
    # The file is not kept open, since a run can have more files than a process may open.
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(count)
