"""Copying what Python writes to its standard output and error into the runs that are open.

The streams stay the same objects, and only their `write` and `flush` are wrapped. So `isatty()`, `input()` and
whoever already holds a stream, such as a logging handler, work as before.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any, Protocol

from trackhub._base.messages import describe, warn
from trackhub._base.secrets import mask_text, mask_unfinished
from trackhub._base.terminal import Terminal
from trackhub._journal.console import ConsoleWriter

_LONGEST_LINE = 16_000
# When a long line is split, this much goes to the next part, so that a secret across the split is still masked.
_OVERLAP = 4000


class Sink(Protocol):
    def append(self, data: bytes) -> None: ...

    def set_unfinished(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class _Tap:
    """The wrappers of one stream."""

    def __init__(self, stream: Any, console: _Console, channel: int) -> None:
        self.stream = stream
        write, flush, busy, take = stream.write, stream.flush, console.busy, console.take
        get_ident, pieces = threading.get_ident, console.pieces[channel]

        # A `write` in Python may pass the text on to another wrapped stream, which must not record it again.
        is_last = isinstance(write, BuiltinMethodType)

        def tapped_write(text: str, *more: Any, **keywords: Any) -> Any:
            if more or keywords or not console.writers or (busy and get_ident() in busy):
                return write(text, *more, **keywords)
            if is_last:
                written = write(text)
            else:
                try:
                    busy.add(get_ident())
                    written = write(text)
                finally:
                    busy.discard(get_ident())
            if isinstance(text, str):
                pieces.append(text)
                # `print` writes each argument apart, and one pass over the whole line costs less.
                if "\n" in text or "\r" in text or len(text) > 1000 or len(pieces) > 100:
                    take(channel)
            return written

        def tapped_flush() -> Any:
            if not console.writers or (thread := get_ident()) in busy:
                return flush()
            try:
                busy.add(thread)
                console.flush()
                return flush()
            finally:
                busy.discard(thread)

        self._wrappers: dict[str, Callable[..., Any]] = {"write": tapped_write, "flush": tapped_flush}
        self._earlier = {name: own for name, own in vars(stream).items() if name in self._wrappers}
        vars(stream).update(self._wrappers)

    def remove(self) -> None:
        """A wrapper that another library has wrapped in turn stays, and passes everything through."""
        attributes = vars(self.stream)
        for name, wrapper in self._wrappers.items():
            if attributes.get(name) is wrapper:
                del attributes[name]
                if name in self._earlier:
                    attributes[name] = self._earlier[name]


class _Console:
    def __init__(self) -> None:
        self.writers: tuple[Sink, ...] = ()
        self.busy: set[int] = set()
        """The threads that are inside a wrapped call. Their nested writes are not recorded."""
        self.pieces: tuple[list[str], list[str]] = [], []
        """The text that has not been processed yet, for standard output and for standard error."""
        self._lock = threading.RLock()
        self._taps: list[_Tap] = []
        self._terminals = Terminal(), Terminal()
        self._has_stored_unfinished = self._has_changed = self._is_taking = False

    def add(self, writer: Sink) -> None:
        with self._lock:
            for channel, name in enumerate(("stdout", "stderr")):
                for stream in (getattr(sys, name, None), getattr(sys, f"__{name}__", None)):
                    if all(tap.stream is not stream for tap in self._taps):
                        with contextlib.suppress(AttributeError, TypeError):  # None, or it has `__slots__`.
                            self._taps.append(_Tap(stream, self, channel))
            self._store("".join(terminal.settle() for terminal in self._terminals))
            self.writers += (writer,)
            self._has_changed = self._has_stored_unfinished

    def remove(self, writer: Sink) -> None:
        with self._lock:
            if writer in self.writers:
                self.flush()
                self.writers = tuple(each for each in self.writers if each is not writer)
                writer.close()
            if not self.writers:
                self._remove_taps()

    def insert(self, writer: Sink, lines: str) -> None:
        """Add finished lines that this process has not printed."""
        with self._lock:
            if writer in self.writers:
                writer.append(mask_text(lines).encode("utf-8", "backslashreplace"))

    def reopen(self, writer: ConsoleWriter) -> None:
        with self._lock:
            writer.reopen()

    def leave_to_parent(self) -> None:
        """Stop recording in the child after a fork, since two processes cannot share the console's files."""
        writers, self.writers, self._lock = self.writers, (), threading.RLock()
        self.busy.clear()
        self._is_taking = False
        self._remove_taps()
        for writer in writers:
            writer.close()

    def take(self, channel: int) -> None:
        with self._lock:
            if self._is_taking:  # A signal handler has printed. Its text waits for the next line.
                return
            pieces = self.pieces[channel]
            count = len(pieces)  # Another thread may be adding to them.
            try:
                self._is_taking = True
                text = "".join(pieces[:count])
                del pieces[:count]
                if len(text) <= _LONGEST_LINE:
                    self._show(channel, text)
                    return
                for start in range(0, len(text), _LONGEST_LINE):
                    self._show(channel, text[start : start + _LONGEST_LINE])
            except RecursionError:  # The program is near its recursion limit, and will get that error itself.
                pass
            except Exception as error:
                pieces.clear()
                self._terminals = Terminal(), Terminal()
                warn(f"Some output is left out of the run's console ({describe(error)}).")
            finally:
                self._is_taking = False

    def flush(self) -> None:
        """Store the lines that have not ended, too."""
        with self._lock:
            for channel in (0, 1):
                if self.pieces[channel]:
                    self.take(channel)
            if self._has_changed:
                self._store_unfinished()

    def _show(self, channel: int, text: str) -> None:
        terminal, other = self._terminals[channel], self._terminals[1 - channel]
        if lines := terminal.write(text):
            self._store(other.settle() + lines if other.is_redrawing else lines)
        if len(row := terminal.rows[terminal.row]) > _LONGEST_LINE:
            row = mask_text(row)
            terminal.replace_row(row[-_OVERLAP:])
            self._store(f"{row[:-_OVERLAP]}\n")
        if terminal.is_redrawing or self._has_stored_unfinished:
            self._store_unfinished()
        elif row:
            self._has_changed = True

    def _store_unfinished(self) -> None:
        text = ""
        for terminal in self._terminals:
            if rows := "\n".join(terminal.rows).rstrip():
                text += f"{mask_unfinished(rows)}\n"
        self._has_stored_unfinished, self._has_changed = bool(text), False
        data = text.encode("utf-8", "backslashreplace")
        for writer in self.writers:
            writer.set_unfinished(data)

    def _store(self, lines: str) -> None:
        if lines:
            data = mask_text(lines).encode("utf-8", "backslashreplace")
            for writer in self.writers:
                writer.append(data)

    def _remove_taps(self) -> None:
        taps, self._taps, self._terminals = self._taps, [], (Terminal(), Terminal())
        self._has_stored_unfinished = False
        for pieces in self.pieces:
            pieces.clear()
        for tap in reversed(taps):
            tap.remove()


console = _Console()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=console.leave_to_parent)
