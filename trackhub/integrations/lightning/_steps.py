"""Which step the values of a Trainer's batch belong to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trackhub.integrations.lightning._base import LIGHTNING

_MOST_BATCHES_IN_FIRST_STEP = 256


class TrainerSteps:
    """Steps are `trainer.global_step`, and a batch that completes none leaves its values to the next.

    Manual optimization bypasses that count if it steps the bare optimizer, and batches are counted then.
    This is recognised only once the count has stayed at 0 for an epoch or for many batches. Values wait until then.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._has_logging_count = LIGHTNING.has(
            trainer,
            "fit_loop.epoch_loop._batches_that_stepped",
            lost="a callback's values, such as the learning rate, may lie at another step",
        )
        self._step = 0
        self._counts_batches = False
        self._held: dict[str, Any] = {}
        self._before_first_step: dict[int, dict[str, Any]] = {}
        self._validated: set[str] = set()

    def start(self) -> int:
        """Return how many steps the Trainer has behind it."""
        self._counts_batches = self._has_no_count() and self._batches.total.processed > 0
        self._step = self._count()
        return self._step

    def is_current(self, step: int | None, values: Mapping[str, Any]) -> bool:
        """Whether `step` is the count that Lightning adds to values by itself, and not a step of the user's."""
        if self._has_logging_count:
            return bool(step == self._trainer.fit_loop.epoch_loop._batches_that_stepped)  # noqa: SLF001
        return step is not None and ("epoch" in values or step == self._trainer.global_step)

    def hold(self, values: Mapping[str, Any]) -> None:
        self._held.update(values)

    def completed(self) -> list[tuple[int, dict[str, Any]]]:
        """Return the steps since the last call, with their values."""
        early = self._before_first_step
        if not self._step and self._has_no_count() and (batch := self._batches.total.processed):
            early.setdefault(batch, {}).update(self._held)
            self._held = {}
            if batch < _MOST_BATCHES_IN_FIRST_STEP and not self._trainer.is_last_batch:
                return []
            self._counts_batches, self._step, self._before_first_step = True, batch, {}
            self._validated.clear()
            return list(early.items())
        if (step := self._count()) <= self._step:
            return []
        values = self._held
        if early:
            values = {name: value for each in (*early.values(), values) for name, value in each.items()}
        self._step, self._held, self._before_first_step = step, {}, {}
        self._validated.clear()
        return [(step, values)]

    def not_yet_validated(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Leave out the names already logged at this step, since validation can repeat while gradients accumulate."""
        new = {name: value for name, value in values.items() if name not in self._validated}
        self._validated.update(new)
        return new

    @property
    def _batches(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _has_no_count(self) -> bool:
        trainer = self._trainer
        if self._step or trainer.global_step or trainer.lightning_module.automatic_optimization:
            return False
        return LIGHTNING.has(
            trainer,
            "fit_loop.epoch_loop.batch_progress.total.processed",
            lost="a training that bypasses trainer.global_step has no steps",
        )

    def _count(self) -> int:
        return int(self._batches.total.processed if self._counts_batches else self._trainer.global_step)
