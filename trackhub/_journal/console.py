"""What a run printed. This is kept outside the segments, since those only grow and the console has a size limit.

An attempt's finished lines are one stream of UTF-8, stored in pieces that are named after their position in it.
The first piece and the last few are kept. Lines that may still change, such as a progress bar, are in another file.
The names of the pieces also say whether trackers get them. Only the owner can read any of these files.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from trackhub._journal.folder import RunFolder

HEAD_BYTES = 200_000
TAIL_BYTES = 800_000
_PIECE_BYTES = 200_000
_PIECE = re.compile(r"(\d{4,})\.console(-local)?-(\d{1,18})")
_OWNER_ONLY = 0o600

Span = tuple[int, bytes]
"""A position in the console's stream, and the bytes that begin there."""


class Printed(NamedTuple):
    """One attempt's console."""

    spans: list[Span]
    unfinished: bytes
    """The lines that may still change. Once the attempt is over, they count as finished."""

    @property
    def end(self) -> int:
        return self.spans[-1][0] + len(self.spans[-1][1]) if self.spans else 0

    def finished(self) -> Printed:
        return Printed([*self.spans, (self.end, self.unfinished)], b"")

    def since(self, position: int) -> str:
        """The finished lines from a `position` that an earlier `end` gave."""
        return _joined(self.spans, position)


def printed(folder: RunFolder, attempt: int) -> Printed:
    spans = []
    for position, path in _pieces(folder).get(attempt, []):
        with contextlib.suppress(OSError), path.open("rb") as file:  # The writer may just have dropped it.
            data = file.read(2 * TAIL_BYTES)
            spans.append((position, data[: data.rfind(b"\n") + 1]))
    result = Printed(spans, b"")
    with contextlib.suppress(OSError), _unfinished_path(folder, attempt).open("rb") as file:
        # The file begins with the position that its lines follow. If the stream has grown past that, they are stale.
        follows, _, lines = file.read(TAIL_BYTES).partition(b"\0")[0].partition(b"\n")
        if follows == b"%d" % result.end:
            return Printed(spans, lines)
    return result


def console_of(folder: RunFolder, last_attempt: int | None = None, *, sent_only: bool = False) -> str:
    """Return the console of all attempts, or of those sent to trackers. The middle of a long one is left out."""
    spans: list[Span] = []
    start = 0
    for attempt in sorted(_pieces(folder, sent_only=sent_only)):
        if last_attempt is None or attempt <= last_attempt:
            own = printed(folder, attempt).finished()
            spans = _bounded([*spans, *((start + position, data) for position, data in own.spans)])
            start += own.end
    return _joined(spans, 0)


def was_sent(folder: RunFolder) -> bool:
    """Whether trackers got the console of the last attempt that printed anything."""
    return max(_pieces(folder), default=None) in _pieces(folder, sent_only=True)


def signature(folder: RunFolder, attempt: int, *, sent_only: bool = False) -> tuple[int, int] | None:
    """Return a cheap value that changes whenever the console does, or None if the attempt has printed nothing."""
    if not (pieces := _pieces(folder, sent_only=sent_only).get(attempt)):
        return None
    end = changed = 0
    with contextlib.suppress(OSError):
        end = pieces[-1][0] + pieces[-1][1].stat().st_size
        changed = _unfinished_path(folder, attempt).stat().st_mtime_ns
    return end, changed


def _pieces(folder: RunFolder, *, sent_only: bool = False) -> dict[int, list[tuple[int, Path]]]:
    found: dict[int, list[tuple[int, Path]]] = {}
    with contextlib.suppress(OSError):
        for file in list(os.scandir(folder.path / "journal")):
            match = _PIECE.fullmatch(file.name)
            if match and not (sent_only and match[2]) and file.is_file(follow_symlinks=False):
                found.setdefault(int(match[1]), []).append((int(match[3]), Path(file.path)))
    return {attempt: sorted(pieces) for attempt, pieces in found.items()}


def _unfinished_path(folder: RunFolder, attempt: int) -> Path:
    path = folder.own_segment(attempt).with_suffix(".console-unfinished")
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise OSError(f"{path} is not a plain file")
    return path


def _bounded(spans: list[Span]) -> list[Span]:
    """Keep the whole lines that lie within the head or the tail."""
    tail_from = spans[-1][0] + len(spans[-1][1]) - TAIL_BYTES
    if tail_from <= HEAD_BYTES:
        return spans
    head = [(at, data[: data.rfind(b"\n", 0, HEAD_BYTES - at) + 1]) for at, data in spans if at < HEAD_BYTES]
    tail = []
    for at, data in spans:
        if at + len(data) >= tail_from:
            cut = data.find(b"\n", tail_from - at - 1) + 1 if at < tail_from else 0
            tail.append((at + cut, data[cut:]))
    return head + tail


def _joined(spans: Iterable[Span], position: int) -> str:
    parts = []
    for at, data in spans:
        if data and at + len(data) > position:
            if at > position:
                parts.append(f"[trackhub: {at - position:,} bytes of output are left out]\n")
            parts.append(data[max(position - at, 0) :].decode(errors="replace"))
            position = at + len(data)
    return "".join(parts)


class ConsoleWriter:
    """Writes one attempt's console. Nothing is buffered, so the last line survives `kill -9`.

    Lines that a full disk refuses are left out. No file is made until something is printed.
    """

    def __init__(self, folder: RunFolder, attempt: int, *, is_sent: bool) -> None:
        self._suffix = ".console" if is_sent else ".console-local"
        self._folder = folder
        self._attempt = attempt
        self._fd = self._unfinished_fd = -1
        self._position = self._piece_end = 0
        self._pieces: deque[Path] = deque()

    def append(self, lines: bytes) -> None:
        """Add whole lines."""
        try:
            if len(lines) > _PIECE_BYTES:
                self._append_many(lines)
                return
            if self._position >= self._piece_end:
                self._begin_piece()
            if os.write(self._fd, lines) < len(lines):
                self._piece_end = 0
        except OSError:
            self._piece_end = 0
        self._position += len(lines)

    def set_unfinished(self, lines: bytes) -> None:
        try:
            if self._fd < 0:
                self._begin_piece()
            if self._unfinished_fd < 0:
                path = _unfinished_path(self._folder, self._attempt)
                self._unfinished_fd = os.open(path, os.O_WRONLY | os.O_CREAT, _OWNER_ONLY)
            os.pwrite(self._unfinished_fd, b"%d\n%s\0" % (self._position, lines), 0)
        except OSError:
            return

    def reopen(self) -> None:
        """Go on in new files, after the run's folder was removed and put back."""
        if self._pieces and not os.path.exists(self._pieces[-1]):
            self.close()
            self._pieces.clear()

    def close(self) -> None:
        descriptors = self._fd, self._unfinished_fd
        self._fd = self._unfinished_fd = -1
        self._piece_end = 0
        for fd in descriptors:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _append_many(self, lines: bytes) -> None:
        start = 0
        while start < len(lines):
            end = lines.rfind(b"\n", start, start + _PIECE_BYTES) + 1 or start + _PIECE_BYTES
            self.append(lines[start:end])
            start = end

    def _begin_piece(self) -> None:
        # A full disk must not get an empty file for each line.
        if self._fd >= 0 and not os.fstat(self._fd).st_size:
            self._pieces.pop().unlink(missing_ok=True)
        self.close()
        path = self._folder.own_segment(self._attempt).with_suffix(f"{self._suffix}-{self._position}")
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, _OWNER_ONLY)
        self._piece_end = self._position + _PIECE_BYTES
        pieces = self._pieces
        if path not in pieces:
            pieces.append(path)
        # The first piece is the head. The second can go once those after it hold the whole tail.
        while len(pieces) > 2 and self._position - int(pieces[2].suffix.rpartition("-")[2]) >= TAIL_BYTES:
            pieces[1].unlink(missing_ok=True)
            del pieces[1]
