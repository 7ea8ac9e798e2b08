"""The kinds of record, and what their bodies mean. `docs/journal.md` has the format."""

from __future__ import annotations

import enum
from typing import Any, TypeVar, get_args

import msgspec

from trackhub._base.secrets import mask_text
from trackhub._contract.data import Status
from trackhub._contract.info import Identity

_T = TypeVar("_T")
_LONGEST_ALERT = 2000


class Kind(str, enum.Enum):
    START = "start"
    STEP = "step"
    LOG = "log"
    PRETRAIN_ROUTINE_END = "pretrain_routine_end"
    TRAIN_START = "train_start"
    EPOCH_START = "epoch_start"
    EPOCH_END = "epoch_end"
    PARAMS = "params"
    SUMMARY = "summary"
    AXES = "axes"
    MEDIA = "media"
    ARTIFACT = "artifact"
    CHECKPOINT = "checkpoint"
    INPUT = "input"
    TRAINS = "trains"
    REWIND = "rewind"
    POSITION = "position"
    COUNTS = "counts"
    CHILD = "child"
    AFTER = "after"
    JOINED = "joined"
    ALERT = "alert"
    ERROR = "error"
    PROVENANCE = "provenance"
    EDIT = "edit"
    END = "end"
    UNKNOWN = "unknown"
    """Stands for any kind that a later release has added. Readers pass over it."""

    @classmethod
    def _missing_(cls, value: object) -> Kind:
        return cls.UNKNOWN


ROWS = (Kind.STEP, Kind.LOG)
"""The kinds whose body is scalars."""
FILES = (Kind.ARTIFACT, Kind.CHECKPOINT)


class PriorOutcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """The status and environment that a run had when an attempt reopened it. The run keeps them until it trains."""

    status: Status
    environment: dict[str, str] | None = None
    """None if the new attempt resumes the run, or has the same command and commit."""
    edit_only: bool = False
    """True if `trackhub edit` added the attempt."""


class Edit(msgspec.Struct, frozen=True):
    """The body of an `EDIT`."""

    name: str
    tags: tuple[str, ...]
    note: str | None = None
    """None leaves the note as it is."""

    def applied_to(self, identity: Identity) -> Identity:
        return msgspec.structs.replace(identity, name=self.name, tags=self.tags)


class Provenance(msgspec.Struct, frozen=True):
    """The body of a `PROVENANCE`."""

    packages: tuple[str, ...] = ()
    dirty: bool | None = None
    diff: str | None = None
    send_diff: bool = False


class Record(msgspec.Struct, array_like=True):
    kind: Kind
    time: float
    step: int
    epoch: int | None
    body: dict[str, Any]

    @property
    def status(self) -> Status:
        """The status in an `END` record. A status that this release does not know counts as "failed", to be safe."""
        status: Any = self.body.get("status")
        return status if status in get_args(Status) else "failed"

    def parsed(self, shape: type[_T]) -> _T | None:
        """Return the body as a `shape`, such as `Edit`, or None if it does not fit."""
        try:
            return msgspec.convert(self.body, shape)
        except msgspec.ValidationError:
            return None


def alert_text(text: str) -> str:
    """The text as an `ALERT` record has it."""
    text = mask_text(text)
    return text if len(text) <= _LONGEST_ALERT else f"{text[: _LONGEST_ALERT - 3]}..."
