"""The framing of `run-<id>.wandb`, for which the SDK has no Python reader.

After a 7-byte header come protobuf records, cut into checksummed chunks that never cross a 32 KiB block. After damage,
W&B skips the rest of the block. This reader goes on at the next sound chunk.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from trackhub.sources import Damage
from trackhub_wandb._format.schema import Record

MAGIC = b":W&B\xe1\xbe\x00"
MOST_BYTES = 64_000_000
BLOCK = 32 * 1024
CHUNK = struct.Struct("<IHB")  # checksum, length, kind
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4
_SEEDS = {kind: zlib.crc32(bytes([kind])) for kind in (WHOLE, FIRST, MIDDLE, LAST)}


class Entry(NamedTuple):
    record: Any
    end: int


def records(path: Path) -> Iterator[Any]:
    """Yield each sound `Record`, and a `Damage` for each stretch that has none."""
    return (each.record if isinstance(each, Entry) else each for each in _scan(path, 0))


def sound_records(path: Path) -> Iterator[Any]:
    return (entry.record for entry in entries(path))


def entries(path: Path, offset: int = 0) -> Iterator[Entry]:
    """Yield the sound records from `offset` on, which is 0 or an earlier entry's end. The file may be growing."""
    return (each for each in _scan(path, offset) if isinstance(each, Entry))


def _scan(path: Path, begin: int) -> Iterator[Entry | Damage]:
    parts: list[bytes] = []
    size = 0
    lost: int | None = None
    start = 0
    for offset, kind, data in _chunks(path, begin):
        if kind in (WHOLE, FIRST):
            if parts or lost is not None:
                yield Damage(f"{path} is damaged from byte {start if parts else lost:,} to {offset:,}.")
            start, parts, size, lost = offset, [], 0, None
        elif kind is None or not parts:
            if lost is None:
                lost = start if parts else offset
            parts = []
            continue
        size += len(data)
        parts.append(data if size <= MOST_BYTES else b"")
        if kind in (WHOLE, LAST):
            yield _entry(path, start, offset + CHUNK.size + len(data), parts, size)
            parts = []
    if parts or lost is not None:
        yield Damage(f"{path} is cut short or damaged, from byte {start if parts else lost:,} to its end.")
    elif not start:
        yield Damage(f"{path} is empty.")


def _entry(path: Path, start: int, end: int, parts: list[bytes], size: int) -> Entry | Damage:
    if size > MOST_BYTES:
        return Damage(f"{path}: the record at byte {start:,} is larger than {MOST_BYTES // 10**6} MB.")
    try:
        return Entry(Record.FromString(b"".join(parts)), end)
    except DecodeError:
        return Damage(f"{path}: the record at byte {start:,} cannot be decoded.")


def _chunks(path: Path, begin: int) -> Iterator[tuple[int, int | None, bytes]]:
    """Yield each chunk's offset, kind and data. The kind is None where bytes that are no chunk begin."""
    base = begin - begin % BLOCK
    with path.open("rb") as file:
        file.seek(base)
        while block := file.read(BLOCK):
            at = max(begin - base, len(MAGIC) if not base and block.startswith(MAGIC) else 0)
            sound = True
            # The end of a block is padding when it has no room for a header.
            while at < len(block) and at <= BLOCK - CHUNK.size:
                if at + CHUNK.size <= len(block):
                    checksum, length, kind = CHUNK.unpack_from(block, at)
                    end = at + CHUNK.size + length
                    if kind in _SEEDS and end <= len(block):
                        data = block[end - length : end]
                        if zlib.crc32(data, _SEEDS[kind]) == checksum:
                            yield base + at, kind, data
                            at, sound = end, True
                            continue
                if sound:
                    yield base + at, None, b""
                at, sound = at + 1, False
            base += len(block)
