"""Log from any trainer to any experiment tracker. Begin with `trackhub.start()`."""

import pluggy as _pluggy

from trackhub._cursor import DeliveryState
from trackhub._errors import DeliveryError, SetupError, TrackhubError
from trackhub._opening import start
from trackhub._reading import RecordedRun, read
from trackhub._run import Run
from trackhub._values import ConfusionMatrix, Curve, Histogram, Image, Table, Text

hookimpl = _pluggy.HookimplMarker("trackhub")
"""Marks a plugin's method as the implementation of a hook in `trackhub.hookspecs`."""

__all__ = [
    "ConfusionMatrix",
    "Curve",
    "DeliveryError",
    "DeliveryState",
    "Histogram",
    "Image",
    "RecordedRun",
    "Run",
    "SetupError",
    "Table",
    "Text",
    "TrackhubError",
    "hookimpl",
    "read",
    "start",
]
