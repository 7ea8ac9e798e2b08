"""A run's folder: its attempts, their segments, and who owns them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import msgspec

from trackhub._base import leases as _leases
from trackhub._base.errors import SetupError
from trackhub._base.files import write_atomically
from trackhub._base.leases import Lease
from trackhub._contract.data import RecordId, Status
from trackhub._contract.info import Identity
from trackhub._journal import frames, past, status
from trackhub._journal.frames import Entry
from trackhub._journal.losses import Loss, losses
from trackhub._journal.merging import merged
from trackhub._journal.records import Edit, Kind, PriorOutcome, Record
from trackhub._journal.writer import SegmentWriter

ID_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_SEGMENT = re.compile(r"(\d{4,})(-[0-9a-f]+)?\.journal")
_HELD = "-00"
_RESTORED = "restored.json"
_ENOUGH_FOR_AN_END = 256


class _Head(NamedTuple):
    """What an attempt's `start` record says."""

    identity: Identity | None = None
    kept: PriorOutcome | None = None
    format: int = frames.FORMAT


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._journal = path / "journal"

    @cached_property
    def rankings(self) -> Path:
        """The file through which processes share their checkpoint rankings. Each new ranking rewrites it."""
        return self.path / "rankings.cache"

    @cached_property
    def _past(self) -> past.Past:
        return past.Past(self._journal)

    def segments(self) -> dict[int, dict[str, int]]:
        """The size of each segment, by attempt, oldest first."""
        # Measure again if a ranking was logged meanwhile. The sizes could include it, and miss an earlier one.
        while True:
            before = _version_of(self.rankings)
            sizes = self._sizes()
            if _version_of(self.rankings) == before:
                return sizes

    def _sizes(self) -> dict[int, dict[str, int]]:
        attempts: dict[int, dict[str, int]] = {}
        try:
            files = list(os.scandir(self._journal))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        for file in files:
            if not (match := _SEGMENT.fullmatch(file.name)):
                continue
            # An owner that ends its attempt removes its held values first, perhaps since the folder was listed.
            if match[2] != _HELD or (not self.is_live(int(match[1])) and os.path.exists(file)):
                attempts.setdefault(int(match[1]), {})[file.name] = file.stat().st_size
        if 1 in attempts and any(file.name == past.FOLDER for file in files):
            attempts[1][past.SEGMENT] = self._past.size
        return dict(sorted(attempts.items()))

    def size(self, last_attempt: int) -> int:
        return sum(sum(sizes.values()) for number, sizes in self.segments().items() if number <= last_attempt)

    def is_live(self, attempt: int | None = None) -> bool:
        """Whether the owner of an attempt, by default of any, is still running. If unsure, this says yes."""
        if attempt is not None:
            return self.owner_lease(attempt).is_held()
        return any(self.owner_lease(number).is_held() for number in self.segments())

    def is_open(self, attempt: int) -> bool:
        """Whether an attempt is live and has no `end` record yet. Its workers will then deliver every record so far."""
        with contextlib.suppress(FileNotFoundError):
            return self.is_live(attempt) and self.end_of(attempt) is None
        return False

    def is_there(self, attempt: int) -> bool:
        """Whether an attempt's files exist. If someone removes those of a live attempt, its owner puts them back."""
        return self.own_segment(attempt).exists() and self.owner_lease(attempt).path.exists()

    def wait_out_other_nodes(self, announce: Callable[[str], None]) -> None:
        """Watch each heartbeat from another node until it beats or has stopped, so that `is_live` is sure."""
        leases = self.leases()
        if any(lease.pulse() == "unsure" for lease in leases):
            announce(
                f"{self.path.name} was left open on another node; watching for up to "
                f"{_leases.SILENCE_SECONDS:.0f} s whether it still runs there"
            )
            # Start watching the other runs too, so that one wait covers all that died with the same job.
            for path in self.path.parent.iterdir():
                with contextlib.suppress(OSError):
                    for lease in RunFolder(path).leases():
                        lease.pulse()
        while "unsure" in [lease.pulse() for lease in leases]:
            time.sleep(0.1)
        for lease in leases:
            if lease.pulse() == "silent":
                lease.give_up_on_holder()

    def begin_attempt(self, warn: Callable[[str], None]) -> tuple[int, Lease, SegmentWriter]:
        """Start the next attempt. The caller is the run's only owner for as long as it holds the returned lease."""
        self._journal.mkdir(parents=True, exist_ok=True)
        previous = max(self.segments(), default=0)
        lock = self.owner_lease(previous + 1)
        # A worker takes the lock for an instant to see whether the run is live, so one try is not enough.
        if not self.is_live() and lock.acquire(patience=0.2):
            try:
                return previous + 1, lock, SegmentWriter(self._journal / _own_segment(previous + 1), warn)
            except BaseException as error:
                lock.release()
                if not isinstance(error, FileExistsError):
                    raise
        raise SetupError(
            f"The run {self.path.name!r} is still open, here or in another process. Finish it, or use another "
            f"id. To log to it from here, call trackhub.join({self.path.name!r}, role=...). If these are the ranks "
            "of one job, pass rank= or set TRACKHUB_RANK."
        )

    def inherit_past(self, parent: RunFolder, saved_in: Identity, step: int) -> None:
        """Begin a fork with its parent's scalars up to `step`, as they were for the attempt `saved_in`."""
        attempts, paths = [], []
        for number, sizes in parent.segments().items():
            sizes.pop(past.SEGMENT, None)
            if identity := parent.identity_as_written(number):
                names = sorted(sizes, key=len)
                attempts.append(
                    past.AncestorAttempt([sizes[name] for name in names], identity.started > saved_in.started)
                )
                paths += [parent.own_segment(number).with_name(name) for name in names]
        if attempts:
            parents = past.Past(parent.own_segment(1).parent)
            self._past.take_from(parents, past.Ancestor(step, attempts), paths)

    def adopt_attempt(self, segment: Path) -> int:
        """Move a whole segment in as the next attempt, and return its number."""
        self._journal.mkdir(parents=True, exist_ok=True)
        attempt = max(self.segments(), default=0) + 1
        segment.rename(self._journal / _own_segment(attempt))
        return attempt

    def remove_attempt(self, attempt: int) -> None:
        if attempt == 1:
            shutil.rmtree(self._journal, ignore_errors=True)
            shutil.rmtree(self.path / "trackers", ignore_errors=True)
        with contextlib.suppress(OSError):
            (self._journal / _own_segment(attempt)).unlink(missing_ok=True)
            self.path.rmdir()

    def attempt_to_join(self, newest: int) -> int:
        """Return the last attempt up to `newest` that is not just an edit. Trackers take no values from those."""
        numbers = range(newest, 0, -1)
        return next(
            (each for each in numbers if self._head(each).identity and not self.is_edit_only(each)), newest
        )

    def join_attempt(self, attempt: int, warn: Callable[[str], None]) -> SegmentWriter:
        """Open a segment for a process other than the owner, since appends are not atomic on NFS."""
        return SegmentWriter(self._journal / f"{attempt:04d}-{os.urandom(5).hex()}.journal", warn)

    def identity(self, attempt: int) -> Identity | None:
        """Return the run's identity in an attempt, or None if its `start` record is missing or damaged."""
        head = self._head(attempt)
        if head.identity and head.kept and head.kept.environment and not self._has_trained(attempt, head):
            return msgspec.structs.replace(head.identity, environment=head.kept.environment)
        return head.identity

    def identity_as_written(self, attempt: int) -> Identity | None:
        return self._head(attempt).identity

    def names(self) -> set[str]:
        """Every name that the run has had."""
        attempts = self.segments()
        named = (*map(self.identity_as_written, attempts), *map(self._last_edit, attempts))
        return {each.name for each in named if each}

    def prior_outcome(self, attempt: int) -> PriorOutcome | None:
        """Return the status and environment that an attempt inherited, or None if it inherited none or has trained."""
        head = self._head(attempt)
        return head.kept if head.kept and not self._has_trained(attempt, head) else None

    def is_edit_only(self, attempt: int) -> bool:
        kept = self._head(attempt).kept
        return bool(kept and kept.edit_only)

    def has_finished(self, attempt: int) -> bool:
        """Whether an attempt ended as "finished". It reads only the last bytes."""
        end = self.end_of(attempt)
        return end is not None and end.status == "finished"

    def end_of(self, attempt: int) -> Record | None:
        """An attempt's `end` record. It reads only the last bytes."""
        path = self.own_segment(attempt)
        size = frames.fresh_size(path)
        tail = frames.read(path, max(size - _ENOUGH_FOR_AN_END, 0), size, lambda _: None)
        return next((record for record, *_ in tail if record.kind is Kind.END), None)

    def status_without_end(self, attempt: int) -> Status:
        """Return the status of an attempt that is over, and has no `end` record."""
        if self.own_segment(attempt).with_suffix(".failed").exists():
            return "failed"
        return status.without_end(self.losses().get(attempt, Loss()).status, self.prior_outcome(attempt))

    def note_failure(self, attempt: int) -> None:
        """Record that a rank has failed. The attempt then counts as failed, even if its launcher kills it next."""
        with contextlib.suppress(OSError):
            self.own_segment(attempt).with_suffix(".failed").touch()

    def losses(self) -> dict[int, Loss]:
        return losses(self._journal)

    def newest(self) -> tuple[int, Identity]:
        """Return the number of the last attempt, and the run's newest readable identity, with its edits applied."""
        attempts = list(self.segments())
        for attempt in reversed(attempts):
            if identity := self.identity(attempt):
                edit = self._last_edit(attempt)
                return attempts[-1], edit.applied_to(identity) if edit else identity
        raise SetupError(f"{self.path} holds no readable run.")

    def note_edit(self, attempt: int, edit: Edit) -> None:
        """Keep a live attempt's newest `edit` in a file of its own, so that `newest()` need not read the journal."""
        with contextlib.suppress(OSError):
            write_atomically(self.own_segment(attempt).with_suffix(".edited"), msgspec.json.encode(edit))

    def refuse_links(self) -> None:
        """Raise if the folder holds a symlink. trackhub makes none, and one from elsewhere could lead to any file."""
        for folder, subfolders, files in os.walk(self.path):
            for path in (Path(folder, name) for name in subfolders + files):
                with contextlib.suppress(FileNotFoundError):
                    if stat.S_IFMT(path.lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                        raise SetupError(f"{path} is a link or a device, which a run never holds. Remove it.")

    def read(
        self, sizes: Mapping[str, int], offsets: Mapping[str, int], warn: Callable[[str], None]
    ) -> Iterator[Entry]:
        """Stream one attempt's segments from `offsets`, merged. A fork's past comes first."""
        if past.SEGMENT in sizes:
            own = {name: size for name, size in sizes.items() if name != past.SEGMENT}
            entries, offset = self.read(own, offsets, warn), offsets.get(past.SEGMENT, 0)
            return chain(self._past.read(offset, warn), entries) if offset < sizes[past.SEGMENT] else entries
        unread = {
            self._journal / name: frames.read(self._journal / name, offsets.get(name, 0), sizes[name], warn)
            for name in sorted(sizes, key=len)
            if offsets.get(name, 0) < sizes[name]
        }
        if len(unread) <= 1:
            return next(iter(unread.values()), iter(()))
        return merged(unread, self._journal / min(sizes, key=len))

    def records(self, sizes: Mapping[str, int], warn: Callable[[str], None]) -> Iterator[Record]:
        return map(itemgetter(0), self.read(sizes, {}, warn))

    def record(self, attempt: int, id: RecordId) -> Record | None:
        """Read one record again. None if it has been damaged since."""
        path = self._journal / segment_name(attempt, id)
        entry = next(frames.read(path, id.position, path.stat().st_size, lambda _: None), None)
        return entry[0] if entry and entry[2] == id.position else None

    def fingerprint(self) -> str:
        """Return a value that changes when the folder is copied or moved, and that cannot be forged elsewhere."""
        actual = self._actual_fingerprint()
        with contextlib.suppress(OSError, ValueError, TypeError):
            if (note := self._journal / _RESTORED).is_file():
                restored_as, original = json.loads(note.read_bytes())
                return str(original) if restored_as == actual else actual
        return actual

    def keep_fingerprint(self, original: str) -> None:
        """Keep the `original` fingerprint for a folder that was removed and has been restored."""
        if self.fingerprint() != original:
            note = json.dumps([self._actual_fingerprint(), original])
            write_atomically(self._journal / _RESTORED, note.encode())

    def own_segment(self, attempt: int) -> Path:
        return self._journal / _own_segment(attempt)

    def held_segment(self, attempt: int) -> Path:
        """Values that the owner may still withdraw. They count only if it dies without ending the attempt."""
        return self._journal / f"{attempt:04d}{_HELD}.journal"

    def owner_lease(self, attempt: int) -> Lease:
        return Lease(self._journal / f"{attempt:04d}.lock")

    def tracker_leases(self) -> list[Lease]:
        return [Lease(path / "lock") for path in self.path.glob("trackers/*") if os.path.isdir(path)]

    def leases(self) -> list[Lease]:
        return [*map(self.owner_lease, self.segments()), *self.tracker_leases()]

    def _actual_fingerprint(self) -> str:
        return f"{self.path.stat().st_ino}:{self.path.resolve()}"

    def _head(self, attempt: int) -> _Head:
        path = self.own_segment(attempt)
        if not path.exists():
            return _Head()
        for record, *_ in frames.read(path, 0, path.stat().st_size, lambda _: None):
            if record.kind is not Kind.START:
                break
            if record.body.get("format") not in range(1, frames.FORMAT + 1):
                raise SetupError(
                    f"{path} has journal format {record.body.get('format')}, and this trackhub reads up to "
                    f"{frames.FORMAT}. Upgrade trackhub; the run is untouched."
                )
            try:
                identity = msgspec.convert(record.body, Identity)
                kept = msgspec.convert(record.body["kept"], PriorOutcome) if "kept" in record.body else None
            except msgspec.ValidationError:
                continue
            if _has_safe_ids(identity):
                return _Head(identity, kept, record.body["format"])
        return _Head()

    def _last_edit(self, attempt: int) -> Edit | None:
        path = self.own_segment(attempt).with_suffix(".edited")
        try:
            return msgspec.json.decode(path.read_bytes(), type=Edit) if path.is_file() else None
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def _has_trained(self, attempt: int, head: _Head) -> bool:
        signs = status.signs_of_training(head.format)
        records = self.records(self.segments().get(attempt, {}), lambda _: None)
        return any(record.kind in signs for record in records)


def _version_of(path: Path) -> tuple[int, int] | None:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_mtime_ns


def _own_segment(attempt: int) -> str:
    return f"{attempt:04d}.journal"


def _has_safe_ids(identity: Identity) -> bool:
    ids = [identity.id, *(identity.forked_from or ())[:1]]
    return all(map(ID_PATTERN.fullmatch, ids)) and (not identity.parent or _has_safe_ids(identity.parent))


def source_name(identity: Identity, segment: str = "") -> str:
    """Name a segment uniquely within the run. Attempt numbers will not do: they restart on a new machine."""
    _, dash, writer = segment.removesuffix(".journal").partition("-")
    return f"{round(identity.started * 1e6):x}{dash}{writer}"


def segment_name(attempt: int, id: RecordId) -> str:
    _, dash, writer = id.source.partition("-")
    return f"{attempt:04d}{dash}{writer}.journal"


def make_root(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    ignore = root / ".gitignore"
    # `dir=` can name a folder that holds the user's own files, which git must go on seeing.
    if not ignore.exists() and all((child / "journal").is_dir() for child in root.iterdir()):
        ignore.write_text("*\n", encoding="utf-8")
