"""The attached callback. It has its own module, since it cannot be defined until Keras is fully imported."""

from __future__ import annotations

from typing import Any

from trackhub._capture.frameworks.shared import SharedTracking
from trackhub.integrations.keras import TrackhubCallback

__all__ = ["AttachedCallback", "TrackhubCallback"]


class AttachedCallback(TrackhubCallback):
    def __init__(self) -> None:
        super().__init__()
        self._tracking = self._shared = SharedTracking("Keras")

    @property
    def async_safe(self) -> bool:
        return True

    def announce(self) -> None:
        self._shared.announce()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        if self.run:
            self._shared.reach(self.run.global_step)

    def fail(self, error: BaseException) -> None:
        self._in_fit, self._fit, self._list, self._was_interrupted = False, None, None, True
        self._shared.close(error)
