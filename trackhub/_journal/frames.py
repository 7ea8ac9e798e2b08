"""The journal's bytes: framing and reading one segment. `docs/journal.md` has the format."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from trackhub._journal.records import Kind, Record

FORMAT = 2

# Marks the start of a frame. 0xC1 is invalid in UTF-8 and unused in msgpack, so it is rare within one.
MAGIC = b"\xc1T"
HEADER = struct.Struct("<2sII")
_CHUNK = 1 << 18
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


Entry = tuple[Record, str, int, int]
"""A record, its segment's name, and where in it the record starts and ends."""

decode = msgspec.msgpack.Decoder(Record).decode
_encode = msgspec.msgpack.Encoder().encode


def framed(record: tuple[Kind, float, int, int | None, dict[str, Any]]) -> bytes:
    """A `Record`'s fields as a frame, for a segment that is prepared elsewhere."""
    payload = _encode(record)
    return HEADER.pack(MAGIC, len(payload), crc32(payload)) + payload


def fresh_size(path: Path) -> int:
    return fresh_facts(path).st_size


def fresh_facts(path: Path) -> os.stat_result:
    """Open the file to `stat` it, since NFS would otherwise answer from its cache."""
    with path.open("rb", buffering=0) as file:
        return os.fstat(file.fileno())


class _Window:
    """Reads a file in chunks without keeping it open: a run can have more segments than a process may open."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self.size = size
        self._start = 0
        self._chunk = b""

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        if offset < self._start or offset + count > self._start + len(self._chunk):
            with self._path.open("rb", buffering=0) as file:
                file.seek(offset)
                self._start, self._chunk = offset, file.read(max(count, min(_CHUNK, self.size - offset)))
        return self._chunk[offset - self._start : offset - self._start + count]

    def record_at(self, offset: int) -> tuple[Record, int] | None:
        """Return the sound record that starts here, and where it ends."""
        header = self.read(offset, HEADER.size)
        if len(header) < HEADER.size:
            return None
        magic, length, checksum = HEADER.unpack(header)
        end = offset + HEADER.size + length
        if magic != MAGIC or end > self.size:
            return None
        payload = self.read(offset + HEADER.size, length)
        try:
            return (decode(payload), end) if crc32(payload) == checksum else None
        except _UNREADABLE:
            return None

    def records_from(self, offset: int) -> Iterator[Entry]:
        """Yield the consecutive sound records in the current chunk. Most reading time is spent in this loop."""
        chunk, base, unpack, header = self._chunk, self._start, HEADER.unpack_from, HEADER.size
        name, at = self._path.name, offset - base
        try:
            while True:
                magic, length, checksum = unpack(chunk, at)
                end = at + header + length
                payload = chunk[at + header : end]
                if magic != MAGIC or len(payload) != length or crc32(payload) != checksum:
                    return
                yield decode(payload), name, base + at, base + end
                at = end
        except (struct.error, *_UNREADABLE):
            return

    def next_record(self, offset: int) -> int | None:
        while offset < self.size:
            found = self.read(offset, _CHUNK).find(MAGIC)
            if found < 0:
                offset += _CHUNK - 1
            elif self.record_at(offset + found):
                return offset + found
            else:
                offset += found + 1
        return None

    def is_torn(self, offset: int) -> bool:
        """Tell an unfinished last write, or the zeros that a power cut leaves, from a damaged last record."""
        header = self.read(offset, HEADER.size)
        if len(header) < HEADER.size or not any(header):
            return True
        magic, length, _ = HEADER.unpack(header)
        return bool(magic == MAGIC and offset + HEADER.size + length > self.size)


def read(path: Path, offset: int, size: int, warn: Callable[[str], None]) -> Iterator[Entry]:
    """Yield each record from `offset` to `size`. Damage is reported and passed over."""
    window = _Window(path, size)
    while offset < size:
        if found := window.record_at(offset):
            yield found[0], path.name, offset, found[1]
            offset = found[1]
            for entry in window.records_from(offset):
                yield entry
                offset = entry[3]
            continue
        resume_at = window.next_record(offset + 1)
        if resume_at is not None or not window.is_torn(offset):
            warn(f"{path} is damaged from byte {offset} to {resume_at or size}. The rest of it is read.")
        offset = resume_at or size
