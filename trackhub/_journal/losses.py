"""Counting what a full disk did not take. The counts are kept in the name of an empty file, which needs no room."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import msgspec

from trackhub._contract.data import Status

_NOTE = re.compile(r"(\d{4,})(?:-[0-9a-f]+)?\.lost-(\d+)-(\d+)(?:-(finished|failed|killed))?")


class Loss(msgspec.Struct, frozen=True):
    records: int = 0
    files: int = 0
    status: Status | None = None
    """How the attempt ended, if its `end` record is among those that were lost."""

    def __bool__(self) -> bool:
        return bool(self.records or self.files)

    def __add__(self, other: Loss) -> Loss:
        return Loss(self.records + other.records, self.files + other.files, self.status or other.status)

    def __str__(self) -> str:
        amounts = {"record": self.records, "file": self.files}
        return " and ".join(
            f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in amounts.items() if count
        )


class LossNote:
    def __init__(self, segment: Path) -> None:
        self._segment = segment
        self._path: Path | None = None

    def set(self, loss: Loss) -> None:
        ending = f"-{loss.status}" if loss.status else ""
        path = self._segment.with_suffix(f".lost-{loss.records}-{loss.files}{ending}")
        with contextlib.suppress(OSError):
            if loss and self._path and self._path.exists():
                self._path.rename(path)
            elif loss:
                path.touch()
            elif self._path:
                self._path.unlink()
            self._path = path if loss else None


def losses(journal: Path) -> dict[int, Loss]:
    """Return what each attempt has lost, by its number."""
    found: dict[int, Loss] = {}
    for path in journal.glob("*.lost-*"):
        if match := _NOTE.fullmatch(path.name):
            attempt, *facts = match.groups()
            loss = msgspec.convert(dict(zip(Loss.__struct_fields__, facts, strict=True)), Loss, strict=False)
            found[int(attempt)] = found.get(int(attempt), Loss()) + loss
    return found
