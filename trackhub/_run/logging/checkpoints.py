"""Deciding which checkpoints are kept: the best few by each criterion, and the last."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from trackhub._contract.names import safe_name
from trackhub._journal.records import Record
from trackhub._journal.snapshots import StoredFile
from trackhub._values.scalars import number

Mode = Literal["min", "max"]


class Ranked(msgspec.Struct, frozen=True):
    score: float
    step: int
    file: StoredFile | None = None
    """None after a resume without the old journal: the trackers have the file, and this machine has not."""


class Ranking(msgspec.Struct, kw_only=True):
    name: str
    metric: str | None = None
    mode: Mode | None = None
    label: str = ""
    """The criterion's name in the summary's keys, as in `best/<label>`."""
    top: list[Ranked] = []
    last: StoredFile | None = None

    def add(self, file: StoredFile, score: float | None, keep: int, *, is_late: bool) -> None:
        """Add a checkpoint. With `is_late`, it was saved at an earlier step, and so may not be the last."""
        if not (is_late and self.last and self.last.step > file.step):
            self.last = file
        if score is not None:
            self.admit(Ranked(score, file.step, file), keep)

    def admit(self, entry: Ranked, keep: int) -> None:
        if not math.isnan(entry.score):
            # The sort is stable, so the earlier of two equal scores wins.
            ranked = sorted(
                [*self.top, entry], key=lambda each: each.score * (1 if self.mode == "min" else -1)
            )
            self.top = ranked[:keep]

    def slots(self) -> dict[str, StoredFile]:
        files = {f"top-{rank}" if rank > 1 else "best": each.file for rank, each in enumerate(self.top, 1)}
        return {slot: file for slot, file in (files | {"last": self.last}).items() if file}

    def summary(self) -> dict[str, float]:
        if not self.top:
            return {}
        return {f"best/{self.label}": self.top[0].score, f"best_step/{self.label}": self.top[0].step}

    def as_record(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self), slots=msgspec.to_builtins(self.slots()))


class TakenBack(msgspec.Struct):
    """What a rewind does to the checkpoints."""

    rankings: list[Ranking] = []
    """The rankings that have changed."""
    slots: list[tuple[str, str]] = []
    """Each slot that has lost its checkpoint, with the name of its ranking."""
    summary: list[str] = []
    """The keys that are left without a value."""
    files: list[StoredFile] = []


class Checkpoints(msgspec.Struct):
    rankings: dict[str, Ranking] = {}
    resumed_scores: dict[str, float] = {}
    """The last values in the `state_dict()` that this attempt resumed from. A script saves its state before
    it logs that checkpoint, so without the old journal this is all that is known of that checkpoint's score."""
    resumed_step: int = 0
    changed: dict[str, float] = {}
    """When each ranking last changed. If two processes have different rankings, the later one wins."""

    def follow(self, record: Record) -> None:
        with contextlib.suppress(msgspec.ValidationError):
            ranking = msgspec.convert(record.body, Ranking)
            self.rankings[ranking.name], self.changed[ranking.name] = ranking, record.time

    def ranking(self, name: str | None, metric: str | None, mode: Mode | None, keep: int) -> Ranking:
        """Find or begin the ranking of a criterion."""
        chosen = name or _default_name(metric, mode)
        if chosen not in self.rankings:
            label = metric or name or "score"
            taken = {ranking.label for ranking in self.rankings.values()}
            self.rankings[chosen] = Ranking(
                name=chosen, metric=metric, mode=mode, label=chosen if label in taken else label
            )
        ranking = self.rankings[chosen]
        if (ranking.metric, ranking.mode) != (metric, mode):
            raise ValueError(
                f"The checkpoint name {chosen!r} is in use for metric={ranking.metric!r}, "
                f"mode={ranking.mode!r}. Give each criterion its own name."
            )
        if metric and metric in self.resumed_scores:
            score = self.resumed_scores[metric]
            if not ranking.last and all(each.score != score for each in ranking.top):
                ranking.admit(Ranked(score, self.resumed_step), keep)
        return ranking

    def take_back(self, step: int) -> TakenBack:
        """Drop the checkpoints after `step`. The best is then the best of those that are still kept."""
        gone = TakenBack()
        for ranking in self.rankings.values():
            slots, summary, top = ranking.slots(), ranking.summary(), ranking.top
            ranking.top = [each for each in top if each.step <= step]
            if ranking.last and ranking.last.step > step:
                ranking.last = None
            if (left := ranking.slots()) != slots or ranking.top != top:
                gone.rankings.append(ranking)
                gone.slots += [(slot, ranking.name) for slot in slots if left.get(slot) != slots[slot]]
                gone.summary += [key for key in summary if key not in ranking.summary()]
                gone.files += [file for file in slots.values() if file.step > step]
        return gone


def _default_name(metric: str | None, mode: Mode | None) -> str:
    if metric is None:
        return f"checkpoint-{mode}" if mode else "checkpoint"
    # Metrics that differ in more than their slashes get a hash, so that their names differ too.
    words = safe_name(metric, lambda name: re.sub(r"[^A-Za-z0-9_/]+", "_", name), max_bytes=80)
    return f"checkpoint-{words.replace('/', '-')}-{mode}"


def score_of(
    metric: str | None, mode: str | None, score: Any, keep: int, latest: Mapping[str, float]
) -> float | None:
    """Check `log_checkpoint()`'s arguments. A mistake raises, since it would keep the wrong weights for days."""
    if not isinstance(keep, int) or keep < 1:
        raise ValueError(f"keep= must be 1 or more; got {keep!r}.")
    if metric is None and score is None:
        if mode is not None or keep > 1:
            raise ValueError("mode= and keep= need a metric= or a score= to rank by.")
        return None
    if mode not in ("min", "max"):
        raise ValueError(f'Say which is better, with mode="min" or mode="max"; got mode={mode!r}.')
    if score is not None:
        return float(number(score))
    if metric is None or metric not in latest:
        raise ValueError(
            f"The metric {metric!r} has not been logged. Log it before the checkpoint, pass score=, or "
            f"choose from: {', '.join(sorted(latest)[:100]) or 'nothing, so far'}."
        )
    return float(latest[metric])
