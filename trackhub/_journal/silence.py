"""How long a live run has logged nothing."""

from __future__ import annotations

import contextlib
import time
from itertools import islice
from pathlib import Path

from trackhub._journal import frames
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind


def silence_of(folder: RunFolder, attempt: int) -> float:
    """Return the seconds since the last record. Joined processes do not count, or they could hide a hung trainer."""
    journal = folder.own_segment(attempt).parent
    with contextlib.suppress(OSError):  # The folder was removed.
        sizes = folder.segments().get(attempt, {})
        written = {
            name: frames.fresh_facts(journal / name).st_mtime for name in sizes if (journal / name).is_file()
        }
        for name in sorted(written, key=written.__getitem__, reverse=True):
            if not _is_joined(journal / name, sizes[name]):
                return max(time.time() - written[name], 0.0)
    return 0.0


def _is_joined(segment: Path, size: int) -> bool:
    # A `joined` record is the segment's first, or follows one `after` record.
    first = islice(frames.read(segment, 0, size, lambda _: None), 2)
    return any(record.kind is Kind.JOINED for record, *_ in first)
