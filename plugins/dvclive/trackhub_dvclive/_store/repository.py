"""The calls into DVC: its cache and its settings.

Each function imports the part of DVC that it uses, since most runs need none and it is 100 MB.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackhub_dvclive import _sdk
from trackhub_dvclive._store.git import RepositoryError, commit_of


@contextlib.contextmanager
def opened(root: Path) -> Iterator[Any]:
    from dvc.repo import Repo

    try:
        with Repo(str(root), config={"core": {"autostage": False}}) as repo, repo.scm_context(quiet=True):
            repo.scm_context.quiet = True
            yield repo
    except _sdk.refusals() as error:
        raise RepositoryError(" ".join(str(error).split())) from error


def may_have_studio(root: Path) -> bool:
    """Tell, without opening the repository, whether any of DVC's settings could hold a token for Studio."""
    files = [Path(folder, "config") for folder in (*_sdk.config_folders(), str(root / ".dvc"))]
    for path in (*files, root / ".dvc/config.local"):
        with contextlib.suppress(OSError):
            if b"studio" in path.read_bytes().lower():
                return True
    return any(name.endswith("STUDIO_TOKEN") for name in os.environ)


def cache(root: Path, paths: list[Path]) -> None:
    with opened(root) as repo:
        # DVC caches a stage's outputs itself, when the stage ends.
        outputs = [out.fs_path for out in repo.index.outs if not out.stage.is_data_source]
        targets = [str(path) for path in paths if not any(map(path.is_relative_to, outputs))]
        if targets:
            # Relinking removes the file for a moment, in which the worker could be killed.
            repo.add(targets, relink=False)


def get(root: Path, commit: str | None, path: str, target: Path) -> None:
    """Copy a file or folder from DVC's cache, or from its remote, as the commit or the working tree has it."""
    from dvc.api import DVCFileSystem

    # DVC reads a commit from git's root, which lies further up after `dvc init --subdir`.
    top = next((each for each in (root, *root.parents) if commit and (each / ".git").exists()), root)
    try:
        files = DVCFileSystem(str(top), rev=commit, subrepos=top != root)
        files.get(f"/{(root / path).relative_to(top).as_posix()}", str(target), recursive=True)
    except Exception as error:  # Each kind of remote has errors of its own.
        raise RepositoryError(
            f"{path} is not in DVC's cache, and DVC could not download it: {' '.join(str(error).split())}"
        ) from error


def baseline(repo: Any) -> str | None:
    """Return the commit that an experiment would be based on. DVC also works without git."""
    return None if repo.config["core"].get("no_scm") else commit_of(Path(repo.root_dir), "HEAD")
