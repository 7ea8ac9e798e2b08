"""Comparing what a tracker holds with what the journal says."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

from trackhub._base.files import digest
from trackhub._base.messages import describe
from trackhub._contract.names import flatten
from trackhub._journal.folder import RunFolder
from trackhub._journal.freed import freed
from trackhub._journal.records import Kind
from trackhub._journal.snapshots import StoredFile
from trackhub._maintenance.findings import ELSEWHERE, OPTIONAL_PARTS, PARTS, Finding, Part, is_stored
from trackhub._maintenance.points import Column, at_steps, compare_points, same_number
from trackhub._maintenance.run_details import RunDetails
from trackhub._reading.outline import LoggedFile, Outline, label
from trackhub._workers.questions import Answer

_RichValues = Counter[tuple[str, int, str]]
"""How often each (name, step, kind) was logged."""


class Expected:
    """What a tracker should hold once everything in `outline` has been delivered."""

    def __init__(self, folder: RunFolder, outline: Outline) -> None:
        self.outline = outline
        self.newest_files = {logged.key: logged for logged in outline.files.values()}
        self.older_files = [
            each for each in outline.files.values() if self.newest_files[each.key] is not each
        ]
        self.digests = freed(folder)
        """The digest of each snapshot by its token: the freed ones, and those that `digest_of()` has read."""
        self._folder = folder
        self._freed = set(self.digests)

    def digest_of(self, file: StoredFile) -> str:
        """Raises `OSError`, with the reason, if the bytes that were logged are gone or have changed."""
        if known := self.digests.get(file.token):
            return known
        path = file.path_in(self._folder.path)
        if file.original and file.fingerprint != self._folder.fingerprint():
            raise OSError("it was logged by reference, so it did not move with the run")
        if not path.exists():
            raise OSError("its snapshot was cleaned" if file.token in self._freed else f"{path} is gone")
        is_newer = path.stat().st_mtime > file.time if file.original else file.may_be_edited(self._folder)
        if is_newer or file.has_changed(path):
            raise OSError(f"{path} has changed since it was logged")
        known = self.digests[file.token] = digest(path)
        return known

    def compare(self, held: Answer) -> Iterator[Finding]:
        """Yield each difference in the kinds of data that the tracker stores."""
        return (each for each in self._compare(held) if is_stored(each.part, held.kinds))

    def _compare(self, held: Answer) -> Iterator[Finding]:
        for part in PARTS:
            if getattr(held, part) is None and self.count(part, held.kinds):
                yield Finding("unchecked", part, None, "the tracker cannot tell")
        if held.series is not None:
            yield from self._compare_series(held.series, held.limits)
        if held.params is not None:
            yield from self._compare_params(held.params)
        if held.summary is not None:
            yield from self._compare_summary(held.summary, held.limits)
        if held.media is not None:
            yield from self._compare_media(held.media, held.limits, held.kinds)
        if held.versions is not None:
            yield from self._compare_versions(held.versions, held.limits)
        status = self.outline.status
        as_stored = "failed" if status == "killed" and "no-killed" in held.limits else status
        if held.status not in (None, status, as_stored):
            yield Finding("different", "status", None, f"{held.status}, and the journal has {status}")
        yield from self._details.compare(held)
        if held.artifacts is not None:
            newest = {(name, slot): each for name, slot, each in held.artifacts}
            yield from self._compare_files(newest, held.versions or {})

    def count(self, part: Part, kinds: frozenset[str] | None = None) -> int:
        """How much of a part the journal has. With `kinds`, only rich values of those kinds count."""
        if part in OPTIONAL_PARTS:
            return int(part in self._details.logged)
        counts: dict[Part, Callable[[], int]] = {
            "series": lambda: sum(sketch.count for sketch in self.outline.sketches.values()),
            "params": lambda: len(flatten(self.outline.so_far.params)),
            "summary": lambda: len(self.outline.so_far.summary),
            "media": lambda: _of_kinds(self._media[0], kinds).total(),
            "artifacts": lambda: len(self.newest_files),
            "versions": lambda: len(self.older_files),
        }
        return counts[part]() if part in counts else 1

    @cached_property
    def _details(self) -> RunDetails:
        return RunDetails(self._folder, self.outline)

    @cached_property
    def _media(self) -> tuple[_RichValues, _RichValues]:
        """The rich values that count, and those that a rewind has put out of date."""
        current: _RichValues = Counter()
        out_of_date: _RichValues = Counter()
        for sizes in self.outline.segments.values() if Kind.MEDIA in self.outline.kinds else ():
            for record in self._folder.records(sizes, lambda _: None):
                if record.kind is Kind.MEDIA:
                    value = record.body.get("value")
                    kind = str(value.get("kind")) if isinstance(value, dict) else "unknown"
                    current[str(record.body.get("name")), record.step, kind] += 1
                elif record.kind is Kind.REWIND:
                    for key in [key for key in current if key[1] > record.step]:
                        out_of_date[key] += current.pop(key)
        return current, out_of_date

    @cached_property
    def _columns(self) -> dict[tuple[str, bool], Column]:
        columns: dict[tuple[str, bool], Column] = defaultdict(Column)
        for chunk in self.outline.scalars(self._folder):
            columns[chunk.name, chunk.out_of_date].steps.extend(chunk.steps)
            columns[chunk.name, chunk.out_of_date].values.extend(chunk.values)
        return columns

    def _compare_series(
        self, held: Mapping[str, tuple[bytes, bytes]], limits: frozenset[str]
    ) -> Iterator[Finding]:
        for name in sorted(self.outline.sketches.keys() | held.keys()):
            logged, out_of_date = self._columns[name, False], self._columns[name, True]
            stored = Column(*held.get(name, ()))
            yield from compare_points(
                name, logged, out_of_date, stored, limits, self._last_step_from_elsewhere(limits)
            )

    def _last_step_from_elsewhere(self, limits: frozenset[str]) -> float:
        """Return the step up to which the tracker may hold what another machine has logged, or -1."""
        if self.outline.elsewhere_until is None:
            return -1
        return math.inf if "no-rewind" in limits else self.outline.elsewhere_until

    def _compare_summary(self, held: Mapping[str, Any], limits: frozenset[str]) -> Iterator[Finding]:
        for key, value in self.outline.so_far.summary.items():
            if key not in held:
                yield Finding("missing", "summary", key, f"the journal has {_brief(value)}")
                continue
            are_numbers = isinstance(value, (int, float)) and isinstance(held[key], (int, float))
            if not (same_number(value, held[key], limits) if are_numbers else str(value) == str(held[key])):
                yield Finding(
                    "different", "summary", key, f"{_brief(held[key])}, and the journal has {_brief(value)}"
                )

    def _compare_media(
        self, held: Sequence[tuple[str, int]], limits: frozenset[str], kinds: frozenset[str] | None
    ) -> Iterator[Finding]:
        logged, out_of_date = (_of_kinds(each, None) for each in self._media)
        found = Counter(held)
        surplus = found - (logged + out_of_date if "no-rewind" in limits else logged)
        foreign = Counter(
            {key: count for key, count in surplus.items() if key[1] <= self._last_step_from_elsewhere(limits)}
        )
        for name, steps in _steps_by_name(_of_kinds(self._media[0], kinds) - found):
            yield Finding("missing", "media", name, steps)
        for name, steps in _steps_by_name(surplus - foreign):
            yield Finding("extra", "media", name, steps)
        for name, steps in _steps_by_name(foreign):
            yield Finding("unchecked", "media", name, f"{steps}, {ELSEWHERE}")

    def _compare_versions(
        self, held: Mapping[str, Sequence[str | None]], limits: frozenset[str]
    ) -> Iterator[Finding]:
        # An alias belongs to the last version that came with it.
        holders = {
            (each.file.name, alias): each
            for each in self.outline.files.values()
            for alias in each.file.aliases
        }
        for logged in self.older_files:
            file = logged.file
            is_dropped = ("no-old-models" if file.type == "model" else "no-old-files") in limits
            if is_dropped and not any(holders[file.name, alias] is logged for alias in file.aliases):
                continue
            name, digests = f"{file.name} from step {file.step}", held.get(file.name, ())
            try:
                if self.digest_of(file) in digests:
                    continue
            except OSError as error:
                yield Finding("unchecked", "versions", name, describe(error).removeprefix("OSError: "))
                continue
            if None in digests:
                yield Finding("unchecked", "versions", name, "the tracker's versions cannot all be read")
            else:
                yield Finding("missing", "versions", name, "the tracker lacks it")

    def _compare_params(self, held: Mapping[str, Any]) -> Iterator[Finding]:
        logged = flatten(self.outline.so_far.params)
        for key, value in logged.items():
            if key not in held:
                yield Finding("missing", "params", key, f"the journal has {_brief(value)}")
            elif held[key] != value and str(held[key]) != str(value):
                detail = f"{_brief(held[key])}, and the journal has {_brief(value)}"
                yield Finding("different", "params", key, detail)
        for key in sorted(held.keys() - logged.keys() - self.outline.param_keys):
            yield self._surplus("params", key, _brief(held[key]))

    def _compare_files(
        self, held: Mapping[tuple[str, str | None], str | None], versions: Mapping[str, Sequence[str | None]]
    ) -> Iterator[Finding]:
        for key, logged in self.newest_files.items():
            if key not in held and not key[1] and self._is_among(logged.file, versions.get(key[0], ())):
                yield Finding(
                    "different", "artifacts", logged.label, "it is there, but not marked as the newest"
                )
            elif key not in held:
                cleaned = ", and its snapshot was cleaned" if logged.file.token in self._freed else ""
                yield Finding("missing", "artifacts", logged.label, f"the tracker lacks it{cleaned}")
            elif finding := self._compare_file(logged, held[key]):
                yield finding
        for key in sorted(held.keys() - self.newest_files.keys() - self.outline.emptied_slots, key=label):
            yield self._surplus("artifacts", label(key), "it")

    def _is_among(self, file: StoredFile, digests: Sequence[str | None]) -> bool:
        with contextlib.suppress(OSError):
            return bool(digests) and self.digest_of(file) in digests
        return False

    def _compare_file(self, logged: LoggedFile, held: str | None) -> Finding | None:
        if held is None:
            return Finding(
                "unchecked", "artifacts", logged.label, "it is there, but its bytes cannot be read"
            )
        try:
            own = self.digest_of(logged.file)
        except OSError as error:
            return Finding("unchecked", "artifacts", logged.label, describe(error).removeprefix("OSError: "))
        detail = f"its digest is {held[:12]}, and the logged file's {own[:12]}"
        return None if own == held else Finding("different", "artifacts", logged.label, detail)

    def _surplus(self, part: Part, name: str, what: str) -> Finding:
        if self.outline.elsewhere_until is None:
            return Finding("extra", part, name, f"{what} was never logged")
        return Finding("unchecked", part, name, f"{what} {ELSEWHERE}")


def _of_kinds(values: _RichValues, kinds: frozenset[str] | None) -> Counter[tuple[str, int]]:
    return Counter((name, step) for name, step, kind in values.elements() if kinds is None or kind in kinds)


def _steps_by_name(values: Counter[tuple[str, int]]) -> Iterator[tuple[str, str]]:
    for name, group in groupby(sorted(values.elements()), key=itemgetter(0)):
        yield name, at_steps([step for _, step in group], "value")


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:40]}... ({len(str(value)):,} characters)"
