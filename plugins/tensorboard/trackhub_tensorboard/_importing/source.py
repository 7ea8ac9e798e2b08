"""Event files as a source for `trackhub import`, and their writers as one for `trackhub run`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from trackhub import hookimpl
from trackhub.sources import Capture, FoundRun, LeftOut
from trackhub_tensorboard._capture.sdks import Sdks
from trackhub_tensorboard._format.names import FORMAT, SIDE, is_event_file


class TensorBoardSource:
    formats = (FORMAT,)
    captures = (
        "torch.utils.tensorboard.writer",
        "tensorboardX.writer",
        "tensorflow.python.summary.writer.event_file_writer",
        "tensorflow.python.ops.summary_ops_v2",
    )
    _sdks: Sdks | None = None

    @hookimpl
    def on_import(self, module: ModuleType, capture: Capture) -> None:
        self._sdks = self._sdks or Sdks(capture)
        self._sdks.attach(module)

    @hookimpl
    def find_in_folder(
        self, folder: Path, names: list[str], inside: Callable[[Path], bool]
    ) -> Iterator[FoundRun | LeftOut]:
        events = [name for name in names if is_event_file(name)]
        if any(".trackhub-" in name for name in events) and inside(folder / "trackhub.json"):
            names.clear()
            yield LeftOut("runs that trackhub wrote")
        elif events or any(_has_events(folder / name) for name in names if SIDE.fullmatch(name)):
            from trackhub_tensorboard._importing.folders import runs_in

            yield from runs_in(folder, names, inside)


def _has_events(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK) and any(map(is_event_file, os.listdir(path)))
