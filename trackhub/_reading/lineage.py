"""Which run logged the bytes that another run has read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from trackhub._base import files
from trackhub._base.errors import SetupError
from trackhub._journal.folder import RunFolder
from trackhub._journal.freed import freed
from trackhub._reading.lookup import runs_in
from trackhub._reading.outline import LoggedFile, Outline, outline_of

_HASHED_ON_A_GUESS_BYTES = 16_000_000
_SHA256_LENGTH = 64


def producers(folder: RunFolder, outline: Outline) -> dict[str, tuple[Outline, LoggedFile]]:
    """Map each input's digest to the run in the same folder that first logged those bytes, and to its file."""
    wanted = {each.digest for each in outline.inputs if each.digest and len(each.digest) == _SHA256_LENGTH}
    found: list[tuple[str, Outline, LoggedFile]] = []
    for other in runs_in(folder.path.parent) if wanted else ():
        if other.path != folder.path:
            with contextlib.suppress(SetupError, OSError):
                found += _matches(other, wanted, outline)
    found.sort(key=lambda each: -each[2].file.time)
    return {digest: (run, logged) for digest, run, logged in found}


def _matches(folder: RunFolder, wanted: set[str], user: Outline) -> Iterator[tuple[str, Outline, LoggedFile]]:
    outline, cleaned = outline_of(folder), freed(folder)
    # A sweep has hundreds of large checkpoints of one size, so only a likely one is read whole.
    samples = set(user.input_samples.values())
    lacks_a_sample = bool(wanted - user.input_samples.keys())
    for logged in outline.files.values():
        file, path = logged.file, logged.file.path_in(folder.path)
        if file.time > user.last_time:
            continue
        digest = cleaned.get(file.token)
        is_readable = not file.original or file.fingerprint == folder.fingerprint()
        if not digest and is_readable and path.exists():
            is_cheap = lacks_a_sample and file.size <= _HASHED_ON_A_GUESS_BYTES
            if (is_cheap or files.sample(path) in samples) and not file.has_changed(path):
                digest = files.digest(path)
        if digest and digest in wanted:
            yield digest, outline, logged
