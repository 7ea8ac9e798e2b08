"""Temporary files of `clean` and `fetch`. If a command is killed, the next one finds them by name and removes them."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trackhub._base.locks import Lock
from trackhub._journal.folder import RunFolder

DISCARDED = ".discarded"
_DRAFTS = ".trackhub-fetch-"
_HEX = "[0-9a-f]" * 12


def discard_run(folder: RunFolder) -> None:
    """Move the run out of sight in one step, so that a kill leaves no part of it to be listed or delivered."""
    path = folder.path.resolve()
    bin = path.with_name(f".{os.urandom(6).hex()}{DISCARDED}")
    bin.mkdir()
    path.rename(bin / "run")
    shutil.rmtree(bin)


def remove_discarded_runs(root: Path) -> None:
    for path in root.glob(f".{_HEX}{DISCARDED}"):
        shutil.rmtree(path, ignore_errors=True)
    # Earlier releases marked a run in place.
    for path in root.glob(f"*/journal{DISCARDED}"):
        shutil.rmtree(path if path.with_name("journal").exists() else path.parent, ignore_errors=True)


def remove_leftovers_in(folder: RunFolder) -> None:
    """Remove what killed processes left in a run that is neither live nor being delivered."""
    for path in folder.path.glob(f"files/*{DISCARDED}"):
        shutil.rmtree(path, ignore_errors=True)
    for lease in folder.tracker_leases():
        if (pins := lease.path.with_name("uploading")).exists() and lease.acquire():
            shutil.rmtree(pins, ignore_errors=True)
            lease.release()
    for draft in folder.path.glob(f".{_HEX}.tmp"):
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def draft_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder on the same disk as `out`, so that a rename finishes a fetch."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=out) as scratch:
        lock, inner = Lock(Path(scratch, "lock")), Path(scratch, "drafts")
        with contextlib.suppress(OSError):  # Not every disk has locks.
            lock.acquire(patience=1)
        try:
            inner.mkdir()
            yield inner
        finally:
            lock.release()


def remove_abandoned_drafts(out: Path) -> None:
    for path in out.glob(f"{_DRAFTS}*"):
        # A fetch takes its lock before it puts anything else there.
        with contextlib.suppress(OSError):
            if set(os.listdir(path)) - {"lock"} and not Lock(path / "lock").is_held():
                shutil.rmtree(path)
