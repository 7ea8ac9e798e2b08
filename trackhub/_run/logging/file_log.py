"""Logging artifacts and checkpoints: the snapshot, the record, and discarding what is no longer kept."""

from __future__ import annotations

import errno
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from trackhub._base import files
from trackhub._base.blame import unguarded
from trackhub._base.errors import NoRoom
from trackhub._base.messages import WarnOnce, describe
from trackhub._journal import snapshots
from trackhub._journal.records import Kind
from trackhub._journal.snapshots import StoredFile
from trackhub._run.logging.checkpoints import Mode, score_of
from trackhub._run.logging.recorder import Recorder
from trackhub._run.logging.shared_rankings import SharedRankings
from trackhub._run.logging.timeline import Timeline
from trackhub._values.params import text_of
from trackhub._values.tensors import may_be_on_a_device

StrPath = str | os.PathLike[str]
_NEWEST = "newest"


class FileLog:
    def __init__(
        self,
        recorder: Recorder,
        run_dir: Path,
        rankings: SharedRankings,
        timeline: Timeline,
        warn: WarnOnce,
    ) -> None:
        self._rankings = rankings
        self._recorder = recorder
        self._run_dir = run_dir
        self._timeline = timeline
        self._warn = warn
        self._used_scores: dict[str, tuple[float, set[str]]] = {}
        self._discards: list[threading.Thread] = []
        self._newest_by_size: dict[int, Path] = {}

    def artifact(
        self,
        path: StrPath,
        name: str | None,
        type: str,
        aliases: Sequence[str],
        metadata: dict[str, Any],
        copy: bool,
        step: int | None = None,
    ) -> None:
        step = self._recorder.position() if step is None else step
        if file := self._store(path, name, type, step, metadata, aliases, copy):
            self._recorder.emit(Kind.ARTIFACT, msgspec.to_builtins(file))

    def replace(self, path: StrPath, name: str, type: str, step: int | None) -> None:
        """Log a file of which only the newest version is kept, here and in the trackers."""
        recorder = self._recorder
        self.wait_for_discards()  # So that disk use stays bounded.
        if not (file := self._store(path, name, type, recorder.position() if step is None else step, {})):
            return
        with recorder.lock:
            older, self._replaceable[name] = self._replaceable.get(name), file
            recorder.write(Kind.ARTIFACT, {**msgspec.to_builtins(file), "slot": _NEWEST})
            if older:
                recorder.sync()
            if older and not recorder.closed and (thread := snapshots.discard([older], file, self._run_dir)):
                self._discards.append(thread)
        recorder.settle(wait=False)

    @cached_property
    def _replaceable(self) -> dict[str, StoredFile]:
        """The newest file that `replace()` was given under each name, in this attempt or an earlier one."""
        folder, found = self._recorder.folder, {}
        for attempt, sizes in folder.segments().items() if folder else ():
            for record in (
                folder.records(sizes, self._warn) if folder and attempt < self._recorder.attempt else ()
            ):
                if (
                    record.kind is Kind.ARTIFACT
                    and "slot" in record.body
                    and (file := record.parsed(StoredFile))
                ):
                    found[file.name] = file
        return found

    def promise(
        self,
        name: str | None,
        metric: str | None,
        mode: Mode | None,
        score: Any,
        keep: int,
        step: int | None = None,
        ranks_anew: bool = False,
        is_late: bool = False,
    ) -> Callable[[StrPath], None]:
        """Fix a checkpoint's score and position now. Return a function that logs its file once that is written."""
        recorder = self._recorder
        if not recorder.needs_values and may_be_on_a_device(score):
            score = math.nan
        with (
            unguarded
        ):  # A criterion that cannot work is the user's mistake, so the error must reach the trainer.
            value = score_of(metric, mode, score, keep, self._timeline.latest)
        self._rankings.refresh()
        with unguarded, recorder.lock:
            ranking = self._rankings.checkpoints.ranking(name, metric, mode, keep)
            if metric and score is None and not self._claim_score(metric, ranking.name):
                value = None
        position = recorder.position()
        facts = {
            "metric": metric,
            "mode": mode,
            "epoch": None if is_late and step != position else recorder.clock.epoch,
            "step": position if step is None else step,
        }
        metadata: dict[str, Any] = {key: fact for key, fact in facts.items() if fact is not None}
        if value is not None and math.isfinite(value):
            metadata["score"] = value
        return partial(self._rank, ranking.name, value, keep, ranks_anew, is_late, metadata)

    def _rank(
        self,
        name: str,
        value: float | None,
        keep: int,
        ranks_anew: bool,
        is_late: bool,
        metadata: dict[str, Any],
        path: StrPath,
    ) -> None:
        recorder = self._recorder
        self.wait_for_discards()  # So that disk use stays bounded.
        if not (file := self._store(path, name, "model", metadata["step"], metadata)):
            return
        with self._rankings.changing() as checkpoints:
            ranking = checkpoints.rankings[name]
            before, best_before = ranking.slots(), ranking.summary()
            if ranks_anew:
                ranking.top = []
            if file.original and any(each.file and not each.file.original for each in ranking.top):
                value = None  # The trainer may overwrite this file, so it must not displace a snapshot.
            ranking.add(file, value, keep, is_late=is_late)
            self._rankings.record(ranking, has_new_best=ranking.summary() != best_before)
            recorder.sync()
            if recorder.closed:
                return  # The record is left out, so the journal still needs the older snapshots.
            kept = {each.token for each in ranking.slots().values()}
        older = [each for each in (*before.values(), file) if each.token not in kept]
        if thread := snapshots.discard(older, file, self._run_dir):
            self._discards.append(thread)
        recorder.settle(wait=False)

    def wait_for_discards(self) -> None:
        threads, self._discards = self._discards, []
        for thread in threads:
            thread.join()

    def _claim_score(self, metric: str, ranking: str) -> bool:
        """A logged value scores one checkpoint per criterion. Those saved between validations have no score."""
        latest = self._timeline.latest
        marker, used_by = self._used_scores.get(metric, (None, set[str]()))
        if latest[metric] is not marker:
            # The value is replaced by an equal float of our own. Logging the metric again overwrites that
            # object, which `is` detects here at no cost to the logging calls.
            marker = latest[metric] = float(repr(latest[metric]))
            used_by = set()
            self._used_scores[metric] = marker, used_by
        is_new = ranking not in used_by
        used_by.add(ranking)
        return is_new

    def _store(
        self,
        path: StrPath,
        name: str | None,
        type: str,
        step: int,
        metadata: dict[str, Any],
        aliases: Sequence[str] = (),
        copy: bool = True,
    ) -> StoredFile | None:
        recorder = self._recorder
        recorder.restore_folder()
        folder = None if recorder.closed else recorder.folder
        store = partial(
            snapshots.store, path, folder, name=name, type=type, step=step, aliases=aliases, metadata=metadata
        )
        try:
            try:
                file = store(copy=copy, earlier=self._newest_by_size)
            except OSError as error:
                if not _is_out_of_room(error):
                    raise
                file = store(copy=False)
                file = msgspec.structs.replace(file, modified=files.modified(file.path_in(self._run_dir)))
                self._warn(
                    f"{file.filename} is not copied ({describe(error)}). Until there is room, files are logged "
                    "by reference: one that changes before a tracker has it is left out.",
                    key="no room",
                )
        except (OSError, TypeError, ValueError) as error:
            # Other ranks get no warning, since often only rank 0 saves the file.
            if recorder.folder:
                self._warn(f"{text_of(path)[:200]} is not logged ({describe(error)}).")
            return None
        if not file.original:
            recorder.note_snapshot()
            if file.size >= files.SHARED_FROM_BYTES:
                self._newest_by_size[file.size] = file.path_in(self._run_dir)
        return file


def _is_out_of_room(error: OSError) -> bool:
    return isinstance(error, NoRoom) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
