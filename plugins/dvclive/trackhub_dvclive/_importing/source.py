"""DVCLive as a source. Finding and reading its folders for `trackhub import` needs neither DVC nor DVCLive."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from trackhub import hookimpl
from trackhub.sources import Capture, FoundRun, LeftOut
from trackhub_dvclive._format.series import has_header
from trackhub_dvclive._importing.folder import Layout, LiveFolder, files_below

_OWN = {"plots", "scalars", "images", "artifacts", "static", "metrics.json", "params.yaml"}
_LEDGER = "trackhub.json"
_SCRATCH = ".trackhub-dvclive"
_FILES_TO_TRY = 20


class DVCLiveSource:
    formats = ("DVCLive",)
    captures = ("dvclive.live",)

    @hookimpl
    def on_import(self, module: ModuleType, capture: Capture) -> None:
        from trackhub_dvclive._capture.live import Recordings

        Recordings(capture).attach(module.Live)

    @hookimpl
    def find_in_folder(
        self, folder: Path, names: list[str], inside: Callable[[Path], bool]
    ) -> Iterator[FoundRun | LeftOut]:
        if _SCRATCH in names:
            names.remove(_SCRATCH)
        if _LEDGER in names and {"plots", "metrics.json", "params.yaml"} & set(names):
            names[:] = [name for name in names if name not in (*_OWN, _LEDGER)]
            yield LeftOut("runs that trackhub wrote")
        elif layout := _layout(folder, names, inside):
            names[:] = [] if layout == "." else [name for name in names if name not in _OWN]
            yield LiveFolder(folder, layout, inside).find()


def _layout(folder: Path, names: list[str], inside: Callable[[Path], bool]) -> Layout | None:
    def has_series(layout: Layout) -> bool:
        paths = files_below(folder / layout, inside, ".tsv")
        return any(map(has_header, itertools.islice(paths, _FILES_TO_TRY)))

    if "plots" in names and has_series("plots/metrics"):
        return "plots/metrics"
    if "scalars" in names and has_series("scalars"):
        return "scalars"
    # The other cases have no mark of their own, so they go by the folder's name, or by the summary beside it.
    is_named = folder.name.startswith("dvclive")
    if "metrics.json" in names and (is_named or ("plots" in names and inside(folder / "plots/metrics"))):
        return "plots/metrics"
    if is_named and "scalars" in names:
        return "scalars"
    has_summary = inside(folder.parent / f"{folder.name}.json")
    is_flat = any(name.endswith(".tsv") for name in names)
    # A lone TSV may be one that the user named, which is a table.
    could_be = (has_summary and (is_flat or is_named)) or (is_named and is_flat and len(names) > 1)
    return "." if could_be and has_series(".") else None
