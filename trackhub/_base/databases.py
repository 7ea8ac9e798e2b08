"""Reading another program's SQLite database without touching it."""

import contextlib
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from trackhub._base.public import public

_TRIES = 3


class _Connection(sqlite3.Connection):
    """A subclass is needed, since `weakref.finalize` cannot refer to a plain `sqlite3.Connection`."""


@public("trackhub.sources")
def open_database_copy(path: Path, inside: Callable[[Path], bool]) -> sqlite3.Connection:
    """Open a temporary copy of an SQLite file, since even a reader puts files beside a database in WAL mode.

    The copy lives as long as the connection. Rows are `sqlite3.Row`s. Raises `ValueError` if the file keeps changing.
    """
    scratch = Path(tempfile.mkdtemp(prefix="trackhub-"))
    try:
        _copy(path, scratch / "copy", inside)
        db = sqlite3.connect(scratch / "copy", check_same_thread=False, factory=_Connection)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    weakref.finalize(db, shutil.rmtree, scratch, ignore_errors=True)
    db.text_factory = lambda data: data.decode(errors="replace")
    db.row_factory = sqlite3.Row
    db.execute("PRAGMA trusted_schema = OFF")
    # Without this, a file that is cut short does not open at all.
    db.execute("PRAGMA writable_schema = ON")
    return db


def _copy(path: Path, target: Path, inside: Callable[[Path], bool]) -> None:
    def state() -> dict[str, tuple[int, int]]:
        paths = {end: Path(f"{path}{end}") for end in ("", "-wal", "-journal")}
        found = {end: each.stat() for end, each in paths.items() if not end or inside(each)}
        return {end: (stat.st_size, stat.st_mtime_ns) for end, stat in found.items()}

    for _ in range(_TRIES):
        for stale in target.parent.iterdir():
            stale.unlink()
        before = state()
        with contextlib.suppress(FileNotFoundError):  # SQLite deletes its journal when a transaction ends.
            for end in before:
                shutil.copyfile(f"{path}{end}", f"{target}{end}")
            if state() == before:
                return
    raise ValueError("it keeps changing while it is copied. Import it when it is at rest, or from its server")
