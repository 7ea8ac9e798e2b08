"""Steps for a loop of the user's own, which Fabric does not count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trackhub._values.scalars import whole_number
from trackhub.integrations._shared.tracking import State
from trackhub.integrations.lightning._run import LateRun


class FabricSteps:
    _loaded_names: frozenset[str] = frozenset()
    """The series in the state that was loaded."""

    def __init__(self, late: LateRun) -> None:
        self._late = late
        self._names_at_step: set[str] = set()

    @property
    def names_at_step(self) -> set[str]:
        return self._names_at_step

    def take(self, values: Mapping[str, Any], step: int | None, *, is_from_fabric: bool) -> None:
        run, names = self._late.open(), self._names_at_step
        if step is None and not names and self._loaded_names and self._loaded_names.isdisjoint(values):
            # A resumed training would log a name that it logged before. These are scores of what was loaded.
            run.log(values)
            return
        if step is None:
            # `fabric.log()` is one call per name, so only a name that comes again begins a step.
            # What is logged ahead of a Trainer begins none, or it would shift all of that Trainer's steps.
            is_new = not names.isdisjoint(values) if names else is_from_fabric or run.global_step > 0
        else:
            is_new = (whole_number(step) or 0) > run.global_step
        if is_new:
            names.clear()
            run.step(values, step=step)
        else:
            run.log(values, step=run.global_step if step is None else step)
        names.update(values)

    def resume(self, state: State) -> None:
        # Loading the best weights after training must not take back what came after them.
        if self._names_at_step:
            return
        tracking, self._loaded_names = self._late.tracking, frozenset(state.get("latest", ()))
        if tracking.owns_run:
            tracking.close()
            self._late.saved = state
        else:
            tracking.begin(resume=state)
