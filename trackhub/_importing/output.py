"""What a found run printed, cleaned and masked as a live run's console is."""

from __future__ import annotations

from pathlib import Path

from trackhub._base.messages import encodable
from trackhub._base.secrets import mask_text
from trackhub._base.terminal import Terminal
from trackhub._journal.console import ConsoleWriter
from trackhub._journal.folder import RunFolder

_LONGEST_LINE = 10_000


class Output:
    """A found run's console output. It is kept in a scratch file, since it can be large."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self._path = path
        self._terminal = Terminal()

    def add(self, text: str) -> None:
        finished = self._terminal.write(text)
        if len(self._terminal.rows[self._terminal.row]) > _LONGEST_LINE:
            finished += self._terminal.write("\n")
        self._store(finished)

    def finish(self) -> None:
        self._store("".join(f"{row}\n" for row in self._terminal.rows if row.strip()))

    def copy_to(self, folder: RunFolder, attempt: int, start: int) -> None:
        """Copy the output from byte `start` on, as the console of an attempt that is about to be added."""
        for leftover in folder.path.glob(f"journal/{attempt:04d}.console*"):  # Left by a killed import.
            leftover.unlink()
        folder.own_segment(attempt).parent.mkdir(parents=True, exist_ok=True)
        # The console may be sent to trackers, since it came from one.
        writer = ConsoleWriter(folder, attempt, is_sent=True)
        with self._path.open("rb") as file:
            file.seek(start)
            while lines := file.readlines(1 << 16):
                writer.append(b"".join(lines))
        writer.close()

    def _store(self, lines: str) -> None:
        if lines:
            with self._path.open("ab") as file:
                self.size += file.write(encodable(mask_text(lines)).encode())
