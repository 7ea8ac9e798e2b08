"""A run's count of steps and epochs, and which epochs are still to come."""

from __future__ import annotations

import msgspec


class Clock(msgspec.Struct):
    step: int = 0
    stepped: bool = False
    epochs_begun: int = 0
    loop_starts: list[int] = []
    """The first epoch of each `epochs()` call, so that a resumed script skips the loops that it has left."""

    @property
    def epoch(self) -> int | None:
        return self.epochs_begun - 1 if self.epochs_begun else None

    @property
    def position(self) -> int:
        """The step at which a value is logged. A run that has counted no steps uses its count of epochs."""
        return self.step if self.stepped else self.epochs_begun

    @property
    def has_moved(self) -> bool:
        """False for a run that gives each value its `step=`, and counts neither steps nor epochs."""
        return self.stepped or self.epochs_begun > 0

    def position_or(self, logged_step: int) -> int:
        return self.position if self.has_moved else logged_step

    def loop(self, call: int, count: int) -> range:
        """The epochs that are left for a script's `call`-th `epochs(count)`."""
        if call + 1 < len(self.loop_starts):
            return range(0)
        if call == len(self.loop_starts):
            self.loop_starts.append(self.epochs_begun if call else 0)
        return range(self.epochs_begun, self.loop_starts[call] + count)
