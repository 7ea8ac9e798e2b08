"""Deciding what of a run can go, and removing it."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.files import files_below, size
from trackhub._base.messages import describe
from trackhub._delivery.cursor import stored_state
from trackhub._journal.folder import RunFolder
from trackhub._journal.freed import NOTE, note_freed
from trackhub._journal.roles import is_joined
from trackhub._maintenance.comparison import Expected
from trackhub._maintenance.findings import Part
from trackhub._maintenance.leftovers import DISCARDED, discard_run, remove_leftovers_in
from trackhub._maintenance.verification import Verifier
from trackhub._reading.outline import LoggedFile, Outline, Segments, outline_of
from trackhub._reading.outline_cache import CACHE
from trackhub._setup.targets import Target, saved_targets
from trackhub._workers.questions import Answer

_ORIGIN = "imported_from"
_OWN_ENTRIES = ("journal", "files", "roles", "trackers", "rankings.cache", CACHE, NOTE)
_JOURNAL_PARTS: dict[Part, str] = {
    "series": "scalars",
    "params": "params",
    "summary": "summary",
    "media": "rich values",
    "status": "status",
    "note": "note",
}
# trackhub records these by itself, so they keep a run only if a tracker that reports them lacks them.
_RECORDED_PARTS: dict[Part, str] = {"error": "traceback", "console": "console", "packages": "packages"}


class _InUse(Exception):
    """Another process is using the run, so nothing of it is removed, even with --force."""


class Cleanup(msgspec.Struct, kw_only=True):
    """What `trackhub clean` removes of one run."""

    whole_run: bool = False
    snapshots: dict[str, str | None] = {}
    """The digest of each snapshot to remove, by the snapshot's token."""
    size: int = 0
    kept: list[str] = []
    """A line for each thing that could have been removed and was kept, with the reason."""
    in_use: str | None = None
    error: str | None = None


class Cleaner:
    def __init__(self, verifier: Verifier, *, older_than: float | None, force: bool, dry_run: bool) -> None:
        self._verifier = verifier
        self._older_than = older_than
        self._force = force
        self._dry_run = dry_run

    def clean(self, folders: Sequence[RunFolder]) -> Iterator[tuple[RunFolder, Cleanup]]:
        # Children first: a parent stays for as long as one of them does.
        ancestors = {folder.path: _ancestors(folder) for folder in folders}
        needed: set[Path] = set()
        for folder in sorted(folders, key=lambda each: -len(ancestors[each.path])):
            try:
                _check_idle(folder, ancestors[folder.path])
                cleanup = self._clean(folder, has_children=folder.path in needed)
            except _InUse as reason:
                cleanup = Cleanup(in_use=str(reason))
            except (SetupError, OSError) as error:
                cleanup = Cleanup(error=describe(error))
            if not cleanup.whole_run:
                needed.update(ancestors[folder.path])
            yield folder, cleanup

    def _clean(self, folder: RunFolder, *, has_children: bool) -> Cleanup:
        folder.refuse_links()
        if not self._dry_run:
            remove_leftovers_in(folder)
        snapshots = sorted(
            path for path in folder.path.glob("files/*") if path.is_dir() and path.suffix != DISCARDED
        )
        if not snapshots and self._older_than is None:
            return Cleanup()
        outline = outline_of(folder, cache=False)
        is_old = self._older_than is not None and time.time() - _last_use(folder, outline) >= self._older_than
        cleanup = Cleanup(whole_run=is_old)
        if self._force:
            cleanup.snapshots = dict.fromkeys(path.name for path in snapshots)
        elif snapshots or is_old:
            _keep_only_copies(
                cleanup, _TrackerCopies(folder, outline, self._verifier), snapshots, has_children
            )
        to_remove = [path for path in snapshots if path.name in cleanup.snapshots]
        cleanup.size = _bytes_freed([folder.path] if cleanup.whole_run else to_remove)
        if not self._dry_run and (cleanup.whole_run or to_remove):
            with _exclusive_access(folder, outline.segments):
                _remove(folder, cleanup)
        return cleanup


def _last_use(folder: RunFolder, outline: Outline) -> float:
    """Return when the run was last logged to, joined or imported. Imported records have their original times."""
    own = folder.own_segment(outline.attempt)
    paths = [own.with_name(name) for name in outline.joined_segments]
    if _ORIGIN in outline.identity.environment:
        paths.append(own)
    return max([outline.last_time, *(path.stat().st_mtime for path in paths)])


def _bytes_freed(folders: Sequence[Path]) -> int:
    """Leave out files that a tracker has hard links to, since those stay on the disk."""
    facts = [file.stat() for folder in folders for file in files_below(folder)]
    links = Counter((each.st_ino, each.st_nlink, each.st_size) for each in facts)
    return sum(length * (count // total) for (_, total, length), count in links.items() if total)


def _ancestors(folder: RunFolder) -> list[Path]:
    paths = []
    with contextlib.suppress(SetupError, OSError):
        identity = folder.newest()[1]
        while identity.parent:
            identity = identity.parent
            paths.append(folder.path.with_name(identity.id))
    return paths


def _check_idle(folder: RunFolder, ancestors: Sequence[Path]) -> None:
    if folder.is_live():
        raise _InUse("it is still running")
    if is_joined(folder):
        raise _InUse("a process that has joined it is still running")
    if doubt := folder.owner_lease(max(folder.segments(), default=0)).doubt():
        raise _InUse(
            f"its job on {doubt[0]} is silent, and may be suspended; if it is dead, remove {doubt[1]}"
        )
    if any(RunFolder(path).is_live() for path in ancestors):
        raise _InUse("its parent is still running")
    if any(lock.is_held() for lock in folder.tracker_leases()):
        raise _InUse("it is being delivered")


def _keep_only_copies(
    cleanup: Cleanup, copies: _TrackerCopies, snapshots: list[Path], has_children: bool
) -> None:
    if reason := copies.reason_to_keep_all():
        cleanup.whole_run, cleanup.kept = False, [f"everything: {reason}"]
        return
    logged_as: dict[str, list[LoggedFile]] = {}
    for logged in copies.outline.files.values():
        logged_as.setdefault(logged.file.token, []).append(logged)
    unstored = []
    for path in snapshots:
        versions = logged_as.get(path.name, [])
        if any(map(copies.is_stored, versions)):
            cleanup.snapshots[path.name] = copies.digest_of(path.name)
        else:
            unstored.append(versions[0].label if versions else f"files/{path.name}")
    if unstored:
        names = ", ".join(unstored[:3]) + (f" and {len(unstored) - 3} more" if unstored[3:] else "")
        cleanup.kept.append(f"{names}: not found in any tracker{copies.errors()}")
    if cleanup.whole_run:
        reason = "it has the only copy of a file" if unstored else copies.reason_to_keep_journal()
        if reason := reason or ("a child run stays" if has_children else None):
            cleanup.whole_run = False
            cleanup.kept.append(f"the run: {reason}")


class _TrackerCopies:
    """What a run's trackers hold. A tracker is asked at most once, and only if the earlier ones lack something.

    Only what a tracker shows now counts. It may have acknowledged a record and then lost its store.
    """

    def __init__(self, folder: RunFolder, outline: Outline, verifier: Verifier) -> None:
        self.outline = outline
        self._folder = folder
        self._verifier = verifier
        self._damage = list(outline.damage)
        self._targets = saved_targets(folder, self._damage.append)
        self._answers: dict[str, Answer] = {}

    def reason_to_keep_all(self) -> str | None:
        if self._damage:
            return self._damage[0].rstrip(".")
        if not self._targets:
            return "it has no tracker, so this is its only copy"
        pending = [
            each.name for each in self._targets if stored_state(self._folder, each).state != "delivered"
        ]
        return f"delivery to {', '.join(pending)} is pending" if pending else None

    def is_stored(self, logged: LoggedFile) -> bool:
        return any(self._holds_file(target, logged) for target in self._targets)

    def digest_of(self, token: str) -> str | None:
        return self._expected.digests.get(token)

    def reason_to_keep_journal(self) -> str | None:
        for path in sorted(self._folder.path.iterdir()):
            if path.name not in _OWN_ENTRIES and not (path.suffix == ".lock" and not size(path)):
                return f"its folder also holds {path.name}"
        origin = self.outline.identity.environment.get(_ORIGIN)
        if origin and (not os.path.isabs(origin) or os.path.exists(origin)):
            return f"its journal keeps another import of {origin} from sending it twice"
        unseen = [part for part in _JOURNAL_PARTS | _RECORDED_PARTS if self._expected.count(part)]
        if not self.outline.note and "note" in unseen:
            unseen.remove("note")
        lacking: set[Part] = set()
        for target in self._targets:
            answer = self._answer(target)
            # Compare every kind, since the journal may be the only copy of those that the tracker leaves out.
            findings = self._expected.compare(
                msgspec.structs.replace(answer, artifacts=None, versions=None, kinds=None)
            )
            faulty = {each.part for each in findings if each.kind in ("missing", "different")}
            unseen = [part for part in unseen if answer.part(part) is None or part in faulty]
            lacking |= faulty
            if not unseen:
                return None
        names = _JOURNAL_PARTS | {part: name for part, name in _RECORDED_PARTS.items() if part in lacking}
        what = " or ".join(names[part] for part in unseen if part in names)
        return f"no tracker was seen to hold all of its {what}{self.errors()}" if what else None

    def errors(self) -> str:
        errors = [f"{name}: {each.error}" for name, each in self._answers.items() if each.error]
        return f" ({'; '.join(errors)})" if errors else ""

    @cached_property
    def _expected(self) -> Expected:
        return Expected(self._folder, self.outline)

    def _answer(self, target: Target) -> Answer:
        if target.name not in self._answers:
            self._answers[target.name] = self._ask(target)
        return self._answers[target.name]

    def _ask(self, target: Target) -> Answer:
        answer = self._verifier.ask(self._folder, target, self._expected)
        if "outbox" in answer.limits:
            return Answer(error="its copy only waits to be uploaded")
        return answer

    def _holds_file(self, target: Target, logged: LoggedFile) -> bool:
        answer = self._answer(target)
        if self._expected.newest_files[logged.key] is not logged:
            digests = (answer.versions or {}).get(logged.file.name, [])
        else:
            digests = [digest for name, slot, digest in answer.artifacts or () if (name, slot) == logged.key]
        with contextlib.suppress(OSError):
            return any(digests) and self._expected.digest_of(logged.file) in digests
        return False


def _remove(folder: RunFolder, cleanup: Cleanup) -> None:
    if cleanup.whole_run:
        discard_run(folder)
        return
    # Note the digests first, so that a kill cannot remove a snapshot and lose its digest.
    with contextlib.suppress(OSError):
        note_freed(folder, cleanup.snapshots)
    for token in cleanup.snapshots:
        path = folder.path / "files" / token
        # Renamed first, so that a later delivery finds all of a folder or none of it.
        shutil.rmtree(path.rename(path.with_suffix(DISCARDED)))
    # Note them again, since the first try fails on a full disk.
    note_freed(folder, cleanup.snapshots)


@contextlib.contextmanager
def _exclusive_access(folder: RunFolder, segments: Segments) -> Iterator[None]:
    """Keep trainers out by owning an empty attempt, and deliveries by holding their locks."""
    with contextlib.ExitStack() as stack:
        try:
            attempt, ownership, writer = folder.begin_attempt(lambda _: None)
        except SetupError:
            raise _InUse("it is running again") from None
        writer.abandon()
        stack.callback(ownership.release)
        if attempt > 1:
            stack.callback(folder.remove_attempt, attempt)
        if {number: sizes for number, sizes in folder.segments().items() if number != attempt} != segments:
            raise _InUse("it has been added to meanwhile")
        for lock in folder.tracker_leases():
            if not lock.acquire(patience=0.2):
                raise _InUse("it is being delivered")
            stack.callback(lock.release)
        yield
