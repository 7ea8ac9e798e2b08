"""What plugin authors use: the data that hooks carry, and helpers that more than one tracker needs."""

import importlib
from typing import TYPE_CHECKING

from trackhub._base.disk import require_room
from trackhub._base.errors import AccessDenied, NoRoom, RecordRejected, RunRefused, SetupError
from trackhub._base.files import copy, digest, writable_folder, write_atomically
from trackhub._base.locks import locked
from trackhub._contract.axes import AxisValues, axis_of, step_name
from trackhub._contract.data import (
    Artifact,
    Batch,
    Destination,
    Input,
    Media,
    ReadBack,
    RecordId,
    Rewind,
    Row,
    Status,
)
from trackhub._contract.hooks import background
from trackhub._contract.info import RunInfo, TrackerRun
from trackhub._contract.names import NameMap, flatten, merge, safe_name
from trackhub._contract.process import in_worker
from trackhub._contract.stored_once import Attempts, Positions
from trackhub._contract.texts import TextFiles, error_message
from trackhub._contract.versions import VersionRank, rank_version

if TYPE_CHECKING:
    from trackhub._values.drawing import as_image
    from trackhub._values.tabular import as_csv, as_markdown, as_table
else:
    # On first use, since `start()` imports each tracker, and only their workers convert rich values.
    _MODULES = {"as_image": "drawing", "as_csv": "tabular", "as_markdown": "tabular", "as_table": "tabular"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'trackhub.plugin' has no attribute {name!r}")
        return getattr(importlib.import_module(f"trackhub._values.{_MODULES[name]}"), name)


__all__ = [
    "AccessDenied",
    "Artifact",
    "Attempts",
    "AxisValues",
    "Batch",
    "Destination",
    "Input",
    "Media",
    "NameMap",
    "NoRoom",
    "Positions",
    "ReadBack",
    "RecordId",
    "RecordRejected",
    "Rewind",
    "Row",
    "RunInfo",
    "RunRefused",
    "SetupError",
    "Status",
    "TextFiles",
    "TrackerRun",
    "VersionRank",
    "as_csv",
    "as_image",
    "as_markdown",
    "as_table",
    "axis_of",
    "background",
    "copy",
    "digest",
    "error_message",
    "flatten",
    "in_worker",
    "locked",
    "merge",
    "rank_version",
    "require_room",
    "safe_name",
    "step_name",
    "writable_folder",
    "write_atomically",
]
