"""Uncommitted changes that go to no tracker. They have a file of their own, which only its owner can read."""

from __future__ import annotations

import contextlib
import os

from trackhub._journal.folder import RunFolder


def keep_diff(folder: RunFolder, attempt: int, diff: str) -> None:
    path = folder.own_segment(attempt).with_suffix(".diff")
    # A full disk must not end the training.
    with (
        contextlib.suppress(OSError),
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file,
    ):
        file.write(diff.encode(errors="backslashreplace"))


def kept_diff(folder: RunFolder, attempt: int) -> str | None:
    """Return an attempt's diff, or None if it has none or this user may not read it."""
    path = folder.own_segment(attempt).with_suffix(".diff")
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_symlink():
            return path.read_bytes().decode(errors="replace")
    return None
