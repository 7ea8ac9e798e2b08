"""A run in git, where it stays when a later run has replaced it in the working tree."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trackhub.plugin import RunInfo, TrackerRun
from trackhub_dvclive._store import about, ledger, overview
from trackhub_dvclive._store.repository import RepositoryError, trailer
from trackhub_dvclive._store.saved import EXPERIMENTS

_COMMITS_PER_SEARCH = 500


class Saved(NamedTuple):
    commit: str
    folder: PurePosixPath
    """Relative to DVC's root."""
    contents: ledger.Contents


def find(root: Path, run_id: str) -> Iterator[Saved]:
    """Yield the run as each experiment has it, and then each commit, newest first."""
    listing = ["for-each-ref", "--sort=-committerdate", "--format=%(objectname)", EXPERIMENTS]
    yield from _search(root, _git(root, *listing).decode().split(), run_id)
    commits = _git(root, "rev-list", "--branches", "--tags", "--", f"*{ledger.FILE}")
    yield from _search(root, commits.decode().split(), run_id)


def edit_experiments(root: Path, run: TrackerRun, name: str, tags: Sequence[str], note: str | None) -> bool:
    """Edit the experiments that were saved for this run, and return whether there are any.

    Saving again would take in whatever the user has changed since, so only the run's description is replaced.
    """
    top: RunInfo = run
    while top.parent:
        top = top.parent
    found = False
    for line in _git(root, "for-each-ref", "--format=%(objectname) %(refname)", EXPERIMENTS).splitlines():
        commit, ref = os.fsdecode(line).split(" ", 1)
        text = _git(root, "cat-file", "commit", commit)
        if not text.rstrip().endswith(trailer(top.id).encode()):
            continue
        for _, folder, contents in _search(root, [commit], run.id):
            found = True
            if about.edit(contents, run, name, tags, note):
                files = {ledger.FILE: ledger.encoded(contents), "run.yaml": overview.run_yaml(contents)}
                files |= {} if note is None else {about.NOTE: about.encoded(note)}
                tree = _tree_with(root, commit, {str(folder / file): data for file, data in files.items()})
                text = b"tree " + tree + b"\n" + text.partition(b"\n")[2]
                _git(root, "update-ref", ref, _store(root, "commit", text), commit)
                break
    return found


def _search(root: Path, commits: list[str], run_id: str) -> Iterator[Saved]:
    head = json.dumps({"id": run_id}).removesuffix("}") + ', "version"'
    for first in range(0, len(commits), _COMMITS_PER_SEARCH):
        some = commits[first : first + _COMMITS_PER_SEARCH]
        search = ["grep", "--no-full-name", "--no-color", "-lzF", "-e", head, *some, "--", f"*{ledger.FILE}"]
        for match in _git(root, *search, fine=1).split(b"\0")[:-1]:
            commit, path = os.fsdecode(match).split(":", 1)
            contents = ledger.decoded(_git(root, "cat-file", "blob", f"{commit}:./{path}"))
            if contents and contents["id"] == run_id:
                yield Saved(commit, PurePosixPath(path).parent, contents)


def _tree_with(root: Path, commit: str, files: Mapping[str, bytes]) -> bytes:
    """Return the commit's tree with these files replaced, and the empty ones removed."""
    prefix = os.fsdecode(_git(root, "rev-parse", "--show-prefix").rstrip(b"\n"))
    entries = (
        f"{'100644' if data else '0'} {_store(root, 'blob', data)}\t{prefix}{path}\0"
        for path, data in files.items()
    )
    with tempfile.TemporaryDirectory() as folder:
        index = os.path.join(folder, "index")
        _git(root, "read-tree", commit, index=index)
        _git(root, "update-index", "-z", "--index-info", given=os.fsencode("".join(entries)), index=index)
        return _git(root, "write-tree", index=index).strip()


def _store(root: Path, kind: str, data: bytes) -> str:
    return _git(root, "hash-object", "-w", "-t", kind, "--stdin", given=data).decode().strip()


def _git(root: Path, *arguments: str, given: bytes = b"", index: str | None = None, fine: int = 0) -> bytes:
    environment = {**os.environ, "GIT_INDEX_FILE": index} if index else None
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=root, env=environment, input=given, capture_output=True, check=False
        )
    except OSError as error:
        raise RepositoryError(f"git cannot be run: {error}") from error
    if done.returncode not in (0, fine):
        raise RepositoryError(" ".join(done.stderr.decode(errors="replace").split()))
    return done.stdout
