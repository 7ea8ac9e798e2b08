"""What a journal already holds of a found run. This is read from the journal, so it is right even after a kill."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from trackhub._base.secrets import MASK
from trackhub._base.yaml_files import TEXT_IN_1_2
from trackhub._contract.data import Input, Status
from trackhub._contract.names import flatten
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind, Record
from trackhub._journal.replay import RunSoFar

PART = "imported_part"
"""The key in an attempt's environment that names the piece of the run that it came from."""
STAMP = "imported"
"""The key in an artifact's record by which its content is recognised."""

OUTPUT = "imported_output"
"""The key in an `END` record that says how many bytes of the console have been imported."""

Tally = dict[str, tuple[int, int]]
"""For each series, how many points it has, and a hash of them."""


class ImportedRun:
    def __init__(self, folder: RunFolder, part: str) -> None:
        self.so_far = RunSoFar()
        self.media: Counter[str] = Counter()
        self.alerts: Counter[str] = Counter()
        self.files: set[tuple[str, str]] = set()
        self.inputs: set[Input | None] = set()
        self.restarts = self.output = 0
        self.has_provenance = False
        self.has_all = False
        """The journal is known to have the whole run, though in a form that cannot be compared any further."""
        self.status: Status | None = None
        self._folder = folder
        self._attempts = [
            sizes
            for number, sizes in folder.segments().items()
            if (identity := folder.identity(number)) and identity.environment.get(PART) == (part or None)
        ]
        self._series = _tally(self._noted())
        self.points = Counter({name: count for name, (count, _) in self._series.items()})

    def agrees_with(self, records: Callable[[], Iterable[Record]]) -> bool:
        """Whether the journal and `records` agree on each series, up to the length of the shorter one."""
        if not self._series:
            return True
        theirs, ours = _tally(records(), self.points), self._series
        if any(theirs[name] != ours[name] for name in theirs):
            # The source may be an older copy, which ends sooner.
            ours = _tally(self._records(), {name: count for name, (count, _) in theirs.items()})
        return all(theirs[name] == ours[name] for name in theirs)

    def contradicts(self, params: Mapping[str, Any]) -> bool:
        """Whether any param has one value in the journal and another in `params`."""
        ours = flatten(self.so_far.params)
        return any(_differ(ours[key], value) for key, value in flatten(params).items() if key in ours)

    def _records(self) -> Iterator[Record]:
        for sizes in self._attempts:
            yield from self._folder.records(sizes, lambda _: None)

    def _noted(self) -> Iterator[Record]:
        for record in self._records():
            kind, body = record.kind, record.body
            if kind is Kind.LOG:
                yield record
            elif kind is Kind.MEDIA:
                self.media[body["name"]] += 1
            elif kind is Kind.ARTIFACT:
                self.files.add((body["name"], body.get(STAMP, "")))
            elif kind is Kind.INPUT:
                self.inputs.add(record.parsed(Input))
            elif kind is Kind.ALERT:
                self.alerts[body["text"]] += 1
            elif kind is Kind.REWIND:
                self.restarts += 1
            elif kind is Kind.END:
                self.status, self.output = record.status, body.get(OUTPUT, self.output)
            elif kind is Kind.PROVENANCE:
                self.has_provenance = True
            else:
                self.so_far.follow(record)


def _differ(old: Any, new: Any) -> bool:
    """Compare two params. Masked values match anything, as does a word such as `no` that was once read as False."""
    was_misread = isinstance(old, int | float) and isinstance(new, str) and TEXT_IN_1_2.fullmatch(new)
    return str(old) != str(new) and MASK not in f"{old}{new}" and not was_misread


def _tally(records: Iterable[Record], limits: Mapping[str, int] | None = None) -> Tally:
    """Count and hash each series' points. Times are left out, since a file's time changes when it is copied."""
    tally: Tally = {}
    for record in records:
        if record.kind is Kind.LOG:
            for name, value in record.body.items():
                count, digest = tally.get(name, (0, 0))
                if count < (sys.maxsize if limits is None else limits.get(name, 0)):
                    # Hash NaN and -1 as text: in Python each NaN has a different hash, and -1 has the hash of -2.
                    same = value if value == value and value != -1 else str(float(value))
                    tally[name] = count + 1, hash((digest, record.step, same))
    return tally


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of the nested dict `new` that `old` lacks, or has with another value."""
    differences = {}
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := changed(old[key], value):
                differences[key] = inner
        elif key not in old or repr(old[key]) != repr(value):
            differences[key] = value
    return differences
