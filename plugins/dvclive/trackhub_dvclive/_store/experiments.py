"""Saving a run as a DVC experiment, which is a commit on top of HEAD with a ref below refs/exps.

DVC's own `exp save` stashes the user's edits, detaches HEAD and rewrites the index, so a `git add` or an edit
at that moment is lost. Here the commit is built in an index of its own, and only its ref is written.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from trackhub_dvclive import _sdk
from trackhub_dvclive._store import ledger, repository
from trackhub_dvclive._store.git import RepositoryError, commit_of, git, own_index
from trackhub_dvclive._store.workspace import Workspace


def save(
    workspace: Workspace, folder: Path, name: str, message: str | None, warn: Callable[[str], None]
) -> str:
    """Save an experiment and return its commit.

    A process of its own keeps DVC's 100 MB out of the worker, and ends the save even if the worker is killed.
    """
    paths = [workspace.main, workspace.home, workspace.dvcyaml or "", folder]
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps([*map(str, paths), name, message or ""])],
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
    commit, push_fault = json.loads(done.stdout.splitlines()[-1])
    if push_fault:
        warn(f"The DVC experiment is saved, but was not pushed: {push_fault}")
    return str(commit)


def stage(workspace: Workspace, folder: Path) -> None:
    """Add the run to the commit that `dvc exp run` is about to make from the index."""
    root = _root(workspace)
    with workspace.cache_lock(), workspace.lock():
        files = _run_files(workspace, folder)
        ignored = git(root, "check-ignore", "-z", "--stdin", given=_listed(files), fine=1)
        _add(root, set(files) - set(map(Path, os.fsdecode(ignored).split("\0"))), {})


def free_name(root: Path, baseline: str, folder: Path, wanted: str) -> str:
    """Return `wanted`, or a numbered form of it if that would replace anything but this run's own past."""
    stem = re.sub(r"\.(?=\.|lock$)|[^\w.=+,-]+", "-", wanted)[:100].strip(".-") or "run"
    name, number = stem, 1
    while (commit := commit_of(root, _sdk.experiment_ref(baseline, name))) and not _is_own_past(
        commit, folder
    ):
        number += 1
        name = f"{stem}-{number}"
    return name


def is_saved_for(run_id: str | None, commit_text: bytes) -> bool:
    """An experiment can hold the folders of other jobs too, so its message says whose it is."""
    return commit_text.rstrip().endswith(_trailer(run_id).encode())


def _trailer(run_id: str | None) -> str:
    return f"trackhub-run: {run_id}"


def _is_own_past(commit: str, folder: Path) -> bool:
    try:
        then = ledger.decoded(git(folder, "cat-file", "blob", f"{commit}:./{ledger.FILE}"))
    except RepositoryError:
        return False
    now = ledger.read(folder)
    return (
        then is not None
        and now is not None
        and then["id"] == now["id"]
        and then["run"].get("status") != "running"
        and is_saved_for(now["id"], git(folder, "cat-file", "commit", commit))
        and then["positions"].keys() <= now["positions"].keys()
    )


def _save_here(
    main: str, home: str, dvcyaml: str, run_folder: str, name: str, message: str
) -> tuple[str, str | None]:
    """Return the commit, and why it could not be pushed."""
    workspace = Workspace(Path(main), Path(dvcyaml) if dvcyaml else None, Path(home))
    root, folder = _root(workspace), Path(run_folder)
    os.chdir(root)
    with workspace.cache_lock(), repository.opened(root) as repo:
        if (baseline := repository.baseline(repo)) is None:
            raise RepositoryError("the repository has no git commit to base it on")
        listed = [root / path for path in (*_sdk.listed_paths(repo), "dvc.lock")]
        # As `dvc exp save` does, so that the experiment names the data as it is now.
        repo.commit(force=True, relink=False)
        with workspace.lock():
            files = [file for path in listed for file in (path, *path.rglob("*")) if file.is_file()]
            tree = _working_tree(root, baseline, [*files, *_run_files(workspace, folder)])
            name = free_name(root, baseline, folder, name)
            text = f"{message or name}\n\n{_trailer(ledger.holder(folder))}\n".encode(errors="replace")
            made = git(root, *stand_in_author(root), "commit-tree", tree, "-p", baseline, given=text)
            commit = made.decode().strip()
            git(root, "update-ref", _sdk.experiment_ref(baseline, name), commit)
        return commit, _push_if_asked(repo, _sdk.experiment_ref(baseline, name))


def _working_tree(root: Path, baseline: str, more: list[Path]) -> str:
    """Return a tree of the files that git tracks, as they are now, and of some more."""
    users_index = root / os.fsdecode(git(root, "rev-parse", "--git-path", "index").rstrip(b"\n"))
    with own_index() as variables:
        if users_index.exists():
            # The copy keeps the index's time, by which git tells which files it has to read again.
            shutil.copy2(users_index, variables["GIT_INDEX_FILE"])
        else:
            git(root, "read-tree", baseline, variables=variables)
        git(root, "add", "--update", variables=variables)
        _add(root, more, variables)
        return git(root, "write-tree", variables=variables).decode().strip()


def _add(root: Path, files: Iterable[Path], variables: dict[str, str]) -> None:
    top = Path(os.fsdecode(git(root, "rev-parse", "--show-toplevel").rstrip(b"\n")))
    # Git takes no path that leads through a link, or out of the repository.
    real = sorted({Path(os.path.realpath(file.parent), file.name) for file in files})
    inside = _listed(file.relative_to(top) for file in real if file.is_relative_to(top))
    git(top, "update-index", "--add", "--replace", "-z", "--stdin", given=inside, variables=variables)


def _listed(files: Iterable[Path]) -> bytes:
    return b"".join(os.fsencode(file) + b"\0" for file in files)


def stand_in_author(root: Path) -> list[str]:
    """Git makes no commit without an author, and a container often has none."""
    with contextlib.suppress(RepositoryError):
        git(root, "var", "GIT_AUTHOR_IDENT")
        git(root, "var", "GIT_COMMITTER_IDENT")
        return []
    return ["-c", "user.name=trackhub", "-c", "user.email=trackhub@localhost"]


def _push_if_asked(repo: Any, ref: str) -> str | None:
    """Follow DVC's setting `exp.auto_push`, and return the fault if there is one."""
    settings = repo.config.get("exp", {})
    wanted = os.environ.get("DVC_EXP_AUTO_PUSH", str(settings.get("auto_push", "")))
    if re.search("1|y|true", wanted, re.IGNORECASE):
        remote = os.environ.get("DVC_EXP_GIT_REMOTE", settings.get("git_remote", "origin"))
        try:
            repo.experiments.push(remote, ref, force=True, push_cache=True, run_cache=True)
        except _sdk.refusals() as error:
            return " ".join(str(error).split())
    return None


def _run_files(workspace: Workspace, folder: Path) -> list[Path]:
    """List what git needs of a run and its descendants."""
    dvcyaml = workspace.dvcyaml_of(folder)
    files = [folder / file for file in ledger.git_files(folder)]
    if dvcyaml and dvcyaml.exists():
        files.append(dvcyaml)
    run_id = ledger.holder(folder)
    for other in workspace.folders():
        contents = ledger.read(other)
        if contents and contents["parent"] == run_id:
            files += _run_files(workspace, other)
    return files


def _root(workspace: Workspace) -> Path:
    assert workspace.root is not None
    return workspace.root


if __name__ == "__main__":
    try:
        print(json.dumps(_save_here(*json.loads(sys.argv[1]))))
    except RepositoryError as refusal:
        sys.exit(str(refusal))
