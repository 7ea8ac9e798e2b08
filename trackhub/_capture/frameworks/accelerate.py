"""Accelerate: `log_with="trackhub"` works without an import."""

from __future__ import annotations

import importlib
from types import ModuleType

from trackhub.sources import Capture


def wrap(module: ModuleType, capture: Capture) -> None:
    if hasattr(module.tracking, "register_tracker_class"):
        importlib.import_module("trackhub.integrations.accelerate")
