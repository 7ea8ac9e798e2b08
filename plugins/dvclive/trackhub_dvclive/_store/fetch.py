"""An artifact for `trackhub fetch`: from the folder, or else from DVC's cache or remote."""

from __future__ import annotations

from pathlib import Path

from trackhub.plugin import copy
from trackhub_dvclive._store import history, ledger, repository
from trackhub_dvclive._store.workspace import Workspace


def fetch(workspace: Workspace, run_id: str, name: str, slot: str | None, target: Path) -> bool:
    def newest(contents: ledger.Contents | None) -> str | None:
        versions = reversed(contents["artifacts"] if contents else [])
        paths = (each["path"] for each in versions if (each["name"], each["slot"]) == (name, slot))
        # The ledger travels through git, so its paths are not trusted.
        return next((path for path in paths if path.startswith("artifacts/") and "/../" not in path), None)

    root = workspace.root
    if (folder := workspace.find(run_id)) and (path := newest(ledger.read(folder))):
        if (folder / path).exists():
            copy(folder / path, target)
            return True
        if root and (folder / f"{path}.dvc").exists():
            repository.get(root, None, (folder / path).relative_to(root).as_posix(), target)
            return True
    if root is None:
        return False
    # Another job's experiment can hold this run as it was before its end.
    saved = sorted(
        history.find(root, run_id),
        key=lambda each: (-each.contents["attempt"], each.contents["run"].get("status") == "running"),
    )
    for commit, place, contents in saved:
        if path := newest(contents):
            repository.get(root, commit, str(place / path), target)
            return True
    return False
