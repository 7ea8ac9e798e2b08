"""Gets an artifact back for `trackhub fetch`."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

from trackhub.plugin import RunInfo, copy, digest
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import is_plain_path
from trackhub_wandb._store.offline import OfflineStore
from trackhub_wandb._store.online import OnlineStore
from trackhub_wandb._store.versions import Version


def fetch(run: RunInfo, target: Target, name: str, slot: str | None, path: Path) -> bool:
    def newest(held: Iterable[Version]) -> Version | None:
        wanted = (run.id, name, slot)
        same = (each for each in held if (each.own["run"], each.own["name"], each.own["slot"]) == wanted)
        return max(same, key=lambda each: each.order, default=None)

    if target.mode != "online":
        version = newest(OfflineStore(Path(target.folder), str(target.id)).read_versions())
        if version and version.path:
            copy(version.path, path)
        return version is not None

    store = OnlineStore(target, patient=True)
    if not store.look().exists or (version := newest(store.versions(run))) is None:
        return False
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch, "artifact")
        folder.mkdir()
        for file in store.files_of(version):
            if not is_plain_path(file["name"]):
                raise ValueError(f"W&B names a file outside of the artifact: {file['name']!r:.200}")
            (folder / file["name"]).parent.mkdir(parents=True, exist_ok=True)
            store.download(file, folder / file["name"])
        # W&B keeps a file as a folder with that file in it.
        inner = list(folder.iterdir())
        is_file = len(inner) == 1 and inner[0].is_file() and digest(folder) != version.own.get("digest")
        (inner[0] if is_file else folder).rename(path)
    return True
