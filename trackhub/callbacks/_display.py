"""Showing progress on stderr: a bar on a terminal, plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import IO, cast

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trackhub._base.messages import write_to

# Held by the one display that has a bar. Two bars would draw over each other, and both would replace `sys.stderr`.
_terminal = threading.Lock()


class _Stream:
    """A stream that never raises: a closed terminal or an ASCII locale must not end a training."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> None:
        write_to(self._stream, text)

    def flush(self) -> None:
        """Do nothing, since `write()` flushes."""

    def isatty(self) -> bool:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return self._stream.isatty()
        return False


class Display:
    def __init__(self) -> None:
        self._live: Live | None = None
        stream = _Stream(sys.stderr)
        console = Console(
            file=cast("IO[str]", stream), force_jupyter=False, markup=False, emoji=False, highlight=False
        )
        if stream.isatty() and console.is_interactive and _terminal.acquire(blocking=False):
            # What the script prints goes above the bar, unless its stdout is a file or a pipe.
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=_Stream(sys.stdout).isatty(),
            )
            self._live.start()
            # Rich hides the cursor, and after a kill the terminal would be left without one.
            console.show_cursor(True)

    @property
    def has_bar(self) -> bool:
        return self._live is not None

    def draw(self, share: float | None, text: str) -> None:
        if self._live:
            line = Table.grid(padding=(0, 1), expand=True)
            line.add_column(width=20)
            line.add_column(ratio=1, no_wrap=True, overflow="crop")
            line.add_row(ProgressBar(1, share or 0, width=20, pulse=share is None), Text(_printable(text)))
            self._live.update(line, refresh=True)

    def write(self, text: str) -> None:
        _Stream(sys.stderr).write(f"{_printable(text)}\n")

    def close(self) -> None:
        live, self._live = self._live, None
        if live:
            try:
                live.stop()
            finally:
                _terminal.release()


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
