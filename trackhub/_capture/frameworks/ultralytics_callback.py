"""The attached callback. It has its own module, since it cannot be defined until Ultralytics is fully imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trackhub._capture import session
from trackhub._capture.frameworks.shared import SharedTracking
from trackhub.integrations.ultralytics import TrackhubCallback, _internals, _resume


def attach_once(model: Any) -> None:
    owners = (getattr(hook, "__self__", None) for hook in model.callbacks["on_train_start"])
    present = next((each for each in owners if isinstance(each, TrackhubCallback)), None)
    if not present:
        AttachedCallback(model)
    elif not isinstance(present, AttachedCallback):
        session.launched().stop_capturing()


class AttachedCallback(TrackhubCallback):
    def __init__(self, model: Any) -> None:
        self._shared = SharedTracking("Ultralytics")
        super().__init__(model, self._shared, True)

    def _on_pretrain_routine_start(self, trainer: Any) -> None:
        with session.launched().guard("An Ultralytics training"):
            self._shared.announce(lambda: _resume.saved_position(trainer)[0])
            # Change the lists in place, since Ultralytics is iterating over one of them.
            for hooks in trainer.callbacks.values():
                hooks[:] = [Muted(each) if _internals.is_built_in_logger(each) else each for each in hooks]

    def _on_train_batch_end(self, trainer: Any) -> None:
        super()._on_train_batch_end(trainer)
        self._shared.release()


class Muted:
    """Wraps one of Ultralytics' own loggers. It runs as before, but is not captured, as the adapter logs the same."""

    def __init__(self, hook: Callable[[Any], object]) -> None:
        self._hook = hook

    def __call__(self, trainer: Any) -> None:
        shared = session.launched().shared
        shared.is_muted = True
        try:
            self._hook(trainer)
        finally:
            shared.is_muted = False

    # Ultralytics adds its callbacks for each trainer and validator, unless the list has an equal one.
    def __eq__(self, other: object) -> bool:
        return self._hook == (other._hook if isinstance(other, Muted) else other)

    def __hash__(self) -> int:
        return hash(self._hook)
