"""Giving a training its adapter, and leaving its own loggers and folders as they are."""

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
"""For each module to wait for, the one in this package that wraps it."""


def attach(module: ModuleType, capture: Capture) -> None:
    importlib.import_module(f"{__name__}.{MODULES[module.__name__]}").wrap(module, capture)
