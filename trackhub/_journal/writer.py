"""Appending to one segment, on a disk that may be full or lose the file."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from trackhub._base.files import sync
from trackhub._contract.data import Status
from trackhub._journal.frames import HEADER, MAGIC
from trackhub._journal.losses import Loss, LossNote
from trackhub._journal.records import Kind

_MOST_HELD_BYTES = 32 << 20
_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND

_encode = msgspec.msgpack.Encoder().encode
_pack = HEADER.pack


class SegmentWriter:
    """Appends records to a segment. Those that the disk refuses wait in memory, up to a limit, and are retried."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        self._warn = warn
        self._fd = os.open(path, _FLAGS, 0o666)
        self._head = b""
        self._held: deque[bytes] = deque()
        self._held_bytes = self._dropped = 0
        self._unwritten_status: Status | None = None
        self._note = LossNote(path)

    @property
    def size(self) -> int:
        return os.lseek(self._fd, 0, os.SEEK_CUR)

    @property
    def loss(self) -> Loss:
        """What was logged and is not on the disk."""
        status = self._unwritten_status if self._held else None
        return Loss(len(self._held) + self._dropped, status=status)

    def append(self, record: tuple[str, float, int, int | None, dict[str, Any]]) -> None:
        """Write a `Record`'s fields."""
        payload = _encode(record)
        frame = _pack(MAGIC, len(payload), crc32(payload)) + payload
        if not self._held:
            try:
                written = os.write(self._fd, frame)
                if written == len(frame):
                    return
                frame = frame[written:]
            except OSError:
                if self._fd < 0:  # A signal handler has finished the run in the middle of this call.
                    return
        if record[0] is Kind.END:
            self._unwritten_status = record[4]["status"]
        elif self._held_bytes > _MOST_HELD_BYTES and not self._write_held():
            self._dropped += 1
            self._note.set(self.loss)
            return
        self._held.append(frame)
        self._held_bytes += len(frame)
        self._write_held()

    def sync(self) -> None:
        if self._fd < 0:
            return
        if self._held:
            self._write_held()
        try:
            sync(self._fd)
            self._head = self._head or os.pread(self._fd, self.size, 0)[: 1 << 20]
        except OSError as error:
            self._warn(f"Cannot sync {self.path} ({error.strerror}).")

    def restore(self) -> bool:
        """Recreate a removed segment from the file that is still open. Return whether all of it could be read.

        Each record keeps its position, by which trackers know it. Raises `OSError`.
        """
        draft = self.path.with_name(f".{os.urandom(6).hex()}.tmp")
        fd, size, copied = os.open(draft, _FLAGS, 0o666), self.size, 0
        try:
            while chunk := self._read(copied):
                copied += os.write(fd, chunk)
            os.ftruncate(fd, size)
            os.lseek(fd, size, os.SEEK_SET)
            draft.rename(self.path)
            fd, self._fd = self._fd, fd
        finally:
            os.close(fd)
            draft.unlink(missing_ok=True)
        self._write_held()
        return copied == size

    def close(self) -> None:
        self.sync()
        if count := self.loss.records:
            self._warn(f"{count} records could not be written to {self.path}, and are lost.")
        self.abandon()

    def abandon(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def _read(self, offset: int) -> bytes:
        try:
            return os.pread(self._fd, 1 << 20, offset)
        except OSError:
            # On NFS, a file that another node has removed is gone even for a process that has it open.
            return self._head[offset:]

    def _write_held(self) -> bool:
        held = self._held
        try:
            while held:
                written = os.write(self._fd, held[0])
                self._held_bytes -= written
                if rest := held.popleft()[written:]:
                    held.appendleft(rest)
        except OSError as error:
            self._warn(
                f"Cannot write to {self.path} ({error.strerror}). Training goes on, and up to "
                f"{_MOST_HELD_BYTES >> 20} MB of records wait in memory until there is room."
            )
        self._note.set(self.loss)
        return not held
