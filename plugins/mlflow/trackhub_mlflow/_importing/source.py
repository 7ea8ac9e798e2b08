"""Finding MLflow's runs for `trackhub import`, and capturing a script's. Of the stores, only a server needs MLflow."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

from trackhub import hookimpl
from trackhub.sources import Capture, Damage, FoundRun, LeftOut, is_inside
from trackhub_mlflow._format import database, mlruns, uris
from trackhub_mlflow._format.decoder import REGISTERED
from trackhub_mlflow._format.local_artifacts import Inside
from trackhub_mlflow._format.server import Server

_NOT_RUNS = {
    re.compile(r"models/[^/]+/version-\d+"): REGISTERED,
    re.compile(r"[^/]+/traces/[^/]+"): "traces",
}
_IN_A_RUN = {"meta.yaml", "metrics", "params", "tags"}
_MODEL_ID = re.compile(r"m-[0-9a-f]{32}")


class MLflowSource:
    formats = ("MLflow",)
    captures = ("mlflow",)

    @hookimpl
    def on_import(self, module: ModuleType, capture: Capture) -> None:
        if module.__name__ == "mlflow":
            from trackhub_mlflow._capture.client import ClientRecording

            ClientRecording(capture).install()

    @hookimpl
    def find_in_folder(
        self, folder: Path, names: list[str], inside: Inside
    ) -> Iterator[FoundRun | LeftOut | Damage]:
        given = set(names)
        has_id = mlruns.RUN_ID.fullmatch(folder.name)
        is_dataset = folder.parent.name == "datasets" and given == {"meta.yaml"}
        if _MODEL_ID.fullmatch(folder.name) or (has_id and (is_dataset or given == {"artifacts"})):
            # Artifacts are imported with their run, so a trainer's log among them is not another run.
            names.clear()
        elif given >= _IN_A_RUN or (has_id and ("meta.yaml" in given or given >= {"metrics", "params"})):
            names.clear()
            yield mlruns.find(folder, inside)
        elif given & {"meta.yaml", "trace_info.yaml"}:
            for pattern, kind in _NOT_RUNS.items():
                if pattern.fullmatch("/".join(folder.parts[-3:])):
                    names.clear()
                    yield LeftOut(kind)
        for name in [name for name in names if name.endswith(database.SUFFIXES)]:
            if (folder / name).is_file() and database.is_mlflows(folder / name):
                taken = [name + end for end in ("", *database.COMPANIONS)]
                names[:] = [each for each in names if each not in taken]
                yield from database.find(folder / name, inside)

    @hookimpl
    def find_at_uri(self, uri: str) -> Iterator[FoundRun | LeftOut | Damage]:
        scheme = uris.scheme(uri)
        if scheme in ("http", "https"):
            yield from Server(uri.rstrip("/")).find()
        elif given := uris.sqlite_path(uri):
            path = Path(os.path.realpath(given))
            yield from database.find(path, partial(is_inside, path.parent))
        elif scheme == "file":
            yield from self._find_below(Path(os.path.realpath(uris.folder(uri))))
        elif uris.is_database(uri) or scheme.startswith("databricks"):
            yield Damage(
                f"{uris.without_credentials(uri)} cannot be read directly. "
                "Give the http:// address of an `mlflow server` in front of it."
            )

    def _find_below(self, root: Path) -> Iterator[FoundRun | LeftOut | Damage]:
        if not root.is_dir():
            yield Damage(f"There is no folder {root}.")
        inside = partial(is_inside, root)
        for parent, folders, others in os.walk(root):
            names = sorted(name for name in folders + others if inside(Path(parent, name)))
            yield from self.find_in_folder(Path(parent), names, inside)
            folders[:] = sorted(set(folders) & set(names))
