"""What happens in a DVC repository only: the cache, and experiments.

Each function imports the part of DVC that it uses, since most runs need none and it is 100 MB.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackhub.plugin import write_atomically
from trackhub_dvclive._store import ledger
from trackhub_dvclive._store.workspace import Workspace


class RepositoryError(Exception):
    """DVC refused. The run's files are in place all the same."""


@contextlib.contextmanager
def opened(root: Path) -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo
    from scmrepo.exceptions import SCMError

    try:
        with Repo(str(root), config={"core": {"autostage": False}}) as repo, repo.scm_context(quiet=True):
            repo.scm_context.quiet = True
            yield repo
    except (DvcException, SCMError, OSError) as error:
        raise RepositoryError(" ".join(str(error).split())) from error


def may_have_studio(root: Path) -> bool:
    """Tell, without opening the repository, whether any of DVC's settings could hold a token for Studio."""
    from dvc.dirs import global_config_dir, system_config_dir

    files = [Path(folder, "config") for folder in (system_config_dir(), global_config_dir(), root / ".dvc")]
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


def stage(workspace: Workspace, folder: Path) -> None:
    """Add the run to the commit that `dvc exp run` is about to make."""
    with workspace.cache_lock(), workspace.lock(), opened(_root(workspace)) as repo:
        repo.scm.add([path for path in _files(workspace, folder) if not repo.scm.is_ignored(path)])


def baseline(repo: Any) -> str | None:
    from dvc.scm import Git

    return repo.scm.get_rev() if isinstance(repo.scm, Git) and not repo.scm.no_commits else None


def experiment_name(repo: Any, folder: Path, wanted: str) -> str:
    """Return `wanted`, or a numbered form of it if that would replace anything but this run's own past."""
    from dvc.repo.experiments.refs import ExpRefInfo

    stem = re.sub(r"\.(?=\.|lock$)|[^\w.=+,-]+", "-", wanted)[:100].strip(".-") or "run"
    name, number = stem, 1
    while (commit := repo.scm.get_ref(str(ExpRefInfo(baseline(repo), name)))) and not _is_own_past(
        repo, commit, folder
    ):
        number += 1
        name = f"{stem}-{number}"
    return name


def _is_own_past(repo: Any, commit: str, folder: Path) -> bool:
    path = Path(os.path.relpath(folder / ledger.FILE, repo.scm.root_dir)).as_posix()
    try:
        then = json.loads(repo.scm.get_fs(commit).cat_file(path))
    except (OSError, ValueError):
        return False
    now = ledger.read(folder)
    # An experiment can hold the folders of other jobs too, so it has to be the one saved for this run.
    return (
        now is not None
        and then["id"] == now["id"]
        and then["run"].get("status") != "running"
        and repo.scm.resolve_commit(commit).message.rstrip().endswith(trailer(now["id"]))
        and then["positions"].keys() <= now["positions"].keys()
    )


def trailer(run_id: str | None) -> str:
    return f"trackhub-run: {run_id}"


def save(workspace: Workspace, folder: Path, name: str, message: str | None) -> str:
    """Save an experiment and return its commit.

    DVC changes directory, stashes the user's edits and detaches HEAD while it saves. A process of its own
    keeps that out of the trainer, and gets to put everything back even if the caller is killed.
    """
    request = [
        str(workspace.main),
        str(workspace.home),
        str(workspace.dvcyaml or ""),
        str(folder),
        name,
        message or "",
    ]
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(request)],
        # `-m` puts the working folder on the path, where the user's modules could hide others.
        cwd=_root(workspace) / ".dvc",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
        check=False,
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise RepositoryError(lines[-1] if lines else f"exit status {done.returncode}")
    return done.stdout.decode().split()[-1]


def _save_here(main: str, home: str, dvcyaml: str, run_folder: str, name: str, message: str) -> str:
    workspace, folder = (
        Workspace(Path(main), Path(dvcyaml) if dvcyaml else None, Path(home)),
        Path(run_folder),
    )
    os.chdir(_root(workspace))
    with workspace.cache_lock(), workspace.lock(), opened(_root(workspace)) as repo:
        if baseline(repo) is None:
            raise RepositoryError("the repository has no git commit to base it on")
        name = experiment_name(repo, folder, name)
        message = f"{message or name}\n\n{trailer(ledger.holder(folder))}"
        files = _files(workspace, folder)
        with _index_kept(Path(repo.scm.dulwich.repo.index_path())):
            return str(repo.experiments.save(name=name, include_untracked=files, force=True, message=message))


@contextlib.contextmanager
def _index_kept(index: Path) -> Iterator[None]:
    """Saving unstages whatever the user has staged."""
    if not index.exists():
        yield
        return
    staged, times = index.read_bytes(), index.stat()
    try:
        yield
    finally:
        write_atomically(index, staged)
        # Git goes by this time to tell which files it has to read again.
        os.utime(index, ns=(times.st_atime_ns, times.st_mtime_ns))


def _files(workspace: Workspace, folder: Path) -> list[str]:
    """List what git needs of a run and its descendants."""
    dvcyaml = workspace.dvcyaml_of(folder)
    files = [str(folder / file) for file in ledger.git_files(folder)]
    if dvcyaml and dvcyaml.exists():
        files.append(str(dvcyaml))
    run_id = ledger.holder(folder)
    for other in workspace.folders():
        contents = ledger.read(other)
        if contents and contents["parent"] == run_id:
            files += _files(workspace, other)
    return files


def _root(workspace: Workspace) -> Path:
    assert workspace.root is not None
    return workspace.root


if __name__ == "__main__":
    try:
        print(_save_here(*json.loads(sys.argv[1])))
    except RepositoryError as refusal:
        sys.exit(str(refusal))
