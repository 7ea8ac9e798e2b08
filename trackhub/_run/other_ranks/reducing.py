"""Rank 0 gathers each point's values, and logs the point once no rank has more to add."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from trackhub._base.messages import WarnOnce
from trackhub._run.other_ranks.messages import NOT_HERE, PER_REWIND, Share

# A rank that has been heard from may stand still for this many times the run's `timeout`, as in a long validation.
_PATIENCE = 10
_MOST_WAITING_STEPS = 10_000
_MOST_REMEMBERED = 100_000

_Values = dict[int, tuple[str, float, float]]
"""By rank: the reduction, the value and its weight."""
_Place = tuple[int, int]
"""How many rewinds came before a step, and its number."""


class _Step:
    def __init__(self, share: Share) -> None:
        self.epoch, self.time, self.progress = share.epoch, share.time, share.progress
        self.since = time.monotonic()
        self.points: dict[str, list[_Values]] = {}
        """The ranks' values by name. A name that was logged several times at this step has several entries."""


class Reducer:
    def __init__(
        self,
        size: int,
        timeout: float,
        log: Callable[[dict[str, float], int, float, int | None], None],
        warn: WarnOnce,
    ) -> None:
        self._size, self._timeout, self._log, self._warn = size, timeout, log, warn
        self.has_values = self._is_logging = False
        self._steps: dict[_Place, _Step] = {}
        self._progress: dict[int, int] = {}
        self._moved_at: dict[int, float] = {}
        self._given_up: set[int] = set()
        """The ranks that are not waited for until they move again."""
        self._logged_early: dict[tuple[_Place, str], None] = {}
        """The points that were logged without some rank. That rank's late value must not become a second point."""

    def waits_for(self, progress: int, name: str | None = None) -> bool:
        """Whether an unfinished point waits only for other ranks.

        That is so if rank 0 has given its value, or at this `progress` has gone past the point.
        """
        return self._is_logging or any(
            step.progress < progress or any(0 in values for values in repeats)
            for step in list(self._steps.values())
            for each, repeats in list(step.points.items())
            if name in (None, each)
        )

    def have_all_reached(self, progress: int) -> bool:
        """Only those ranks count that have been heard from, and have not been given up on."""
        counts = dict(self._progress).items()
        return all(count >= progress or count == NOT_HERE or rank in self._given_up for rank, count in counts)

    def add(self, rank: int, share: Share) -> None:
        self.has_values = True
        self.advance(rank, share.progress)
        place = share.progress // PER_REWIND, share.step
        step = self._steps.get(place) or self._steps.setdefault(place, _Step(share))
        step.progress = max(step.progress, share.progress)
        points, logged_early = step.points, self._logged_early
        for name, value in share.values.items():
            if logged_early and (place, name) in logged_early:
                continue
            for values in points.get(name) or points.setdefault(name, []):
                if rank not in values:
                    values[rank] = value
                    break
            else:
                points[name].append({rank: value})

    def advance(self, rank: int, progress: int) -> None:
        if self._progress.get(rank) != progress:
            self._progress[rank], self._moved_at[rank] = progress, time.monotonic()
            self._given_up.discard(rank)

    def log_ready(self, *, give_up: bool = False) -> None:
        """Log each point that every rank has a value for, or has gone past, or is not waited for any more."""
        if not self._steps:
            return
        now, surplus = time.monotonic(), len(self._steps) - _MOST_WAITING_STEPS
        progress = [self._progress.get(rank, NOT_HERE) for rank in range(self._size)]
        held_back: set[str] = set()  # So that each series stays in the order of its steps.
        for index, (place, step) in enumerate(sorted(self._steps.items())):
            behind = {rank for rank, count in enumerate(progress) if count <= step.progress}
            ready: list[dict[str, float]] = []
            for name, repeats in list(step.points.items()):
                while repeats and name not in held_back:
                    missing = behind - repeats[0].keys()
                    if give_up or index < surplus or all(self._is_lost(rank, step, now) for rank in missing):
                        if missing:
                            self._give_up_on(missing, place, name)
                        if not ready or name in ready[-1]:
                            ready.append({})
                        self._is_logging = True
                        ready[-1][name] = _reduced(repeats.pop(0))
                    else:
                        held_back.add(name)
                if not repeats:
                    del step.points[name]
            for values in ready:
                self._log(values, place[1], step.time, step.epoch)
            self._is_logging = False
            if not step.points:
                del self._steps[place]

    def last_move(self) -> float:
        return max(list(self._moved_at.values()), default=0.0)

    def _is_lost(self, rank: int, step: _Step, now: float) -> bool:
        patience = self._timeout * (_PATIENCE if rank in self._progress else 1)
        return rank in self._given_up or now - max(step.since, self._moved_at.get(rank, 0.0)) > patience

    def _give_up_on(self, missing: set[int], place: _Place, name: str) -> None:
        self._logged_early[place, name] = None
        if len(self._logged_early) > _MOST_REMEMBERED:
            del self._logged_early[next(iter(self._logged_early))]
        if new := sorted(missing - self._given_up):
            self._given_up |= missing
            ranks = ", ".join(map(str, new[:8])) + (f" and {len(new) - 8} more" if new[8:] else "")
            self._warn(
                f"{name!r} at step {place[1]} is logged without rank {ranks}, which has not come that far. Later "
                "points go out without it too, until it is heard from."
            )


def _reduced(by_rank: _Values) -> float:
    """Reduce in the order of the ranks, so that rounding does not depend on which value arrived first."""
    shares = [by_rank[rank] for rank in sorted(by_rank)]
    kind, values = shares[0][0], [value for _, value, _ in shares]
    if kind == "mean":
        # A rank with an empty batch has a weight of 0, and often NaN for a value.
        total = sum(weight for _, _, weight in shares)
        return sum(value * weight for _, value, weight in shares if weight) / total if total else math.nan
    if kind == "sum":
        return sum(values)
    return math.nan if any(map(math.isnan, values)) else (max if kind == "max" else min)(values)
