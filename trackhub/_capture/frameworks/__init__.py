"""Attaching trackhub's adapter to a framework's training, without changing its own loggers and folders."""

from __future__ import annotations

import importlib
from types import ModuleType

from trackhub.sources import Capture

MODULES = {
    "accelerate": "accelerate",
    "keras": "keras",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "transformers",
    "ultralytics.engine.model": "ultralytics",
}
"""Maps each framework's module to the module of this package that wraps it once it is imported."""


def attach(module: ModuleType, capture: Capture) -> None:
    importlib.import_module(f"{__name__}.{MODULES[module.__name__]}").wrap(module, capture)
