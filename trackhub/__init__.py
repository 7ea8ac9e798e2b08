"""Log from any trainer to any experiment tracker. Begin with `trackhub.start()`."""

import importlib as _importlib

from trackhub._base.former_names import restore_modules as _restore_modules

# Every Python process under `trackhub run` imports this file, and importing `typing` would take most of that time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from trackhub._base.errors import DeliveryError, SetupError, TrackhubError
    from trackhub._capture.session import capture
    from trackhub._contract.hooks import hookimpl
    from trackhub._delivery.state import DeliveryState
    from trackhub._reading.recorded_run import RecordedRun, read, runs
    from trackhub._reading.roles import RecordedRole
    from trackhub._run.opening.join import join
    from trackhub._run.opening.start import start
    from trackhub._run.run import Run
    from trackhub._values.audio import Audio
    from trackhub._values.confusion import ConfusionMatrix
    from trackhub._values.curve import Curve
    from trackhub._values.histogram import Histogram
    from trackhub._values.image import Image
    from trackhub._values.table import Table
    from trackhub._values.text import Text
    from trackhub._values.video import Video
else:
    # Each name is imported on first use, since the command and the workers need only a part of the package.
    _MODULES = {
        "_base.errors": ("DeliveryError", "SetupError", "TrackhubError"),
        "_capture.session": ("capture",),
        "_contract.hooks": ("hookimpl",),
        "_delivery.state": ("DeliveryState",),
        "_reading.recorded_run": ("RecordedRun", "read", "runs"),
        "_reading.roles": ("RecordedRole",),
        "_run.opening.join": ("join",),
        "_run.opening.start": ("start",),
        "_run.run": ("Run",),
        "_values.audio": ("Audio",),
        "_values.confusion": ("ConfusionMatrix",),
        "_values.curve": ("Curve",),
        "_values.histogram": ("Histogram",),
        "_values.image": ("Image",),
        "_values.table": ("Table",),
        "_values.text": ("Text",),
        "_values.video": ("Video",),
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
    "Audio",
    "ConfusionMatrix",
    "Curve",
    "DeliveryError",
    "DeliveryState",
    "Histogram",
    "Image",
    "RecordedRole",
    "RecordedRun",
    "Run",
    "SetupError",
    "Table",
    "Text",
    "TrackhubError",
    "Video",
    "capture",
    "hookimpl",
    "join",
    "read",
    "runs",
    "start",
]

del TYPE_CHECKING
_restore_modules()
