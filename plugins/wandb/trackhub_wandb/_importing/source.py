"""W&B as a source of runs. The modules that do the work are imported once there is some."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from trackhub import hookimpl
from trackhub.sources import Capture, Damage, FoundRun, LeftOut

if TYPE_CHECKING:
    from trackhub_wandb._importing.folder import RunFolder

_RUN_FOLDER = re.compile(r"(offline-)?run-\d{8}_\d{6}-.+")
_RUN_FILE = re.compile(r"run-.+\.wandb")
_STAGED_BY_TRACKHUB = "trackhub-artifacts"


class WandbSource:
    formats = ("W&B",)
    captures = ("wandb",)

    def __init__(self) -> None:
        self._parts: dict[str, dict[float, RunFolder]] = {}

    @hookimpl
    def on_import(self, module: ModuleType, capture: Capture) -> None:
        from trackhub_wandb._capture.wrapping import Wrappers

        Wrappers(module, capture).install()

    @hookimpl
    def find_in_folder(
        self, folder: Path, names: list[str], inside: Callable[[Path], bool]
    ) -> Iterator[FoundRun | LeftOut | Damage]:
        if _STAGED_BY_TRACKHUB in names:
            names.remove(_STAGED_BY_TRACKHUB)
        found = [name for name in names if _RUN_FILE.fullmatch(name) and (folder / name).is_file()]
        if not found:
            if _RUN_FOLDER.fullmatch(folder.name) and {"files", "logs"} & set(names):
                yield LeftOut("W&B folders without a run file")
            return
        names[:] = [name for name in names if name not in (*found, "files", "logs", "tmp")]
        from trackhub_wandb._importing.folder import RunFolder

        for name in found:
            try:
                yield RunFolder(folder / name, inside, self._parts).find()
            except OSError as error:
                yield Damage(f"{folder / name} cannot be read: {error.strerror}")
