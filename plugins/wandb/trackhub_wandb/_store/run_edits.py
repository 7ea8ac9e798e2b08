"""The three changes that are made to run files which the SDK has written, so that `wandb sync` does the right thing."""

from __future__ import annotations

import os
import zlib
from pathlib import Path

from trackhub_wandb._format.records import BLOCK, CHUNK, FIRST, LAST, MIDDLE, WHOLE, Entry
from trackhub_wandb._format.schema import Record


def close_off(path: Path, end: int) -> None:
    """Keep the first `end` bytes of a file that a kill left, and end it without a status.

    It is replaced by a copy, because the killed process's wandb-core outlives it and goes on writing.
    """
    draft = path.with_name(".trackhub-draft")
    with path.open("rb") as reader, draft.open("wb") as writer:
        while chunk := reader.read(min(1 << 20, end - writer.tell())):
            writer.write(chunk)
        writer.write(_framed(Record(exit={"not_complete": True, "exit_code": 255}).SerializeToString(), end))
        writer.flush()
        os.fsync(writer.fileno())
    os.replace(draft, path)


def blank(path: Path, start: int, size: int) -> None:
    """Overwrite a replaced checkpoint's record with an empty summary, padded in the field `uuid`."""
    head = Record(summary={}).SerializeToString() + b"\x9a\x01"
    padding = size - len(head) - 4
    length = bytes(padding >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21))
    _overwrite(path, start, head + length + b"-" * padding)


def move_start(path: Path, run_entry: Entry, seconds: int) -> None:
    """`wandb sync` takes folders in the order of their start, so a clock that stepped back must not show."""
    run_entry.record.run.start_time.seconds = seconds  # Any date from 1979 on takes the same five bytes.
    if len(data := run_entry.record.SerializeToString()) == run_entry.size:
        _overwrite(path, run_entry.start, data)


def _overwrite(path: Path, start: int, data: bytes) -> None:
    """The SDK may be appending meanwhile."""
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), _framed(data, start), start)


def _framed(data: bytes, offset: int) -> bytes:
    framed, first = bytearray(), True
    while first or data:
        if (left := BLOCK - (offset + len(framed)) % BLOCK) < CHUNK.size:
            framed, left = framed + bytes(left), BLOCK
        part, data = data[: left - CHUNK.size], data[left - CHUNK.size :]
        kind = (FIRST if first else MIDDLE) if data else (WHOLE if first else LAST)
        framed += CHUNK.pack(zlib.crc32(bytes([kind]) + part), len(part), kind) + part
        first = False
    return bytes(framed)
