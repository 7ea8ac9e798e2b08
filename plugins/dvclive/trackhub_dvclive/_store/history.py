"""A run in git, where it stays when a later run has replaced it in the working tree."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trackhub.plugin import RunInfo, TrackerRun
from trackhub_dvclive._sdk import EXPERIMENTS
from trackhub_dvclive._store import about, experiments, ledger, overview
from trackhub_dvclive._store.git import git, own_index

_COMMITS_PER_SEARCH = 500


class Saved(NamedTuple):
    commit: str
    folder: PurePosixPath
    """Relative to DVC's root."""
    contents: ledger.Contents


def find(root: Path, run_id: str) -> Iterator[Saved]:
    """Yield the run as each experiment has it, and then each commit, newest first."""
    listing = ["for-each-ref", "--sort=-committerdate", "--format=%(objectname)", EXPERIMENTS]
    yield from _search(root, git(root, *listing).decode().split(), run_id)
    commits = git(root, "rev-list", "--branches", "--tags", "--", f"*{ledger.FILE}")
    yield from _search(root, commits.decode().split(), run_id)


def edit_experiments(root: Path, run: TrackerRun, name: str, tags: Sequence[str], note: str | None) -> bool:
    """Edit the experiments that were saved for this run, and return whether there are any.

    Saving again would take in whatever the user has changed since, so only the run's description is replaced.
    """
    found = False
    for line in git(root, "for-each-ref", "--format=%(objectname) %(refname)", EXPERIMENTS).splitlines():
        commit, ref = os.fsdecode(line).split(" ", 1)
        text = git(root, "cat-file", "commit", commit)
        if not experiments.is_saved_for(top_of(run).id, text):
            continue
        for _, folder, contents in _search(root, [commit], run.id):
            found = True
            if about.edit(contents, run, name, tags, note):
                files = {ledger.FILE: ledger.encoded(contents), "run.yaml": overview.run_yaml(contents)}
                files |= {} if note is None else about.note_file(note)
                tree = tree_with(root, commit, {str(folder / file): data for file, data in files.items()})
                text = b"tree " + tree + b"\n" + text.partition(b"\n")[2]
                git(root, "update-ref", ref, _store(root, "commit", text), commit)
                break
    return found


def top_of(run: RunInfo) -> RunInfo:
    """Return the run whose experiment holds this one."""
    return top_of(run.parent) if run.parent else run


def _search(root: Path, commits: list[str], run_id: str) -> Iterator[Saved]:
    head = json.dumps({"id": run_id}).removesuffix("}") + ', "version"'
    for first in range(0, len(commits), _COMMITS_PER_SEARCH):
        some = commits[first : first + _COMMITS_PER_SEARCH]
        search = ["grep", "--no-full-name", "--no-color", "-lzF", "-e", head, *some, "--", f"*{ledger.FILE}"]
        for match in git(root, *search, fine=1).split(b"\0")[:-1]:
            commit, path = os.fsdecode(match).split(":", 1)
            contents = ledger.decoded(git(root, "cat-file", "blob", f"{commit}:./{path}"))
            if contents and contents["id"] == run_id:
                yield Saved(commit, PurePosixPath(path).parent, contents)


def tree_with(root: Path, commit: str, files: Mapping[str, bytes]) -> bytes:
    """Return the commit's tree with these files replaced, and the empty ones removed."""
    prefix = os.fsdecode(git(root, "rev-parse", "--show-prefix").rstrip(b"\n"))
    entries = (
        f"{'100644' if data else '0'} {_store(root, 'blob', data)}\t{prefix}{path}\0"
        for path, data in files.items()
    )
    with own_index() as index:
        git(root, "read-tree", commit, variables=index)
        git(root, "update-index", "-z", "--index-info", given=os.fsencode("".join(entries)), variables=index)
        return git(root, "write-tree", variables=index).strip()


def _store(root: Path, kind: str, data: bytes) -> str:
    return git(root, "hash-object", "-w", "-t", kind, "--stdin", given=data).decode().strip()
