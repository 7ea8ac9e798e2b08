"""Finding out who is using the logger. Lightning passes a logger neither its Trainer nor its Fabric.

Callers are recognised by their package and the types of their variables, since private names change.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

_TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")


class Caller:
    """The function that called this method of the logger, past a guard and any subclass's override."""

    def __init__(self, method: str) -> None:
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        while frame and (frame.f_code.co_name == method or _module_of(frame).startswith("trackhub.")):
            frame = frame.f_back
        self._frame = frame
        self._module = _module_of(frame) if frame else ""

    @property
    def is_fabric(self) -> bool:
        return self._module.startswith(_FABRIC_PACKAGES)

    @property
    def is_lightning(self) -> bool:
        """Whether the caller belongs to the Trainer's package, and not to the user's code or to Fabric."""
        return self._module.startswith(_TRAINER_PACKAGES)

    @property
    def trainer(self) -> Any:
        """The Trainer, if the caller is a part of it."""
        for package in _TRAINER_PACKAGES:
            if self._frame and self._module.startswith(f"{package}.trainer."):
                kind = sys.modules[package].Trainer
                return next((each for each in self._frame.f_locals.values() if isinstance(each, kind)), None)
        return None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
