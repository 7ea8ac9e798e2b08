"""The private names that released pickles refer to, and where each is today.

Trainers pickle their callbacks with models and experiment state. Today such a pickle names only public classes,
but the early ones in tests/fixtures also name private ones. If you move one of those, say here where it went.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

_MOVED = {
    # Former module: today's module, and the names that went there. All are below `trackhub`.
    "_artifacts": {"_journal.snapshots": "StoredFile"},
    "_checkpoints": {"_run.logging.checkpoints": "Checkpoints Ranked Ranking"},
    "_clock": {"_run.logging.clock": "Clock"},
    "_cursor": {"_delivery.state": "DeliveryState"},
    "_data": {"_contract.data": "Artifact Destination Media ReadBack RecordId Row"},
    "_dispatch": {"_journal.replay": "AttemptSoFar Phase RunSoFar"},
    "_errors": {"_base.errors": "DeliveryError RecordRejected RunRefused SetupError TrackhubError"},
    "_folder": {"_journal.folder": "RunFolder"},
    "_info": {"_contract.info": "Identity"},
    "_opening": {"_run.parts": "Setup", "_run.opening.start": "start"},
    "_outline": {"_reading.outline": "LoggedFile Outline"},
    "_reading": {"_reading.recorded_run": "RecordedRun read"},
    "_resume": {"_run.opening.resume": "Continuation History"},
    "_run": {"_run.run": "Run _rejoin"},
    "_run.checkpoints": {"_run.logging.checkpoints": "Checkpoints Ranked Ranking"},
    "_run.clock": {"_run.logging.clock": "Clock"},
    "_run.guest": {"_run.logging.guest": "Leader"},
    "_run.resume": {"_run.opening.resume": "Continuation Draft Edits History"},
    "_series": {"_reading.series": "Sketch"},
    "_targets": {"_setup.targets": "Choice"},
    "integrations._estimator_results": {"integrations.estimator._results": "Results"},
    "integrations._lightning_fabric": {"integrations.lightning._fabric": "FabricSteps"},
    "integrations._lightning_run": {"integrations.lightning._run": "LateRun"},
    "integrations._mindspore_checkpoints": {"integrations._shared.criterion": "Criterion"},
    "integrations._ray_train": {"integrations.ray._train": "TrackhubTracker"},
    "integrations._ray_tune": {"integrations.ray._tune": "TrackhubCallback"},
    "integrations._tracking": {"integrations._shared.tracking": "Tracking _Extras"},
    "integrations._ultralytics_reports": {"integrations.ultralytics._reports": "Plots"},
}
# These former modules are packages today. Each sets its own `__getattr__` to a `finder()`.
_STILL_EXIST = ("_reading", "_run")


def finder(former: str) -> Callable[[str], object]:
    """Return the `__getattr__` of a former module. It imports nothing until one of its names is asked for."""

    def find(name: str) -> object:
        for module, names in _MOVED[former].items():
            if name in names.split():
                return getattr(importlib.import_module(f"trackhub.{module}"), name)
        raise AttributeError(f"module 'trackhub.{former}' has no attribute {name!r}")

    return find


def restore_modules() -> None:
    for former in _MOVED.keys() - _STILL_EXIST:
        module = sys.modules[f"trackhub.{former}"] = ModuleType(f"trackhub.{former}")
        vars(module)["__getattr__"] = finder(former)
