"""Where an artifact's version lies. The ledger of files points at each name's newest, and a tag at each alias.

A checkpoint's slot counts as an alias.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from trackhub.plugin import Artifact, rank_version
from trackhub_mlflow._format import names, tags


class Pointer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: str
    name: str
    slot: str | None = None
    is_folder: bool = False
    is_empty: bool = False
    is_pristine: bool = False
    """An MLflow model that was logged without any of the files that loading it leaves in its folder."""
    renamed_inside: bool = False
    step: int
    logged: list[int | float]
    """`Artifact.order`. In format 1 the second number is the time at which it was logged, and so a float."""
    metadata: Mapping[str, Any] = {}
    """Only a checkpoint has it here, if it fits the tag, since checkpoints are registered when the attempt ends."""

    @property
    def parent(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def folder(self) -> str:
        return self.path if self.is_folder else self.parent

    @property
    def text(self) -> str:
        return tags.text(msgspec.to_builtins(self))

    def is_newer_than(self, artifact: Artifact) -> bool:
        started, place = self.logged
        if started == artifact.order[0] and isinstance(place, float):
            # A time cannot be converted to a place in the journal. The step is asked too, as a clock can go back.
            return place > artifact.time and self.step >= artifact.step
        return not rank_version(artifact, [(self.logged, ())]).is_newest


def parsed(text: str) -> Pointer:
    return msgspec.json.decode(text, type=Pointer)


def key(name: str, slot: str | None) -> str:
    """Return an artifact's key in the ledger."""
    return names.short_hash([name, slot] if slot else name)


def newest(run_tags: Mapping[str, str], name: str, slot: str | None) -> Pointer | None:
    entry = tags.entry(run_tags, tags.FILES, key(name, slot))
    return msgspec.convert(entry, Pointer) if entry else None


def current(run_tags: Mapping[str, str]) -> Iterator[Pointer]:
    """Yield the newest version per name and slot."""
    yield from (msgspec.convert(entry, Pointer) for entry in tags.entries(run_tags, tags.FILES).values())
    aliased = map(parsed, tags.section(run_tags, names.ALIAS).values())
    yield from (pointer for pointer in aliased if pointer.slot)
