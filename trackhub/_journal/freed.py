"""The note that `trackhub clean` leaves of the snapshots that it has freed."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from trackhub._base.files import write_atomically
from trackhub._journal.folder import RunFolder

NOTE = "freed.json"


def freed(folder: RunFolder) -> dict[str, str | None]:
    """The digest of each freed snapshot, by its token. The digest is None if `clean` did not compute it."""
    try:
        return msgspec.json.decode((folder.path / NOTE).read_bytes(), type=dict[str, str | None])
    except (OSError, msgspec.DecodeError):
        return {}


def note_freed(folder: RunFolder, digests: Mapping[str, str | None]) -> None:
    write_atomically(folder.path / NOTE, msgspec.json.encode({**freed(folder), **digests}))
