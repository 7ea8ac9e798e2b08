"""The room that trackhub leaves free on a disk, so that its copies of files never end a training."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from trackhub._base.errors import NoRoom
from trackhub._base.public import public

_RESERVE_BYTES = 10**9


@public("trackhub.plugin")
def require_room(path: Path, size: int) -> None:
    """Raise `NoRoom` unless `size` bytes can be written at `path`, which need not exist, and leave the reserve.

    The reserve is 1 GB, or a tenth of a disk that is smaller than 10 GB. Another `size` bytes must stay free as
    well, so that the trainer can save the file once more.
    """
    _require(path, size, still_to_write=size)


def require_reserve(path: Path, size: int) -> None:
    """Check again once the bytes are written, since another process may have counted on the same room."""
    _require(path, size, still_to_write=0)


def _require(path: Path, size: int, still_to_write: int) -> None:
    path = path.resolve()
    existing = next(each for each in (path, *path.parents) if each.exists())
    total, _, free = shutil.disk_usage(existing)
    # Mounted buckets report a size of 0.
    if total and free - still_to_write < min(_RESERVE_BYTES, total // 10) + size:
        # The message names the disk and not the file, so that the warning is shown only once.
        disk = next(each for each in (existing, *existing.parents) if os.path.ismount(each))
        raise NoRoom(f"the disk at {disk} is nearly full, and trackhub leaves the rest for training")
