"""TensorBoard has no artifact store, so files are copied to `artifacts/<name>/<slot or version>/`."""

from __future__ import annotations

import json
import math
import shutil
from pathlib import Path
from typing import Any

from trackhub.plugin import Artifact, RunInfo, copy, digest, locked, rank_version, write_atomically
from trackhub_tensorboard._store.folders import artifact_name, file_name

_INDEX = "versions.json"

Version = dict[str, Any]


def store_artifact(run: RunInfo, run_folder: Path, artifact: Artifact) -> None:
    """This shares no file and no lock with the events, so it can run beside any hook."""
    home = run_folder / "artifacts" / artifact_name(run, artifact.name)
    home.mkdir(parents=True, exist_ok=True)
    with locked(run_folder / ".artifacts.lock"):
        versions = _versions(home)
        peers = [each for each in versions if each["slot"] == artifact.slot]
        if same := next((each for each in peers if each["record"] == str(artifact.id)), None):
            path = home / same["path"]
            if not path.exists() or digest(path) != digest(artifact.path):
                _place(artifact, path.parent)
            return
        rank = rank_version(artifact, [(_order_beside(each, artifact), each["aliases"]) for each in peers])
        if artifact.slot and not rank.is_newest:
            return
        folder = file_name(artifact.slot) if artifact.slot else f"v{len(peers) + 1}"
        new: Version = {
            "name": artifact.name,
            "type": artifact.type,
            "slot": artifact.slot,
            "aliases": rank.aliases,
            "metadata": dict(artifact.metadata),
            "step": artifact.step,
            "time": artifact.time,
            "attempt": artifact.order[0],
            "number": artifact.order[1],
            "record": str(artifact.id),
            "path": f"{folder}/{artifact.path.name}",
        }
        _place(artifact, home / folder)
        kept = [each for each in versions if not artifact.slot or each["slot"] != artifact.slot]
        for other in kept:
            other["aliases"] = [alias for alias in other["aliases"] if alias not in rank.aliases]
        write_atomically(home / _INDEX, json.dumps([*kept, new], indent=1).encode())


def remove_checkpoints(run_folder: Path, checkpoints: list[list[str]], before: float) -> None:
    """Empty these slots, unless an attempt that started at `before` or later has filled them."""
    with locked(run_folder / ".artifacts.lock"):
        for name, slot in checkpoints:
            home = run_folder / "artifacts" / file_name(name)
            versions = _versions(home)
            kept = [each for each in versions if each["slot"] != slot or each["attempt"] >= before]
            if kept != versions:
                shutil.rmtree(home / file_name(slot), ignore_errors=True)
                write_atomically(home / _INDEX, json.dumps(kept, indent=1).encode())


def fetch_artifact(run_folder: Path, name: str, slot: str | None, path: Path) -> bool:
    home = run_folder / "artifacts" / file_name(name)
    versions = sorted((each for each in _versions(home) if each["slot"] == slot), key=_order)
    if not versions or not (newest := home / versions[-1]["path"]).exists():
        return False
    copy(newest, path)
    return True


def artifact_digests(run_folder: Path) -> dict[tuple[str, str | None], list[str | None]]:
    """Return the digest of each version by name and slot, oldest first, and None for one that is gone."""
    digests: dict[tuple[str, str | None], list[str | None]] = {}
    for index in run_folder.glob(f"artifacts/*/{_INDEX}"):
        for version in sorted(_versions(index.parent), key=_order):
            path = index.parent / version["path"]
            found = digest(path) if path.exists() else None
            digests.setdefault((version["name"], version["slot"]), []).append(found)
    return digests


def _versions(home: Path) -> list[Version]:
    index = home / _INDEX
    # Entries of format 1 have no number. They are listed as they arrived, and before those that have one.
    return [{"number": 0, **each} for each in json.loads(index.read_bytes())] if index.exists() else []


def _order(version: Version) -> tuple[float, int]:
    return version["attempt"], version["number"]


def _order_beside(version: Version, artifact: Artifact) -> tuple[float, float]:
    """Within its attempt, an entry without a number is the newer only if both its time and its step say so."""
    is_ahead = not version["number"] and version["time"] > artifact.time and version["step"] >= artifact.step
    return (version["attempt"], math.inf) if is_ahead else _order(version)


def _place(artifact: Artifact, folder: Path) -> None:
    """Replace `folder` with a complete copy. The drafts have fixed names, so a retry clears them away."""
    draft, replaced = folder.with_name(".draft"), folder.with_name(".replaced")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        copy(artifact.path, draft / artifact.path.name, share=artifact.is_snapshot)
        if folder.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            folder.rename(replaced)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)
