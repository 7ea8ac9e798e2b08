"""Steps for a loop of the user's own, which Fabric does not count."""

from __future__ import annotations

import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from trackhub._run.controls import controls
from trackhub._values.scalars import whole_number
from trackhub.integrations._shared.tracking import State
from trackhub.integrations.lightning._run import LateRun


class _OptimizerWatch:
    """Notices whether any optimizer steps."""

    def __init__(self) -> None:
        self.has_stepped = False
        self.stop = register_optimizer_step_post_hook(lambda *_: setattr(self, "has_stepped", True)).remove


class FabricSteps:
    _loaded_names: frozenset[str] = frozenset()
    """The series in the state that was loaded."""
    _watch: _OptimizerWatch | None = None
    """Set from the load of a state until the first step after it."""
    _held_row: Mapping[str, Any] = MappingProxyType({})
    """Values that are either scores of the loaded state, or the first step of a loop that logs before it steps."""

    def __init__(self, late: LateRun) -> None:
        self._late = late
        self._names_at_step: set[str] = set()

    @property
    def names_at_step(self) -> set[str]:
        return self._names_at_step

    def take(self, values: Mapping[str, Any], step: int | None, *, is_from_fabric: bool) -> None:
        run, names = self._late.open(), self._names_at_step
        if step is None and not names and self._loaded_names:
            if not self._held_row and self._loaded_names.isdisjoint(values):
                # A resumed training would log a name that it logged before. These are scores of what was loaded.
                run.log(values)
                return
            if self._may_be_scoring and controls(run).is_owner and self._held_row.keys().isdisjoint(values):
                self._held_row = {**self._held_row, **values}
                place = controls(run).clock.position, time.time()
                controls(run).held.update({name: (value, *place) for name, value in values.items()})
                return
        if step is None or (whole_number(step) or 0) > run.global_step:
            self.count_held_row()
        if step is None:
            # `fabric.log()` is one call per name, so only a name that comes again begins a step.
            # What is logged ahead of a Trainer begins none, or it would shift all of that Trainer's steps.
            is_new = not names.isdisjoint(values) if names else is_from_fabric or run.global_step > 0
        else:
            is_new = (whole_number(step) or 0) > run.global_step
        if is_new:
            names.clear()
            self._stop_watching()
            run.step(values, step=step)
        else:
            run.log(values, step=run.global_step if step is None else step)
        names.update(values)

    def resume(self, state: State) -> None:
        self.settle_held_row()
        # Loading the best weights after training must not take back what came after them.
        if self._names_at_step:
            return
        tracking, self._loaded_names = self._late.tracking, frozenset(state.get("latest", ()))
        self._watch = _OptimizerWatch()
        if tracking.owns_run:
            tracking.close()
            self._late.saved = state
        else:
            tracking.begin(resume=state)

    def count_held_row(self) -> None:
        """The script turns out to train, so the row is its first step."""
        row, self._held_row = self._held_row, {}
        if row:
            self._stop_watching()
            run = self._late.open()
            run.step(row)
            controls(run).held.update(dict.fromkeys(row))
            self._names_at_step.update(row)

    def settle_held_row(self) -> None:
        """Nothing more is logged for the loaded state. The row was training only if an optimizer has stepped."""
        if not self._may_be_scoring:
            self.count_held_row()
        elif self._held_row:
            self._held_row = {}
            controls(self._late.open()).held.log()
        self._stop_watching()

    @property
    def _may_be_scoring(self) -> bool:
        return self._watch is not None and not self._watch.has_stepped

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.stop()
            self._watch = None
