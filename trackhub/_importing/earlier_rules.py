"""Recognising a run that an earlier trackhub imported, whose rules gave it another key, other names or other steps."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from trackhub._importing.draft import Draft
from trackhub._importing.imported import ImportedRun
from trackhub._importing.names import run_id
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind, Record
from trackhub._values.params import text_of

RULES = "imported_rules"
"""The key in an attempt's environment that marks today's rules. Journals of the first rules lack it."""


def imported_earlier(root: Path, draft: Draft) -> tuple[RunFolder, ImportedRun] | None:
    """Return the journal in which an earlier release stored this run's points, or None to apply today's rules."""
    run, part = draft.run, text_of(draft.run.part)
    own = list(_journals(root, run.key))
    others = [each for key in set(run.former_keys) - {run.key} for each in _journals(root, key)]
    if not all(map(_is_earlier, own[:1])):
        return None
    folders = [each for each in own + sorted(others, key=lambda each: each.path) if _is_earlier(each)]
    if not folders or (own and not others and _agrees(ImportedRun(own[0], part), draft)):
        return None
    found = {folder.path: _shared_points(folder, draft) for folder in folders}
    folder = max(folders, key=lambda each: found[each.path].total())
    imported = ImportedRun(folder, part)
    is_same = found[folder.path] if draft.scalars else imported.status and not imported.points
    if not is_same:
        return None
    imported.points, imported.restarts = Counter(), 0
    for points in found.values():
        imported.points |= points
    imported.status = imported.status or "finished"
    imported.has_all = imported.points.total() >= draft.scalars
    return folder, imported


def _agrees(imported: ImportedRun, draft: Draft) -> bool:
    """Whether the series agree. One name must be shared, or a journal of renamed series would match anything."""
    names = (name for record in draft.records() if record.kind is Kind.LOG for name in record.body)
    return any(name in imported.points for name in names) and imported.agrees_with(draft.records)


def _journals(root: Path, key: str) -> Iterator[RunFolder]:
    folders = (RunFolder(root / run_id(key, ordinal)) for ordinal in itertools.count())
    return itertools.takewhile(RunFolder.segments, folders)


def _is_earlier(folder: RunFolder) -> bool:
    folder.refuse_links()
    identity = folder.identity(min(folder.segments()))
    return identity is not None and RULES not in identity.environment


def _shared_points(folder: RunFolder, draft: Draft) -> Counter[str]:
    """Count, for each of the draft's series, the points that the journal has too."""
    # The first rules read fewer forms of dates.
    has_times = draft.run.has_times and "imported_times" not in folder.newest()[1].environment
    records = (each for sizes in folder.segments().values() for each in folder.records(sizes, lambda _: None))
    stored: Counter[int] = Counter()
    lengths: Counter[str] = Counter()
    for name, digest in _point_hashes(records, has_times, prefix=f"{draft.run.name} - "):
        stored[digest] += 1
        lengths[name] += 1
    shared: Counter[str] = Counter()
    for name, digest in _point_hashes(draft.records(), has_times):
        if stored[digest]:
            stored[digest] -= 1
            shared[name] += 1
        elif not has_times and shared[name] < lengths[name]:
            return Counter()  # Two trainings with one seed begin alike, so the whole series must agree.
    return shared


def _point_hashes(records: Iterable[Record], has_times: bool, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each point's name, and a hash that is the same under all rules. Values are hashed as text, for NaN."""
    for record in records:
        for name, value in record.body.items() if record.kind is Kind.LOG else ():
            # The first rules imported a W&B chart's export as one run, with series such as "red - loss".
            name = name.removeprefix(prefix)
            yield name, hash((record.time if has_times else name, repr(float(value))))
