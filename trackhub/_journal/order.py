"""The order of a run's attempts.

Trackers order attempts by `Identity.started`, and tell them apart by it, since attempt numbers restart on each
machine. Clocks differ between machines and can step back, so every start is placed here, after the one before it.
"""

from __future__ import annotations

_GAP_SECONDS = 0.01
"""The least time between two attempts. Edits and preludes are placed within it."""


def start_after(previous: float | None, wanted: float) -> float:
    """The start of an attempt that began at `wanted` by this machine's clock."""
    return float(wanted if previous is None else max(wanted, previous + _GAP_SECONDS))


def start_of_edit(previous: float) -> float:
    """Place an edit right after the attempt that it edits. A later attempt on another machine then stays newer."""
    return previous + _GAP_SECONDS / 100


def start_of_prelude(started: float) -> float:
    """Return the start that trackers see for a prelude: the part of a reopened run's attempt before it trains."""
    return started - _GAP_SECONDS / 2
