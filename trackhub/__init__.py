"""Log from any trainer to any experiment tracker. Begin with `trackhub.start()`."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from trackhub._cursor import DeliveryState
    from trackhub._errors import DeliveryError, SetupError, TrackhubError
    from trackhub._hooks import hookimpl
    from trackhub._opening import start
    from trackhub._reading import RecordedRun, read
    from trackhub._run import Run
    from trackhub._values import ConfusionMatrix, Curve, Histogram, Image, Table, Text
else:
    # On first use, since the command and the workers need only a part of the package.
    _MODULES = {
        "_cursor": ("DeliveryState",),
        "_errors": ("DeliveryError", "SetupError", "TrackhubError"),
        "_hooks": ("hookimpl",),
        "_opening": ("start",),
        "_reading": ("RecordedRun", "read"),
        "_run": ("Run",),
        "_values": ("ConfusionMatrix", "Curve", "Histogram", "Image", "Table", "Text"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                value = globals()[name] = getattr(_importlib.import_module(f"trackhub.{module}"), name)
                return value
        raise AttributeError(f"module 'trackhub' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
