"""Files, models and checkpoints.

A tag points at the version that is the newest of a name, and one at the holder of each alias. It is set
when the upload is whole, and only then is a replaced checkpoint deleted.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from trackhub.plugin import Artifact, NameMap, RecordRejected, safe_name
from trackhub_mlflow._format import names
from trackhub_mlflow._store.logged_models import LoggedModels
from trackhub_mlflow._store.registry import Registry
from trackhub_mlflow._store.run import StoredRun

NAME_BYTES = 240
_NEWEST = "trackhub.artifact."
_ALIAS = "trackhub.alias."


class Pointer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: str
    name: str
    slot: str | None = None
    is_folder: bool = False
    is_empty: bool = False
    renamed_inside: bool = False
    step: int
    logged: list[int | float]
    """`Artifact.order`. In format 1 the second number is the time at which it was logged, and so a float."""
    metadata: Mapping[str, Any] = {}
    """Kept for checkpoints only, which are registered at the end of the attempt, and only if it fits."""

    @property
    def parent(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def folder(self) -> str:
        return self.path if self.is_folder else self.parent

    def is_newer_than(self, artifact: Artifact) -> bool:
        started, place = self.logged
        if started == artifact.order[0] and isinstance(place, float):
            # The step is asked too, since the clock may have gone back.
            return place > artifact.time and self.step >= artifact.step
        return (started, place) > artifact.order


def pointers(tags: Mapping[str, str]) -> Iterator[Pointer]:
    """Yield the newest version per name and slot."""
    for key, text in tags.items():
        if key.startswith((_NEWEST, _ALIAS)):
            pointer = msgspec.json.decode(text, type=Pointer)
            repairs = (functools.partial(names.repair_key, colons=colons) for colons in (True, False))
            if key in (_tag(pointer.name, pointer.slot, repair) for repair in repairs):
                yield pointer


class Artifacts:
    """Each version is looked for in the store, whatever the tags say, so that one that was deleted is restored."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._files = run.files
        self._registry = Registry(run)
        self._models = LoggedModels(run)
        self._file_name = NameMap(run.info, names.repair_file_name, max_bytes=NAME_BYTES)

    def log(self, artifact: Artifact) -> None:
        self._run.refresh()
        if artifact.slot:
            self._log_checkpoint(artifact)
        elif artifact.type == "model" or artifact.aliases or not self._log_in_place(artifact):
            self._log_version(artifact)

    def register_checkpoints(self, started: float) -> None:
        """Register an attempt's final checkpoints only, since a registered version is never deleted."""
        self._run.refresh()
        # The best goes last, so that it is also the registry's latest.
        for pointer in sorted(pointers(self._run.tags), key=lambda each: each.slot == "best"):
            if pointer.slot and pointer.logged[0] <= started:
                self._registry.register(pointer.name, pointer.folder, [pointer.slot], pointer.metadata)

    def _log_in_place(self, artifact: Artifact) -> bool:
        """Return False if the store cannot replace what is there."""
        root = f"files/{self._file_name(artifact.name)}"
        is_root = artifact.path.name == artifact.name or artifact.path.is_dir()
        path = root if is_root else f"{root}/{self._file_name(artifact.path.name)}"
        pointer, files = self._plan(artifact, path)
        previous = self._holder(artifact.name, None)
        if previous and previous.is_newer_than(artifact):
            return True
        if previous and previous != pointer and not self._files.can_replace:
            return False
        there = self._files.entry(root) if previous else None
        if there and there.is_folder == (root in files) and not self._files.delete(root):
            return False
        self._upload(artifact, pointer, files, replacing=previous != pointer)
        leftovers = self._files.below(root).keys() - files if there and root not in files else ()
        # MLflow 2.13 deletes only folders.
        if not all(map(self._files.delete, leftovers)) and self._delete([root]):
            self._files.put_files(files)
        self._point(None, artifact, pointer)
        return True

    def _log_version(self, artifact: Artifact) -> None:
        is_model = artifact.type == "model"
        pointer, files = self._plan(
            artifact, self._version_path("models" if is_model else "versions", artifact)
        )
        self._upload(artifact, pointer, files)
        aliases = [alias for alias in artifact.aliases if self._point(alias, artifact, pointer)]
        latest = ["latest"] if self._point(None, artifact, pointer) else []
        if is_model:
            self._registry.register(artifact.name, pointer.folder, aliases, artifact.metadata)
            self._models.point(artifact.name, artifact.step, dict.fromkeys(latest + aliases, pointer.path))

    def _log_checkpoint(self, artifact: Artifact) -> None:
        pointer, files = self._plan(artifact, self._version_path("checkpoints", artifact))
        previous = self._holder(artifact.name, artifact.slot)
        if previous and previous.is_newer_than(artifact):
            return
        self._upload(artifact, pointer, files)
        self._run.refresh()
        if not self._point(artifact.slot, artifact, pointer):
            self._delete([pointer.parent])
            return
        self._models.point(artifact.name, artifact.step, {str(artifact.slot): pointer.path})
        kept = pointer.parent
        if self._run.attempts.is_late:
            # Any other folder may be an upload that the newer attempt is in the middle of.
            replaced = {previous.parent} if previous and previous.slot else set()
        else:
            parent = posixpath.dirname(kept)
            replaced = {
                path
                for path in self._files.entries(parent)
                if path.startswith(f"{parent}/{artifact.slot}-step-")
            }
        self._delete(self._registry.unregistered(replaced - {kept}))

    def _version_path(self, kind: str, artifact: Artifact) -> str:
        version = f"{artifact.slot}-{_version(artifact)}" if artifact.slot else _version(artifact)
        return f"{kind}/{self._file_name(artifact.name)}/{version}/{self._file_name(artifact.path.name)}"

    def _plan(self, artifact: Artifact, path: str) -> tuple[Pointer, dict[str, Path]]:
        """Return the pointer to an artifact at `path`, and the local file for each stored path."""
        is_folder = artifact.path.is_dir()
        inner = [file.relative_to(artifact.path).parts for file in _files(artifact.path)]
        files = {
            "/".join([path, *map(self._file_name, parts)]): artifact.path.joinpath(*parts) for parts in inner
        }
        pointer = Pointer(
            path=path,
            name=artifact.name,
            slot=artifact.slot,
            is_folder=is_folder,
            is_empty=not files,
            renamed_inside=any(self._file_name(part) != part for parts in inner for part in parts),
            step=artifact.step,
            logged=list(artifact.order),
            metadata=artifact.metadata if artifact.slot else {},
        )
        if self._run.fitted(_text(pointer)) != _text(pointer):
            pointer = msgspec.structs.replace(pointer, metadata={})
        if self._run.fitted(encoded := _text(pointer)) != encoded:
            raise RecordRejected(f"The artifact name {artifact.name[:80]!r}... is too long for MLflow.")
        # Decoded again, so that it compares equal to the same pointer read from a tag.
        return msgspec.json.decode(encoded, type=Pointer), files

    def _upload(
        self, artifact: Artifact, pointer: Pointer, files: Mapping[str, Path], *, replacing: bool = False
    ) -> None:
        self._files.put_files(files, replacing=replacing)
        if (artifact.metadata and not pointer.metadata) or artifact.type not in ("file", "model"):
            about = {"path": pointer.path, "type": artifact.type, "metadata": artifact.metadata}
            self._files.put_json(
                about, f"metadata/{self._file_name(artifact.name)}/{_version(artifact)}.json"
            )

    def _holder(self, name: str, alias: str | None) -> Pointer | None:
        text = self._run.tags.get(_tag(name, alias, self._run.repair_key))
        return msgspec.json.decode(text, type=Pointer) if text else None

    def _point(self, alias: str | None, artifact: Artifact, pointer: Pointer) -> bool:
        """Give the alias to a version, unless a newer one has it."""
        holder = self._holder(pointer.name, alias)
        if holder and holder.is_newer_than(artifact):
            return False
        self._run.set_tags({_tag(pointer.name, alias, self._run.repair_key): _text(pointer)})
        return True

    def _delete(self, paths: Iterable[str]) -> bool:
        if not (deleted := all(map(self._files.delete, paths))):
            # The right to log does not always come with the right to delete.
            self._run.info.warn(
                "MLflow does not let this user delete files, so replaced ones stay in the run."
            )
        return deleted


def _text(pointer: Pointer) -> str:
    return msgspec.json.encode(pointer).decode()


def _tag(name: str, alias: str | None, repair_key: Callable[[str], str]) -> str:
    key = safe_name(name, lambda text: repair_key(text.replace("/", "_")), max_bytes=160)
    if alias is None:
        return _NEWEST + key
    alias = safe_name(alias, lambda text: re.sub(r"[^\w-]", "_", text), max_bytes=64)
    return f"{_ALIAS}{key}.{alias}"


def _version(artifact: Artifact) -> str:
    return f"step-{artifact.step}-{names.short_hash(artifact.id)}"


def is_version(folder: str) -> bool:
    """A run that the user made may have other folders beside ours."""
    return bool(re.fullmatch(r"step-\d+-\w+", posixpath.basename(folder)))


def _files(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield a file, or a folder's files. Links are followed, except those that form a loop."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:
        for inner in sorted(path.iterdir()):
            if inner.name != ".trackhub":
                yield from _files(inner, above | {path.resolve()})
