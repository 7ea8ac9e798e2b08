"""Files, models and checkpoints, as `artifacts/<key>/<file>`.

The folder holds the newest version of each, and older ones for as long as they have an alias.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from trackhub.plugin import Artifact, RunInfo, VersionRank, copy, digest, safe_name
from trackhub_dvclive._store.ledger import Ledger, Version, pointer_files, remove

_DRAFT = "artifacts/.draft.tmp"
# Keeps `git add` from taking the weights during training, before DVC has cached them.
_GITIGNORE = b"/*\n!/*.dvc\n!/.gitignore\n"


class ArtifactWriter:
    def __init__(self, ledger: Ledger, *, in_repository: bool) -> None:
        self._in_repository = in_repository
        self._ledger = ledger
        self._folder = ledger.folder

    def versions(self, artifact: Artifact) -> list[Version]:
        return [each for each in self._ledger.versions(artifact.name) if each["slot"] == artifact.slot]

    def is_intact(self, version: Version, artifact: Artifact) -> bool:
        path = self._folder / version["path"]
        return path.exists() and digest(path) == digest(artifact.path)

    @contextlib.contextmanager
    def drafted(self, artifact: Artifact) -> Iterator[None]:
        """Copy the files for `write` or `restore`. That is slow, so it is done before any lock is taken."""
        remove(self._folder, _DRAFT)
        try:
            copy(artifact.path, self._folder / _DRAFT, share=artifact.is_snapshot)
            yield
        finally:
            # Half a copy may be what has filled the disk.
            remove(self._folder, _DRAFT)

    def restore(self, version: Version) -> None:
        self.note_cached([version], False)
        self._place(version["path"])

    def note_cached(self, versions: list[Version], is_cached: bool) -> None:
        for version in versions:
            version["cached"] = is_cached
            self._ledger.set_versions(version["name"], self._ledger.versions(version["name"]))
        self._ledger.commit(compact=is_cached)

    def write(self, artifact: Artifact, rank: VersionRank) -> Version:
        earlier = self.versions(artifact)
        # The newest version stays, whether it has an alias or not.
        older = earlier if rank.is_newest else earlier[:-1]
        replaced = [each for each in older if set(each["aliases"]) <= set(rank.aliases)]
        if artifact.slot:
            replaced = earlier
        key = earlier[-1]["key"] if earlier else self._free_key(artifact)
        path = self._free_path(key, _file_name(artifact.path), replaced)

        self._ledger.announce([path, *pointer_files(path)])
        self._place(path)

        versions = self._ledger.versions(artifact.name)
        for each in versions:
            each["aliases"] = [alias for alias in each["aliases"] if alias not in rank.aliases]
        version = Version(
            name=artifact.name,
            slot=artifact.slot,
            key=key,
            path=path,
            order=[*artifact.order, artifact.id.position],
            source=artifact.id.source,
            type=artifact.type,
            aliases=rank.aliases,
            metadata={"step": artifact.step, **artifact.metadata},
            cached=False,
        )
        versions.insert(len(versions) if rank.is_newest else versions.index(earlier[-1]), version)
        self._ledger.set_versions(artifact.name, versions)
        self.remove(replaced)
        return version

    def remove(self, versions: list[Version]) -> None:
        """The files go only once the ledger no longer lists them, and unless another version has their path."""
        for gone in versions:
            others = [each for each in self._ledger.versions(gone["name"]) if each is not gone]
            self._ledger.set_versions(gone["name"], others)
        self._ledger.announce(
            file for each in versions for file in (each["path"], *pointer_files(each["path"]))
        )
        self._ledger.sweep()

    def definitions(self) -> dict[str, dict[str, Any]]:
        """Return the entries for dvc.yaml, with paths within the folder."""
        versions = self._ledger.artifacts
        newest = {version["key"]: version for version in versions}
        older = {
            _legal(f"{each['key']}-{each['aliases'][0]}"): each
            for each in versions
            if each is not newest[each["key"]] and each["aliases"]
        }
        return {key: _definition(version) for key, version in {**older, **newest}.items()}

    def _place(self, path: str) -> None:
        draft, target = self._folder / _DRAFT, self._folder / path
        remove(self._folder, f"{path}.dvc")
        if target.is_dir() or draft.is_dir():
            remove(self._folder, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if self._in_repository:
            (target.parent / ".gitignore").write_bytes(_GITIGNORE)
        os.replace(draft, target)

    def _free_key(self, artifact: Artifact) -> str:
        """As in DVCLive, "model.pt" is known as "model"."""
        ending = f"-{artifact.slot}" if artifact.slot else ""
        plain, whole = _legal(_stem(artifact.name) + ending), _legal(artifact.name + ending)
        keys = itertools.chain([plain, whole], (f"{whole}-{number}" for number in itertools.count(2)))
        return next(key for key in keys if not self._ledger.keys[key.lower()])

    def _free_path(self, key: str, file_name: str, replaced: list[Version]) -> str:
        reusable = {PurePosixPath(version["path"]).parent.as_posix() for version in replaced}
        numbered = (f"artifacts/{key}.{number}" for number in itertools.count(2))
        places = itertools.chain([f"artifacts/{key}"], numbered)
        place = next(each for each in places if each in reusable or not os.path.lexists(self._folder / each))
        return f"{place}/{file_name}"


def warn_if_renamed(run: RunInfo, version: Version) -> None:
    name, key = version["name"], version["key"]
    expected = "-".join(filter(None, [_stem(name), version["slot"]]))
    if key != expected and not run.state.get("renamed_artifact"):
        run.state["renamed_artifact"] = True
        run.warn(
            f"The artifact {name!r} is listed as {key!r}, because DVC cannot take its name or has it already. "
            "Other such names are changed in the same way."
        )


def _stem(name: str) -> str:
    return re.sub(r"\.[A-Za-z][A-Za-z0-9]*$", "", name)


def _legal(name: str) -> str:
    """DVC's registry takes letters and digits, with "-" and "_" between them."""
    return safe_name(name, lambda name: re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-_"), max_bytes=100)


def _file_name(path: Path) -> str:
    """Keep DVC and git from reading a copy as one of their own files."""
    is_special = re.fullmatch(r".*\.dvc|dvc\.(yaml|lock)|Dvcfile|\.(git|dvc)(ignore|attributes)?", path.name)
    # There has to be room for ".dvc".
    return safe_name(f"{path.name}.copy" if is_special else path.name, str, max_bytes=250)


def _definition(version: Version) -> dict[str, Any]:
    labels = {"labels": version["aliases"]} if version["aliases"] else {}
    return {"path": version["path"], "type": version["type"], **labels, "meta": version["metadata"]}
