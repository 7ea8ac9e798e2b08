"""`trackhub promote`. DVC's registry is git tags: `model@v1.0.0` makes a version, and `model#prod#1` gives it a stage.

A tag's commit must list the model in dvc.yaml, so the tags go on a commit of their own, on top of the one that holds
the run. The user's branch, index and files stay as they are.
"""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path

from trackhub.plugin import Artifact, SetupError
from trackhub_dvclive._store import dvcyaml, history
from trackhub_dvclive._store.experiments import stand_in_author
from trackhub_dvclive._store.git import commit_of, git


def promote(root: Path, run_id: str, artifact: Artifact, model: str, alias: str | None) -> str:
    # After `dvc init --subdir`, a tag's name begins with that folder.
    folder = _text(root, "rev-parse", "--show-prefix").rstrip("/")
    name = f"{folder}={model}" if folder else model
    mark = f"trackhub-promoted: {run_id} {artifact.id}"
    versions = _tags(root, f"{name}@v*")
    version = next((tag for tag, commit in versions.items() if _message(root, commit).endswith(mark)), None)
    new = {}
    if version:
        commit = versions[version]
    else:
        commit = _commit_listing(root, run_id, artifact, model, f"Register {model}\n\n{mark}\n")
        version = f"{name}@v{_highest(versions, r'@v([0-9]+)') + 1}.0.0"
        new[version] = f"Registering artifact {model} version {version.rpartition('@')[2]}"
    if alias:
        stages = _tags(root, f"{name}#*")
        counter = r"#([0-9]+)$"
        own = [tag for tag in stages if re.match(rf"{re.escape(name)}#{re.escape(alias)}(!|#|$)", tag)]
        newest = max(own, key=lambda tag: _highest({tag: ""}, counter), default=None)
        # A "!" takes a stage away.
        if not (newest and stages[newest] == commit and "!" not in newest):
            new[f"{name}#{alias}#{_highest(stages, counter) + 1}"] = f"Assigning stage {alias} to {version}"
    _create(root, commit, new)
    return f"the git tag {version}" + (f", in the stage {alias}" if alias else "")


def _commit_listing(root: Path, run_id: str, artifact: Artifact, model: str, message: str) -> str:
    parent, path = _saved(root, run_id, artifact)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "dvc.yaml")
        if git(root, "ls-tree", parent, "--", file.name):
            file.write_bytes(git(root, "cat-file", "blob", f"{parent}:./{file.name}"))
        meta = {"run": run_id, "step": artifact.step, **artifact.metadata}
        dvcyaml.list_model(file, model, {"path": path, "type": "model", "meta": meta})
        tree = history.tree_with(root, parent, {file.name: file.read_bytes()}).decode()
    return _text(root, *stand_in_author(root), "commit-tree", tree, "-p", parent, given=message)


def _saved(root: Path, run_id: str, artifact: Artifact) -> tuple[str, str]:
    """Return a commit that has this version in DVC's cache, and the version's path."""
    for commit, place, contents in history.find(root, run_id):
        for each in contents["artifacts"]:
            record = each.get("source", artifact.id.source), each["order"][-1]
            key = each["name"], each["slot"], each["metadata"].get("step")
            path = str(place / each["path"])
            is_same = key == (artifact.name, artifact.slot, artifact.metadata.get("step", artifact.step))
            if (
                is_same
                and record == artifact.id
                and (each["cached"] or git(root, "ls-tree", commit, "--", path))
            ):
                return commit, path
    raise SetupError(
        "DVC can register only a version that is in a commit or an experiment, and this one is not. Commit the run's "
        "folder. Of an artifact's older versions, the folder keeps only those with an alias."
    )


def _create(root: Path, commit: str, tags: dict[str, str]) -> None:
    """Make annotated tags, all or none."""
    tagger = _text(root, *stand_in_author(root), "var", "GIT_COMMITTER_IDENT")
    lines = []
    for tag, message in tags.items():
        made = _text(
            root, "mktag", given=f"object {commit}\ntype commit\ntag {tag}\ntagger {tagger}\n\n{message}\n"
        )
        lines.append(f"create refs/tags/{tag} {made}\n")
    _text(root, "update-ref", "--stdin", given="".join(lines))


def _tags(root: Path, pattern: str) -> dict[str, str]:
    """Return each tag's commit."""
    names = _text(root, "tag", "--list", "--no-column", pattern).splitlines()
    return {name: commit for name in names if (commit := commit_of(root, f"refs/tags/{name}^{{commit}}"))}


def _highest(tags: dict[str, str], number: str) -> int:
    return max((int(found[1]) for tag in tags if (found := re.search(number, tag))), default=0)


def _message(root: Path, commit: str) -> str:
    return _text(root, "cat-file", "commit", commit)


def _text(root: Path, *arguments: str, given: str = "") -> str:
    return os.fsdecode(git(root, *arguments, given=os.fsencode(given))).strip()
