"""W&B's protobuf messages, without the rest of the SDK, which takes a second and 40 MB to import."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

_MODULE = "wandb.proto.wandb_internal_pb2"


def _load() -> Any:
    if "wandb" in sys.modules or (spec := importlib.util.find_spec("wandb")) is None:
        return importlib.import_module(_MODULE)
    # A package that has not been run is enough to find its modules. The real one can still be imported later.
    sys.modules["wandb"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(_MODULE)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "wandb"]:
            del sys.modules[name]


pb: Any = _load()
