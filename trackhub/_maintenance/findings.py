"""One way in which a tracker differs from the journal, or cannot be checked against it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from trackhub._values.codec import KIND_NAMES

Part = Literal[
    "run", "series", "params", "summary", "media", "status", "artifacts", "versions",
    "name", "tags", "note", "error", "console", "packages", "axes", "tables", "inputs",
]  # fmt: skip
"""Apart from "run", each is a field of `ReadBack`."""

PARTS: tuple[Part, ...] = ("series", "params", "summary", "media", "status", "artifacts", "versions")
OPTIONAL_PARTS: tuple[Part, ...] = (
    "name",
    "tags",
    "note",
    "error",
    "console",
    "packages",
    "axes",
    "tables",
    "inputs",
)
"""A tracker whose `ReadBack` leaves these None still matches."""
ELSEWHERE = "may come from an attempt whose journal is on another machine"


_KINDS_IN: dict[Part, frozenset[str]] = {
    "series": frozenset({"scalars"}),
    "params": frozenset({"params"}),
    "summary": frozenset({"summary"}),
    "media": KIND_NAMES,
    "status": frozenset({"status"}),
    "artifacts": frozenset({"artifacts"}),
    "versions": frozenset({"artifacts"}),
}
KINDS: frozenset[str] = frozenset().union(*_KINDS_IN.values())
"""What `ReadBack.kinds` can name."""


def is_stored(part: Part, kinds: frozenset[str] | None) -> bool:
    """Whether a tracker that declares these kinds stores anything of this part."""
    return kinds is None or part not in _KINDS_IN or bool(kinds & _KINDS_IN[part])


class Finding(NamedTuple):
    kind: Literal["missing", "extra", "different", "unchecked"]
    part: Part
    name: str | None
    """The series, key or file, or None if the finding is about the whole part."""
    detail: str
