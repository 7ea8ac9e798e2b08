"""One way in which a tracker differs from the journal, or cannot be checked against it."""

from __future__ import annotations

from typing import Literal, NamedTuple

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
"""A tracker that cannot tell about these still matches."""
ELSEWHERE = "may come from an attempt whose journal is on another machine"


class Finding(NamedTuple):
    kind: Literal["missing", "extra", "different", "unchecked"]
    part: Part
    name: str | None
    """None: the whole part."""
    detail: str
