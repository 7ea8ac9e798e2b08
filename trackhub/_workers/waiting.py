"""Waiting for deliveries, for as long as they advance."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from trackhub._workers.handles import Handle
from trackhub._workers.pool import pool

_TURNS_TO_SHOW_PROGRESS = 5
"""A delivery that queues for a busy worker is not stalled, unless it has had this many turns without progress."""


def wait(
    goals: Sequence[tuple[Handle, int | None]],
    *,
    patience: float,
    limit: float = float("inf"),
    show: Callable[[list[Handle]], None] = lambda waiting: None,
) -> None:
    """Return when each handle has reached its goal, was refused, or has not advanced for `patience` seconds."""
    began = last_tick = time.monotonic()
    nudged_at = float("-inf")
    stalled = dict.fromkeys((handle for handle, _ in goals), 0.0)
    reach = dict.fromkeys(stalled, 0)
    turns = {handle: handle.turns for handle in stalled}
    while True:
        pool.poll()
        waiting = [
            handle for handle, goal in goals if not (handle.has_reached(goal) or handle.progress.refused)
        ]
        now = time.monotonic()
        # Runs that share a worker take turns, so none of them is stalled while any of them advances.
        advancing = set()
        for handle in waiting:
            if handle.progress.reach > reach[handle]:
                reach[handle], turns[handle] = handle.progress.reach, handle.turns
                advancing.add(handle.target.name)
        for handle in waiting:
            if handle.target.name in advancing:
                stalled[handle] = 0.0
            elif handle.is_queued() and handle.turns < turns[handle] + _TURNS_TO_SHOW_PROGRESS:
                continue
            elif not handle.is_working():
                stalled[handle] += now - last_tick
        last_tick = now
        if now - began > limit or all(stalled[handle] > patience for handle in waiting):
            return
        if now - nudged_at > 0.25:
            for handle in waiting:
                handle.nudge()
            nudged_at = time.monotonic()
        show(waiting)
        time.sleep(0.01)
