"""What a rank can tell rank 0. `run` is a run's key, which is the same on every rank although its id is not."""

from __future__ import annotations

import msgspec

PER_REWIND = 2**48
"""What a rewind adds to a rank's progress, so that the steps after it count as later than all before it."""
RUN_IS_OVER = 2**63 - 1
NOT_HERE = -1
"""The progress of a rank whose run has ended unused. The rank's next run will have the same key."""


class Share(msgspec.Struct, tag=0, array_like=True):
    """One call's values that are to be reduced over the ranks."""

    run: str
    step: int
    epoch: int | None
    time: float
    progress: int
    """The rank's `Progress` when it made the call."""
    values: dict[str, tuple[str, int | float, float]]
    """By name: the reduction, the value and its weight."""
    origin: int | None = None
    """The step at which the rank opened the run, if it counts from there. Rank 0 shifts the steps to its own origin."""
    is_relative: bool = False
    """Whether `step` was counted from `origin`. A step that the user gave is not shifted."""


class Progress(msgspec.Struct, tag=1, array_like=True):
    """How far a rank has come. It has sent every `Share` of a smaller count."""

    run: str
    count: int
    """The rank's position, plus the epochs that it has ended, plus `PER_REWIND` for each rewind.

    The first two count as 0 until the rank moves, since ranks can find a run at different steps.
    The count can also be `RUN_IS_OVER` or `NOT_HERE`.
    """
    origin: int | None = None


class Points(msgspec.Struct, tag=2, array_like=True):
    """Values that rank 0 logs as they are."""

    run: str
    step: int
    epoch: int | None
    time: float
    values: dict[str, float]
    origin: int | None = None
    is_relative: bool = False


class Failure(msgspec.Struct, tag=3, array_like=True):
    run: str | None
    """None if the process is ending, which fails every run."""
    rank: int
    time: float
    traceback: str
    last_lines: str


Message = Share | Progress | Points | Failure
