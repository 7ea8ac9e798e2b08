"""The `run-<id>.wandb` format, for which the SDK has no Python reader.

After a 7-byte header come protobuf records, cut into checksummed chunks that never cross a 32 KiB block.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trackhub_wandb._format.protos import pb

_BLOCK = 32 * 1024
MAGIC = b":W&B\xe1\xbe\x00"
_CHUNK = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


class Entry(NamedTuple):
    record: Any
    start: int
    end: int
    size: int
    """Of the record, without the chunks' headers."""


def entries(path: Path, offset: int = 0) -> Iterator[Entry]:
    """Yield the complete records from `offset` on. Like W&B, go on at the next block after damage."""
    offset = max(offset, len(MAGIC))
    start, parts = offset, list[bytes]()
    with path.open("rb") as file:
        while True:
            offset += _padding(offset)
            file.seek(offset)
            if len(header := file.read(_CHUNK.size)) < _CHUNK.size:
                return
            checksum, length, kind = _CHUNK.unpack(header)
            data = file.read(length)
            if len(data) < length <= _BLOCK - offset % _BLOCK - _CHUNK.size:
                return  # The rest may be on its way.
            if checksum != _checksum(kind, data):
                offset += _BLOCK - offset % _BLOCK
                parts = []
                continue
            if kind in (_WHOLE, _FIRST):
                start, parts = offset, [data]
            elif parts:
                parts.append(data)
            offset += _CHUNK.size + length
            if kind in (_WHOLE, _LAST) and parts:
                data, parts = b"".join(parts), []
                yield Entry(pb.Record.FromString(data), start, offset, len(data))


class Appender:
    """Writes a new file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self._end = self._file.write(MAGIC)

    def append(self, records: Iterable[bytes]) -> int:
        """Return where they end."""
        try:
            for data in records:
                self._end += self._file.write(_framed(data, self._end))
            self._file.flush()
        except OSError:
            # Nothing may follow a torn record. The next opening cuts it off.
            self.close()
            raise
        return self._end

    def close(self) -> None:
        self._file.close()


def close_off(path: Path, end: int) -> None:
    """Keep the first `end` bytes of a file that a kill left, and end it without a status.

    It is replaced by a copy, because the killed process's wandb-core outlives it and goes on writing.
    """
    draft = path.with_name(".trackhub-draft")
    with path.open("rb") as reader, draft.open("wb") as writer:
        while chunk := reader.read(min(1 << 20, end - writer.tell())):
            writer.write(chunk)
        writer.write(_framed(pb.Record(exit={"not_complete": True}).SerializeToString(), end))
        writer.flush()
        os.fsync(writer.fileno())
    os.replace(draft, path)


def blank(path: Path, start: int, size: int) -> None:
    """Overwrite a record with one of the same size that does nothing. W&B may be appending meanwhile."""
    for spare in range(16):
        for filler in ("", "-"):  # a length prefix that grows by a byte would skip one size
            record = pb.Record(summary={}, uuid="-" * (size - spare), _info={"stream_id": filler})
            if record.ByteSize() == size:
                _overwrite(path, start, record)
                return
    raise ValueError(f"No empty record has {size} bytes.")


def move_start(path: Path, seconds: int) -> bool:
    """Have the run begin no earlier than this. Return False if the file does not say yet."""
    if entry := next((entry for entry in entries(path) if entry.record.HasField("run")), None):
        start = entry.record.run.start_time
        start.seconds = max(start.seconds, seconds)  # Any date from 1979 on takes the same five bytes.
        _overwrite(path, entry.start, entry.record)
    return entry is not None


def _overwrite(path: Path, start: int, record: Any) -> None:
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), _framed(record.SerializeToString(), start), start)


def sync_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _framed(data: bytes, offset: int) -> bytes:
    if offset % _BLOCK + _CHUNK.size + len(data) <= _BLOCK:
        return _CHUNK.pack(_checksum(_WHOLE, data), len(data), _WHOLE) + data
    framed = bytearray()
    first = True
    while first or data:
        framed += bytes(_padding(offset + len(framed)))
        room = _BLOCK - (offset + len(framed)) % _BLOCK - _CHUNK.size
        part, data = data[:room], data[room:]
        kind = (_FIRST if first else _MIDDLE) if data else (_WHOLE if first else _LAST)
        framed += _CHUNK.pack(_checksum(kind, part), len(part), kind) + part
        first = False
    return bytes(framed)


def _padding(offset: int) -> int:
    left = _BLOCK - offset % _BLOCK
    return left if left < _CHUNK.size else 0


def _checksum(kind: int, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(bytes([kind])))
