"""Turning Keras's batches into optimizer steps, without reading the optimizer while it works."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from trackhub.integrations.keras._base import KERAS, keras

Logs = Mapping[str, Any]


class Steps:
    """Counts optimizer steps. Keras reports each execution (one or more batches) by its last batch, in any order."""

    def __init__(self, model: Any, batches_per_epoch: int | None) -> None:
        # `LossScaleOptimizer` keeps no count of its own.
        self._optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self._accumulated: int = getattr(self._optimizer, "gradient_accumulation_steps", None) or 1
        self._per_execution: int = model.steps_per_execution
        self._per_epoch = batches_per_epoch
        applied = self._applied()
        self.iterations: int = applied // self._accumulated
        """The optimizer's own count of steps, as of the last one that was reported."""
        self._batches_before = self._batches = applied
        self._applied_before = self._offset = self._next = 0
        self._waiting: dict[int, Logs] = {}

    def in_epochs(self, epochs: int) -> int:
        """Return the number of steps in `epochs` epochs, or 0 if the length of an epoch is unknown."""
        return epochs * (self._per_epoch or 0) // self._accumulated

    def before(self, epoch: int) -> int:
        """Return the number of steps taken before `epoch`. At epoch 0 that is 0, even with a loaded optimizer."""
        return (self.iterations or self.in_epochs(epoch)) if epoch else 0

    def start_at(self, step: int) -> None:
        self._offset = step - self.iterations

    def begin_epoch(self) -> None:
        self._batches_before, self._next = self._batches, 0
        self._applied_before = self._applied() if self._per_execution > 1 else 0

    def add(self, batch: int, logs: Logs) -> list[tuple[int, Logs]]:
        """Return the steps that are now known to be complete, in order."""
        self._waiting[batch // self._per_execution] = logs
        steps = []
        while self._next in self._waiting and (self._per_execution == 1 or self._is_whole(self._next)):
            self._next += 1
            steps += self._reach(self._next * self._per_execution, self._waiting.pop(self._next - 1))
        return steps

    def end_epoch(self) -> Iterator[tuple[int, Logs]]:
        waiting, self._waiting = self._waiting, {}
        for execution, logs in sorted(waiting.items()):
            first, batches = execution * self._per_execution, (execution + 1) * self._per_execution
            # A custom `train_step` may never use the compiled optimizer.
            ends = (self._applied() - self._applied_before, self._per_epoch or 0)
            yield from self._reach(next((end for end in ends if first < end <= batches), batches), logs)

    def _is_whole(self, execution: int) -> bool:
        """Whether an execution is known to be full. Keras reports the last one as full even if the data ran out."""
        batches = (execution + 1) * self._per_execution
        return batches <= (self._per_epoch or 0) or execution + 1 in self._waiting

    def _reach(self, batches_in_epoch: int, logs: Logs) -> list[tuple[int, Logs]]:
        self._batches = self._batches_before + batches_in_epoch
        if (iterations := self._batches // self._accumulated) > self.iterations:
            self.iterations = iterations
            return [(iterations + self._offset, logs)]
        return []

    def _applied(self) -> int:
        """Return how many batches the optimizer has had. Its public `iterations` omits those being accumulated."""
        optimizer, lost = (
            self._optimizer,
            "steps may be off by one where an epoch ends within an accumulation",
        )
        if self._accumulated > 1 and KERAS.has(optimizer, "_iterations", lost=lost):
            return int(keras.ops.convert_to_numpy(optimizer._iterations))  # noqa: SLF001
        return int(keras.ops.convert_to_numpy(getattr(optimizer, "iterations", 0))) * self._accumulated
