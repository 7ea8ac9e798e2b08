"""Runs as `trackhub runs` and `trackhub show` present them."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import describe, suggest
from trackhub._base.secrets import mask_location
from trackhub._contract.names import flatten
from trackhub._delivery.cursor import stored_state
from trackhub._delivery.state import DeliveryState
from trackhub._journal.folder import RunFolder
from trackhub._journal.silence import silence_of
from trackhub._reading.lookup import runs_in
from trackhub._reading.outline import Outline, outline_of
from trackhub._setup.targets import saved_targets

_T = TypeVar("_T")


class ListedRun(msgspec.Struct, dict=True):
    folder: RunFolder
    outline: Outline
    trackers: dict[str, DeliveryState]

    @classmethod
    def of(cls, folder: RunFolder, announce: Callable[[str], None]) -> ListedRun:
        outline = outline_of(folder, announce=announce)
        trackers = {}
        for target in saved_targets(folder, outline.damage.append):
            state = stored_state(folder, target)
            trackers[target.name] = msgspec.structs.replace(
                state, link=state.link and mask_location(state.link)
            )
        return cls(folder, outline, trackers)

    @cached_property
    def params(self) -> dict[str, Any]:
        return flatten(self.outline.so_far.params)

    @cached_property
    def silence(self) -> float | None:
        """For how many seconds a live run has logged nothing."""
        return silence_of(self.folder, self.outline.attempt) if self.outline.status == "running" else None

    def value(self, metric: str) -> float | str | None:
        """A summary value, a series' last value, or with "min:" or "max:" in front its lowest or highest."""
        summary, sketches = self.outline.so_far.summary, self.outline.sketches
        if metric in summary:
            value = summary[metric]
            return value if isinstance(value, (int, float)) else str(value)
        if metric in sketches:
            return sketches[metric].last[1]
        extreme, _, name = metric.partition(":")
        if extreme not in ("min", "max"):
            return None
        if name not in sketches:
            return self.value(name)
        point = sketches[name].lowest if extreme == "min" else sketches[name].highest
        return point[1] if point else math.nan

    def as_json(self) -> dict[str, Any]:
        outline, identity = self.outline, self.outline.identity
        return {
            "id": identity.id,
            "name": identity.name,
            "status": outline.status,
            "error": outline.error,
            "project": identity.project,
            "group": identity.group,
            "tags": identity.tags,
            "note": outline.note,
            "parent": identity.parent and identity.parent.id,
            "forked_from": outline.forked_from,
            "created": identity.created,
            "updated": outline.last_time,
            "silent_for": self.silence,
            "step": outline.step,
            "dir": str(self.folder.path),
            "params": outline.so_far.params,
            "summary": outline.so_far.summary,
            "series": {
                name: {
                    "count": sketch.count,
                    "last": sketch.last[1],
                    "min": sketch.lowest and sketch.lowest[1],
                    "max": sketch.highest and sketch.highest[1],
                }
                for name, sketch in outline.sketches.items()
            },
            "trackers": {
                name: {
                    key: getattr(state, key)
                    for key in ("state", "pending_bytes", "pending_uploads", "rejected", "link")
                }
                for name, state in self.trackers.items()
            },
            "lost": {"records": outline.loss.records, "files": outline.loss.files},
            "problems": outline.problems,
        }


def listed_in(
    root: Path, project: str | None, group: str | None, tags: Iterable[str], announce: Callable[[str], None]
) -> tuple[list[ListedRun], dict[Path, str]]:
    """The runs that were asked for, newest first, and what is wrong with each folder that cannot be read."""
    listed, unreadable, required = [], {}, set(tags)
    for folder in runs_in(root):
        try:
            if is_among(folder, project, group, required):
                listed.append(ListedRun.of(folder, announce))
        except (SetupError, OSError) as error:
            unreadable[folder.path] = describe(error)
    listed.sort(key=lambda run: run.outline.identity.created, reverse=True)
    return listed, unreadable


def is_among(folder: RunFolder, project: str | None, group: str | None, tags: Iterable[str]) -> bool:
    identity = folder.newest()[1]
    is_wanted = project in (None, identity.project) and group in (None, identity.group)
    return is_wanted and set(tags) <= set(identity.tags)


def metric_names(runs: Sequence[ListedRun]) -> set[str]:
    return {name for run in runs for name in (*run.outline.so_far.summary, *run.outline.sketches)}


def check_metric(metric: str, runs: Sequence[ListedRun]) -> None:
    if runs and all(run.value(metric) is None for run in runs):
        raise SetupError(f"None of these runs has a metric {metric!r}. {suggest(metric, metric_names(runs))}")


def as_number(value: object) -> float | None:
    """Text can be a number too, since some trackers, and so the runs imported from them, have only text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value)
        with contextlib.suppress(ValueError):
            return float(value)
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def sorted_by(name: str, rows: Iterable[_T], value_of: Callable[[_T], object], *, reverse: bool) -> list[_T]:
    """Sort lowest first, or highest first for a name with "max:". Rows without a number come last either way."""
    sign = -1 if name.startswith("max:") != reverse else 1

    def key(row: _T) -> tuple[bool, float]:
        value = as_number(value_of(row))
        return (True, 0) if value is None or value != value else (False, sign * value)

    return sorted(rows, key=key)


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Only `*` is special, since brackets and question marks occur in names."""
    if pattern in names:
        return [pattern]
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    return [name for name in names if expression.fullmatch(name)]


def chosen(patterns: Iterable[str], names: Sequence[str], lack: str) -> list[str]:
    """Return the names that the patterns match. If one matches nothing, raise an error that begins with `lack`."""
    found = []
    for pattern in patterns:
        if not (matches := _matching(pattern, names)):
            raise SetupError(f"{lack} {pattern!r}. {suggest(pattern, names)}")
        found += matches
    return list(dict.fromkeys(found))
