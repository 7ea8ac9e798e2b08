"""Lightning: a logger that only the parts of the Trainer that feed loggers can see.

In `trainer.loggers` it would move the checkpoints, change the progress bar, and reach scripts that loop over them.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from trackhub._capture import session
from trackhub.sources import Capture

_ATTRIBUTE = "_trackhub_logger"
_FEEDING_MODULES = (
    ".trainer.call",
    ".trainer.connectors.logger_connector.logger_connector",
    ".loggers.utilities",
    ".callbacks.lr_monitor",
    ".callbacks.device_stats_monitor",
    ".callbacks.throughput_monitor",
    ".integrations.lightning._trainer",
)
_FEEDING_FUNCTIONS = ("_save_checkpoint",)


def wrap(module: ModuleType, capture: Capture) -> None:
    plain = module.Trainer.loggers

    def loggers(trainer: Any) -> Any:
        own = plain.fget(trainer)
        if not (attached := vars(trainer).get(_ATTRIBUTE)) or not session.current():
            return own
        caller = sys._getframe(1)  # noqa: SLF001
        feeds = str(caller.f_globals.get("__name__")).endswith(_FEEDING_MODULES)
        # The Tuner and `fast_dev_run` switch logging off with a dummy.
        is_off = own and type(own[0]).__name__ == "DummyLogger"
        return (
            [attached, *own] if (feeds or caller.f_code.co_name in _FEEDING_FUNCTIONS) and not is_off else own
        )

    module.Trainer.loggers = plain.getter(loggers)
    capture.wrap(module.Trainer, "__init__", _attach)


def _attach(_: None, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    from trackhub._capture.frameworks.lightning_logger import AttachedLogger, TrackhubLogger

    if any(isinstance(each, TrackhubLogger) for each in trainer.loggers):
        session.launched().stop_capturing()
    elif not trainer.barebones:
        vars(trainer)[_ATTRIBUTE] = AttachedLogger()
