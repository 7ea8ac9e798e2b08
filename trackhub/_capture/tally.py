"""What a command's processes have captured, and the last line that adds it up."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections import defaultdict

_OWN_LOGGING = "own"


class Tally:
    """One process's counts. They are saved in the folder `notes`, since another process may print the last line."""

    def __init__(self, notes: str) -> None:
        self.notes = notes
        self.runs: set[str] = set()
        self.sources: set[str] = set()
        self.unawaited: set[str] = set()
        """The folders of the runs that have ended, but whose trackers this process has not yet waited for."""
        self.captured: dict[str, int] = defaultdict(int)
        self.left_out: dict[str, int] = {}
        self._path = os.path.join(notes, os.urandom(8).hex())

    def count(self, kind: str, count: int = 1) -> None:
        self.captured[kind] += count

    def leave_out(self, kind: str, count: int = 1) -> None:
        self.left_out[kind] = self.left_out.get(kind, 0) + count

    def note_own_logging(self) -> None:
        self.sources.add(_OWN_LOGGING)
        self.save()

    def save(self) -> None:
        # Use marshal, since importing json would slow the exit of a script that logs nothing.
        with contextlib.suppress(OSError):
            os.makedirs(self.notes, 0o700, exist_ok=True)
            # Write and then rename, since a pool may kill its workers in the middle of their last save.
            with open(f"{self._path}.draft", "wb") as file:
                marshal.dump(
                    (self.runs, self.unawaited, self.sources, {**self.captured}, self.left_out), file
                )
            os.replace(file.name, self._path)


def new_notes_folder() -> str:
    """Return a path without creating it, so that a command that is killed before it logs leaves nothing behind."""
    import tempfile

    return os.path.join(tempfile.gettempdir(), f"trackhub-{os.urandom(12).hex()}")


def say_last_line(notes: str) -> None:
    """Add up the counts of all processes, remove their files, and print the total."""
    total = Tally(notes)
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(notes)):
            if name.endswith(".draft"):
                os.remove(os.path.join(notes, name))
                continue
            with open(os.path.join(notes, name), "rb") as file, contextlib.suppress(EOFError, ValueError):
                runs, unawaited, sources, captured, left_out = marshal.load(file)
                total.runs |= runs
                total.unawaited |= unawaited
                total.sources |= sources
                for kind, count in captured.items():
                    total.count(kind, count)
                for kind, count in left_out.items():
                    total.leave_out(kind, count)
            os.remove(file.name)
        os.rmdir(notes)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    if total.unawaited:
        _deliver(sorted(total.unawaited))
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"trackhub: {_last_line(total)}\n")


def _deliver(folders: list[str]) -> None:
    """Sync the runs whose process was killed before their trackers were done, as happens to a pool's workers."""
    import subprocess

    environ = {name: value for name, value in os.environ.items() if name != "TRACKHUB_CAPTURE"}
    with contextlib.suppress(OSError, KeyboardInterrupt):
        subprocess.run(
            [sys.executable, "-m", "trackhub", "sync", *folders], env=environ, stdout=subprocess.DEVNULL
        )


def _last_line(total: Tally) -> str:
    if total.runs:
        amounts = ", ".join(_counted(count, kind) for kind, count in total.captured.items() if count)
        sources = ", ".join(sorted(total.sources - {_OWN_LOGGING}))
        line = (
            f"captured {_counted(len(total.runs), 'run')} from {sources}: {amounts}".removesuffix(": ") + "."
        )
    elif _OWN_LOGGING in total.sources:
        line = "nothing was captured, since the script logs through trackhub itself."
    else:
        line = "nothing was captured: the command logged through no SDK or framework that trackhub knows."
    if total.left_out:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in sorted(total.left_out.items()))
        line += f" Not captured: {kinds}."
    return line


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
