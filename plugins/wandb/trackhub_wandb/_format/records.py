"""Reading a stranger's run file. Unlike W&B, which skips the rest of a block, it goes on at the next sound chunk."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from trackhub.sources import Damage
from trackhub_wandb._format.protos import pb
from trackhub_wandb._format.run_file import MAGIC

MOST_BYTES = 64_000_000
_BLOCK = 32 * 1024
_CHUNK = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_SEEDS = {kind: zlib.crc32(bytes([kind])) for kind in (_WHOLE, _FIRST, _MIDDLE, _LAST)}


def records(path: Path) -> Iterator[Any]:
    """Yield each sound `Record`, and a `Damage` for each stretch that has none."""
    parts: list[bytes] = []
    size = 0
    lost: int | None = None
    start = 0
    for offset, kind, data in _chunks(path):
        if kind in (_WHOLE, _FIRST):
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
        if kind in (_WHOLE, _LAST):
            yield _record(path, start, parts, size)
            parts = []
    if parts or lost is not None:
        yield Damage(f"{path} is cut short or damaged, from byte {start if parts else lost:,} to its end.")
    elif not start:
        yield Damage(f"{path} is empty.")


def _record(path: Path, start: int, parts: list[bytes], size: int) -> Any:
    if size > MOST_BYTES:
        return Damage(f"{path}: the record at byte {start:,} is larger than {MOST_BYTES // 10**6} MB.")
    try:
        return pb.Record.FromString(b"".join(parts))
    except DecodeError:
        return Damage(f"{path}: the record at byte {start:,} cannot be decoded.")


def _chunks(path: Path) -> Iterator[tuple[int, int | None, bytes]]:
    """Yield each chunk's offset, kind and data. The kind is None where bytes that are no chunk begin."""
    base = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            at = len(MAGIC) if not base and block.startswith(MAGIC) else 0
            sound = True
            # The end of a block is padding when it has no room for a header.
            while at < len(block) and at <= _BLOCK - _CHUNK.size:
                if at + _CHUNK.size <= len(block):
                    checksum, length, kind = _CHUNK.unpack_from(block, at)
                    end = at + _CHUNK.size + length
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
