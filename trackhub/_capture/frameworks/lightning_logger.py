"""The attached logger. It has its own module, since it cannot be defined until Lightning is fully imported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trackhub._capture.frameworks.shared import SharedTracking
from trackhub.integrations.lightning import TrackhubLogger

__all__ = ["AttachedLogger", "TrackhubLogger"]


class AttachedLogger(TrackhubLogger):
    def __init__(self) -> None:
        super().__init__()
        self._shared = self._late.tracking = SharedTracking("Lightning")

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._shared.claim(metrics)
        super().log_metrics(metrics, step)
        self._shared.reach(step or 0)

    def finalize(self, status: str) -> None:
        super().finalize(status)
        if not self._hooks:
            self._shared.close()  # Close even if nothing was logged, as in `predict()`.

    def _attach(self, trainer: Any) -> Any:
        self._shared.announce(lambda: self._late.saved, rank=trainer.global_rank)
        return super()._attach(trainer)
