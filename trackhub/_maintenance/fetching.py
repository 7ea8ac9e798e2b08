"""Copying a run's files and rich values out. A file appears only once it is checked, and overwrites nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trackhub._base import files
from trackhub._base.errors import NoRoom, SetupError, TrackhubError
from trackhub._base.messages import describe
from trackhub._contract.data import Media
from trackhub._delivery.cursor import stored_state
from trackhub._journal.folder import RunFolder
from trackhub._journal.tables import GrowingTable
from trackhub._maintenance.comparison import Expected
from trackhub._maintenance.leftovers import draft_folder, remove_abandoned_drafts
from trackhub._maintenance.verification import Verifier
from trackhub._maintenance.wanted import reference
from trackhub._reading.outline import LoggedFile, LoggedValue, Outline
from trackhub._setup.targets import Target, saved_targets
from trackhub._values.audio import Audio
from trackhub._values.image import Image
from trackhub._values.table import Table
from trackhub._values.tabular import as_csv, as_table
from trackhub._values.text import Text
from trackhub._values.video import Video
from trackhub._workers.questions import Fetch

_OTHER_FOLDER = "Choose another folder with --out."


class Unavailable(TrackhubError):
    """The run logged the file or value, but no intact copy of it can be found."""


class Fetcher:
    def __init__(
        self, folder: RunFolder, outline: Outline, verifier: Verifier, out: Path, tell: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._expected = Expected(folder, outline)
        self._verifier = verifier
        self._out = files.writable_folder(out, fix=_OTHER_FOLDER)
        self._tell = tell
        remove_abandoned_drafts(self._out)

    def paths(self, wanted: LoggedFile | list[LoggedValue] | str) -> list[Path]:
        if isinstance(wanted, str):
            return self._through_drafts(GrowingTable(self._folder, wanted).write)
        return self.values(wanted) if isinstance(wanted, list) else [self.file(wanted)]

    def file(self, logged: LoggedFile) -> Path:
        file, path = logged.file, self._out / logged.file.filename
        what, reasons = f"{reference(logged)} from step {file.step:,}", []
        try:
            digest = self._expected.digest_of(file)
        except OSError as error:
            digest, reasons = None, [str(error)]
        if _is_there(path, digest):
            self._tell(f"{what} is there already")
            return path
        sources: list[Target | None] = [None] if digest else []
        if self._expected.newest_files[logged.key] is logged:
            sources += saved_targets(self._folder, reasons.append)
        else:
            reasons.append("trackers return only the newest version")
        for target in sources:
            with draft_folder(self._out) as scratch:
                draft = scratch / file.filename
                reason = (
                    self._download(target, logged, draft, digest) if target else self._copy(logged, draft)
                )
                if not (reason := reason or _mismatch(draft, file.size, digest)):
                    _move_into_place(draft, path)
                    unchecked = (
                        "" if digest else "; only its size is checked, since its digest was never taken"
                    )
                    self._tell(
                        f"fetched {what}, out of {target.name if target else 'the local copy'}{unchecked}"
                    )
                    return path
            reasons.append(f"{target.name}: {reason}" if target else reason)
        raise Unavailable(f"Cannot fetch {what}: {'; '.join(reasons)}.")

    def values(self, logged: Sequence[LoggedValue]) -> list[Path]:
        problems: list[str] = []
        loaded = [media for each in logged if (media := each.load(self._folder, problems.append))]
        if problems:
            raise Unavailable(problems[0])

        def write(scratch: Path) -> None:
            for media in loaded:
                for name, data in _as_files(media):
                    (scratch / name).write_bytes(data)

        return self._through_drafts(write)

    def _through_drafts(self, write: Callable[[Path], object]) -> list[Path]:
        with draft_folder(self._out) as scratch:
            write(scratch)
            drafts = sorted(scratch.iterdir())
            for draft in [
                each for each in drafts if not _is_there(self._out / each.name, files.digest(each))
            ]:
                _move_into_place(draft, self._out / draft.name)
        return [self._out / draft.name for draft in drafts]

    def _copy(self, logged: LoggedFile, draft: Path) -> str | None:
        """Return what went wrong, if anything."""
        source = logged.file.path_in(self._folder.path)
        if not source.exists():
            return "its snapshot was cleaned"
        try:
            files.copy(source, draft)
        except NoRoom as error:
            raise Unavailable(f"Cannot fetch {reference(logged)}: {error}. {_OTHER_FOLDER}") from None
        except FileNotFoundError as error:  # A live run has just replaced the checkpoint.
            return describe(error)
        return None

    def _download(self, target: Target, logged: LoggedFile, draft: Path, digest: str | None) -> str | None:
        if not target.takes_files:
            return "it has files=False"
        # A model's checkpoints all have one size, so without a digest an older one would pass.
        state = stored_state(self._folder, target)
        if not digest and (state.state != "delivered" or state.rejected):
            return "it has not got the whole run"
        fetch = Fetch(logged.file.name, logged.slot, os.fsencode(draft))
        answer = self._verifier.ask(self._folder, target, self._expected, fetch)
        return answer.error or (None if answer.has_run and draft.exists() else "it does not have it")


def _mismatch(draft: Path, size: int, digest: str | None) -> str | None:
    if not digest:
        return None if files.size(draft) == size else f"it has {files.size(draft):,} bytes, and not {size:,}"
    found = files.digest(draft)
    return None if found == digest else f"its digest is {found[:12]}, and the logged file's {digest[:12]}"


def _is_there(path: Path, digest: str | None) -> bool:
    """Whether `path` already has this digest. Raises `SetupError` if something else is there."""
    if not os.path.lexists(path):
        return False
    if (
        digest
        and not path.is_symlink()
        and (path.is_file() or path.is_dir())
        and files.digest(path) == digest
    ):
        return True
    raise SetupError(
        f"{path} exists, and fetch overwrites nothing. Remove it, or choose another folder with --out."
    )


def _move_into_place(draft: Path, path: Path) -> None:
    # Check again that the path is free, since a download can take an hour.
    _is_there(path, None)
    draft.rename(path)


def _as_files(media: Media) -> Iterator[tuple[str, bytes]]:
    value = media.value
    words = re.sub(r"[^\w.-]+", "_", media.name).lstrip(".-").encode()[-180:].decode(errors="ignore")
    stem = f"{words or 'value'}-{media.step}"
    if isinstance(value, (Image, Audio, Video)):
        yield f"{stem}.{value.format}", value.data
    elif isinstance(value, Text):
        yield f"{stem}.txt", value.text.encode()
    else:
        yield f"{stem}.csv", as_csv(as_table(value)).encode()
        for (row, column), image in value.images.items() if isinstance(value, Table) else ():
            yield f"{stem}-row{row}-column{column}.{image.format}", image.data
