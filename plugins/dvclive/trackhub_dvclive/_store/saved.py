"""Whether DVC has saved the run in a folder. This runs in the trainer, so it asks git and not the SDK."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from trackhub_dvclive._sdk import EXPERIMENTS
from trackhub_dvclive._store import ledger
from trackhub_dvclive._store.git import RepositoryError, git


def is_saved(folder: Path) -> bool:
    """Tell whether HEAD or an experiment has every file of the run as it is now."""
    contents = ledger.read(folder)
    if contents is None and (folder / ledger.FILE).exists():
        return False
    if contents and not all(version["cached"] for version in contents["artifacts"]):
        return False
    files = ledger.git_files(folder)
    try:
        commits = ["HEAD", *_git(folder, ["for-each-ref", "--format=%(objectname)", EXPERIMENTS])]
        # One small file rules out most commits, before the series are read.
        sample = ledger.FILE if contents else files[0]
        (blob,) = _blobs_now(folder, [sample])
        found = _blobs_in(folder, commits, [sample])
        commits = [commit for commit, other in zip(commits, found, strict=True) if other == blob]
        now = _blobs_now(folder, files) if commits else []
        return any(_blobs_in(folder, [commit], files) == now for commit in commits)
    except RepositoryError:
        return False


def _blobs_now(folder: Path, files: list[str]) -> list[str]:
    return _git(folder, ["hash-object", "--stdin-paths"], (str(folder / file) for file in files))


def _blobs_in(folder: Path, commits: list[str], files: list[str]) -> list[str]:
    names = (f"{commit}:./{file}" for commit in commits for file in files)
    return _git(folder, ["cat-file", "--batch-check=%(objectname)"], names)


def _git(folder: Path, arguments: list[str], lines: Iterable[str] = ()) -> list[str]:
    request = b"".join(os.fsencode(line) + b"\n" for line in lines)
    return [os.fsdecode(line) for line in git(folder, *arguments, given=request, timeout=20).splitlines()]
