"""What the adapter relies on in Ultralytics beyond its documented callbacks, and the checks of it."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Iterable
from typing import Any

import torch
import ultralytics
from ultralytics.utils import callbacks, dist, plotting

from trackhub.integrations._shared.framework import Framework

ULTRALYTICS = Framework("ultralytics", ultralytics, oldest="8.3", below="9")
_BUILT_IN_LOGGERS = [f"{callbacks.__name__}.{name}" for name in ("dvc", "mlflow", "tensorboard", "wb")]
_DRAWING_SECONDS = 60


def check(events: Iterable[str]) -> None:
    known = callbacks.get_default_callbacks()
    for event in events:
        if event not in known:
            ULTRALYTICS.lacks(f"the event {event}", lost="the run may be incomplete")
    for module in _BUILT_IN_LOGGERS:
        if not importlib.util.find_spec(module):
            ULTRALYTICS.lacks(module, lost="its own callback for that tracker may log a second run")
    ULTRALYTICS.has(plotting, "plot_images", lost="the last pictures of batches may be missing")
    # Check this now, since no callback is called in the process that launches DDP.
    if torch.cuda.device_count() > 1 and not _ddp_gets_callbacks():
        ULTRALYTICS.lacks(
            "a DDP launcher that passes callbacks on", lost="a training on several GPUs is not logged"
        )


def is_built_in_logger(hook: object) -> bool:
    return getattr(hook, "__module__", None) in _BUILT_IN_LOGGERS


def remove_built_in_loggers(trainer: Any) -> None:
    """Remove Ultralytics' loggers from this trainer only. Its own switches are in a file that all jobs share."""
    # Change the lists in place, since Ultralytics is iterating over one of them.
    for hooks in trainer.callbacks.values():
        hooks[:] = [each for each in hooks if not is_built_in_logger(each)]


def wait_for_drawing() -> None:
    """Wait for the threads that draw batches, which Ultralytics never joins. They are named after their function."""
    for thread in threading.enumerate():
        if thread.name.endswith("(plot_images)"):
            thread.join(_DRAWING_SECONDS)


def _ddp_gets_callbacks() -> bool:
    """Whether the function that writes the workers' script reads `trainer.callbacks`."""
    write_script = getattr(dist, "generate_ddp_file", None)
    return write_script is not None and "callbacks" in write_script.__code__.co_names
