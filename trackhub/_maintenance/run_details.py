"""Comparing the optional parts of a run with a tracker's: the traceback, console, packages, axes, tables and edits."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackhub._base.files import digest
from trackhub._journal.console import console_of
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind
from trackhub._journal.tables import GrowingTable
from trackhub._maintenance.findings import Finding, Part
from trackhub._reading.outline import GROWING_TABLE, Outline
from trackhub._workers.questions import Answer

_LINES_COMPARED = 20
# A tracker may cut a line that is longer.
_COLUMNS_COMPARED = 200


class RunDetails:
    """A tracker need not store any of these parts, so one that it does not report is not compared."""

    def __init__(self, folder: RunFolder, outline: Outline) -> None:
        provenance = outline.provenance(folder)
        parts: dict[Part, Any] = {
            "error": outline.error,
            "console": console_of(folder, outline.attempt, sent_only=True).strip(),
            "packages": provenance and provenance.packages,
            "axes": outline.so_far.axes,
            # During a run, trackers get a growing table whole only now and then.
            "tables": outline.status != "running" and _table_digests(folder, outline),
            "inputs": [(each.name, each.digest) for each in outline.inputs],
        }
        self.logged = {part: value for part, value in parts.items() if value}
        # Until the run is edited, a tracker may take its name and tags from its own environment variables.
        if Kind.EDIT in outline.kinds:
            identity = outline.identity
            self.logged |= {"name": identity.name, "tags": identity.tags, "note": outline.note or ""}

    def compare(self, answer: Answer) -> Iterator[Finding]:
        for part, logged in self.logged.items():
            if (held := answer.part(part)) is None:
                continue
            if logged and not held:
                yield Finding("missing", part, None, "the tracker has none")
            elif detail := _difference(part, logged, held):
                yield Finding("different", part, None, detail)


def _table_digests(folder: RunFolder, outline: Outline) -> dict[str, str]:
    digests = {}
    for name in {each.name for each in outline.media if each.kind == GROWING_TABLE}:
        with tempfile.TemporaryDirectory() as scratch:
            path = GrowingTable(folder, name).write(Path(scratch))
            digests[path.name] = digest(path)
    return digests


def _difference(part: Part, logged: Any, held: Any) -> str | None:
    if part in ("error", "console"):
        # Compare only the last lines. A tracker can have more than the journal keeps, also from other machines.
        lines = [line.strip()[:_COLUMNS_COMPARED] for line in logged.splitlines() if line.strip()]
        lacking = [line for line in lines[-_LINES_COMPARED:] if line not in held]
        return f"it lacks the line {lacking[-1]!r:.80}" if lacking else None
    if part in ("axes", "tables"):
        differing = [key for key in logged if held.get(key) != logged[key]]
        return f"{differing[0]!r} is not as in the journal" if differing else None
    if part == "inputs":
        # A tracker can have more: those of another machine's attempts, or of the user's own calls to its SDK.
        absent = [
            f"{name!r} with the digest {digest}" for name, digest in logged if (name, digest) not in held
        ]
        return f"it lacks {absent[0]}" if absent else None
    if part in ("tags", "packages"):
        if lacking := sorted(set(logged) - set(held)):
            return f"it lacks {lacking[0]!r}" + (f" and {len(lacking) - 1} more" if lacking[1:] else "")
        surplus = sorted(set(held) - set(logged))
        return f"it also has {surplus[0]!r}" if surplus else None
    return None if held.strip() == logged.strip() else f"{held!r:.60}, and the journal has {logged!r:.60}"
