"""Reading the events of one file. TensorBoard's own reader stops at the first damage, and is many times slower."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event

from trackhub.sources import Damage

MOST_BYTES = 256_000_000
_CHUNK = 1 << 16
_HEAD = struct.Struct("<QI")
_checksum_at = struct.Struct("<I").unpack_from
_POSSIBLE_LENGTH = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4})", re.DOTALL)


def events_in(path: Path) -> Iterator[Any]:
    """Yield each `Event`, and a `Damage` for each stretch that cannot be read."""
    return (each if isinstance(each, Damage) else parsed(each, path) for each in records_in(path))


def parsed(record: bytes, path: Path) -> Any:
    try:
        return Event.FromString(record)
    except DecodeError:
        return Damage(f"{path} has a record that is no event.")


def records_in(path: Path) -> Iterator[bytes | Damage]:
    try:
        size, offset = path.stat().st_size, 0
        if not size:
            yield Damage(f"{path} is empty.")
        while offset < size:
            chunk = _read(path, offset, min(_CHUNK, size - offset))
            length = _length(chunk, 0)
            if len(chunk) < 12 or (length is not None and offset + length + 16 > size):
                yield Damage(f"{path} is cut short: its last event, at byte {offset:,}, is not whole.")
                return
            if length is None:
                start, offset = offset, _next_head(path, offset + 1, size)
                yield Damage(f"{path} is damaged from byte {start:,} to {offset:,}.")
            elif length > MOST_BYTES:
                yield Damage(
                    f"{path} has an event of more than {MOST_BYTES // 10**6} MB, at byte {offset:,}."
                )
                offset += length + 16
            else:
                chunk = chunk if length + 16 <= len(chunk) else _read(path, offset, length + 16)
                records, used = _records_of(chunk, path, offset)
                yield from records
                offset += used or size
    except OSError as error:
        yield Damage(f"{path} cannot be read: {error.strerror}")


def _records_of(chunk: bytes, path: Path, offset: int) -> tuple[list[bytes | Damage], int]:
    """The whole records at the start of a chunk, and how many bytes they take."""
    records: list[bytes | Damage] = []
    lengths: dict[bytes, int | None] = {}
    at, size = 0, len(chunk)
    while True:
        head = chunk[at : at + 12]
        if (length := lengths.get(head)) is None:
            length = lengths[head] = _length(head, 0)
        if length is None or (end := at + 12 + length) + 4 > size:
            return records, at
        body = chunk[at + 12 : end]
        if _masked(body) == _checksum_at(chunk, end)[0]:
            records.append(body)
        else:
            records.append(Damage(f"{path} has a damaged event at byte {offset + at:,}."))
        at = end + 4


def _read(path: Path, offset: int, count: int) -> bytes:
    # It is not kept open, since a run can have more files than a process may open.
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(count)


def _masked(data: bytes) -> int:
    crc: int = crc32c(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _length(data: bytes, at: int) -> int | None:
    if len(data) < at + 12:
        return None
    length, checksum = _HEAD.unpack_from(data, at)
    return int(length) if _masked(data[at : at + 8]) == checksum else None


def _next_head(path: Path, offset: int, size: int) -> int:
    for start in range(offset, size, _CHUNK):
        chunk = _read(path, start, _CHUNK + 11)
        for match in _POSSIBLE_LENGTH.finditer(chunk):
            if _length(chunk, match.start()) is not None:
                return start + match.start()
    return size
