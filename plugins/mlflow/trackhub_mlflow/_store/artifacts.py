"""Files, models and checkpoints.

A version is pointed at when its upload is whole, and only then is a replaced checkpoint deleted.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from trackhub.plugin import Artifact, NameMap, RecordRejected, safe_name
from trackhub_mlflow._format import names, pointers, tags
from trackhub_mlflow._format.pointers import Pointer
from trackhub_mlflow._store import logged_models
from trackhub_mlflow._store.registry import Registry
from trackhub_mlflow._store.run import StoredRun

NAME_BYTES = 240
_FILE_SLOTS = (None, "newest")
"""Any other slot is a checkpoint's."""


class Artifacts:
    """Each version is looked for in the store, whatever the tags say, so that one that was deleted is restored."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._files = run.files
        self._registry = Registry(run)
        self._file_name = NameMap(run.info, names.repair_file_name, max_bytes=NAME_BYTES)

    def log(self, artifact: Artifact) -> None:
        self._run.refresh()
        if artifact.slot not in _FILE_SLOTS:
            self._log_checkpoint(artifact)
        elif _is_model(artifact) or _aliases(artifact) or not self._log_in_place(artifact):
            self._log_version(artifact)

    def register_checkpoints(self, started: float, status: str | None) -> None:
        """Register an attempt's final checkpoints only, since a registered version is never deleted.

        Work that an earlier release deferred has no status.
        """
        self._run.refresh()
        has_failed = (status or self._run.latest.info.status.lower()) == "failed"
        models = [
            each
            for each in pointers.current(self._run.tags)
            if not each.path.startswith(("files/", "versions/"))
        ]
        # The best goes last, so that it is also the registry's latest.
        for pointer in sorted(models, key=lambda each: (each.slot == "best", each.name)):
            if pointer.slot not in _FILE_SLOTS and pointer.logged[0] <= started:
                self._registry.register_checkpoint(pointer, has_failed=has_failed)
        if models and not any(map(self._registry.model_name, models)):
            known = ", ".join(sorted({repr(each.name) for each in models}))
            self._run.info.warn(
                f"Nothing is registered: register_models names none of this run's models, {known}."
            )

    def take_back_checkpoints(self, slots: Iterable[Sequence[str]], step: int, started: float) -> None:
        """Empty each (name, slot) that has not been filled since the rewind. Its files stay until it is."""
        self._run.refresh()
        for name, slot in slots:
            if text := self._run.tags.get(tag := self._alias_tag(name, slot)):
                pointer = pointers.parsed(text)
                if pointer.step > step and pointer.logged[0] < started:
                    self._run.delete_tag(tag)

    def folder_of(self, artifact: Artifact) -> str | None:
        """Return what the registry can point at. A plain file will not do, since its next version replaces it."""
        for kind in ("checkpoints",) if artifact.slot not in _FILE_SLOTS else ("models", "versions"):
            if entry := self._files.entry(path := self._version_path(kind, artifact)):
                return path if entry.is_folder else posixpath.dirname(path)
        return None

    def _log_in_place(self, artifact: Artifact) -> bool:
        """Return False if the store cannot replace what is there."""
        root = f"files/{self._file_name(artifact.name)}"
        is_root = artifact.path.name == artifact.name or artifact.path.is_dir()
        path = root if is_root else f"{root}/{self._file_name(artifact.path.name)}"
        pointer, files = self._plan(artifact, path)
        previous = self._holder(artifact, None)
        others = (
            pointers.newest(self._run.tags, artifact.name, slot)
            for slot in _FILE_SLOTS
            if slot != artifact.slot
        )
        if any(other and other.path.startswith("files/") for other in others):
            return False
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
            self._files.put_files(files, share=artifact.is_snapshot)
        self._point(None, artifact, pointer)
        return True

    def _log_version(self, artifact: Artifact) -> None:
        is_model = _is_model(artifact)
        pointer, files = self._plan(
            artifact, self._version_path("models" if is_model else "versions", artifact)
        )
        self._upload(artifact, pointer, files)
        aliases = [alias for alias in _aliases(artifact) if self._point(alias, artifact, pointer)]
        self._point(None, artifact, pointer)
        if is_model and logged_models.is_mlflow_model(artifact):
            inner = {posixpath.relpath(path, pointer.path): file for path, file in files.items()}
            logged_models.add(self._run, artifact, inner)
        if is_model:
            self._registry.register_model(pointer, aliases, artifact.metadata)

    def _log_checkpoint(self, artifact: Artifact) -> None:
        pointer, files = self._plan(artifact, self._version_path("checkpoints", artifact))
        previous = self._holder(artifact, artifact.slot)
        if previous and previous.is_newer_than(artifact):
            return
        self._upload(artifact, pointer, files)
        self._run.refresh()
        if not self._point(artifact.slot, artifact, pointer):
            self._delete([pointer.parent])
            return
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
            is_pristine=logged_models.is_mlflow_model(artifact)
            and not any(map(logged_models.is_left_by_loading, files)),
            renamed_inside=any(self._file_name(part) != part for parts in inner for part in parts),
            step=artifact.step,
            logged=list(artifact.order),
            metadata=artifact.metadata if artifact.slot not in _FILE_SLOTS else {},
        )
        if not self._fits(pointer):
            pointer = msgspec.structs.replace(pointer, metadata={})
        if not self._fits(pointer):
            raise RecordRejected(f"The artifact name {artifact.name[:80]!r}... is too long for MLflow.")
        # Decoded again, so that it compares equal to the same pointer read from a tag.
        return pointers.parsed(pointer.text), files

    def _fits(self, pointer: Pointer) -> bool:
        entry = tags.text({pointers.key(pointer.name, pointer.slot): msgspec.to_builtins(pointer)})
        return self._run.fitted(entry) == entry

    def _upload(
        self, artifact: Artifact, pointer: Pointer, files: Mapping[str, Path], *, replacing: bool = False
    ) -> None:
        self._files.put_files(files, share=artifact.is_snapshot, replacing=replacing)
        if (artifact.metadata and not pointer.metadata) or artifact.type not in ("file", "model"):
            about = {"path": pointer.path, "type": artifact.type, "metadata": artifact.metadata}
            self._files.put_json(
                about, f"metadata/{self._file_name(artifact.name)}/{_version(artifact)}.json"
            )

    def _holder(self, artifact: Artifact, alias: str | None) -> Pointer | None:
        if alias is None:
            return pointers.newest(self._run.tags, artifact.name, artifact.slot)
        text = self._run.tags.get(self._alias_tag(artifact.name, alias))
        return pointers.parsed(text) if text else None

    def _alias_tag(self, name: str, alias: str) -> str:
        name = safe_name(name, lambda text: self._run.repair_key(text.replace("/", "_")), max_bytes=160)
        alias = safe_name(alias, lambda text: re.sub(r"[^\w-]", "_", text), max_bytes=64)
        return safe_name(f"{names.ALIAS}{name}.{alias}", str, max_bytes=self._run.store.limits.tag_key_length)

    def _point(self, alias: str | None, artifact: Artifact, pointer: Pointer) -> bool:
        """Give the alias to a version, unless a newer one has it."""
        holder = self._holder(artifact, alias)
        if holder and holder.is_newer_than(artifact):
            return False
        if alias is None:
            self._run.note(
                tags.FILES, {pointers.key(pointer.name, pointer.slot): msgspec.to_builtins(pointer)}
            )
        else:
            self._run.set_tags({self._alias_tag(pointer.name, alias): pointer.text})
        return True

    def _delete(self, paths: Iterable[str]) -> bool:
        if not (deleted := all(map(self._files.delete, paths))):
            # The right to log does not always come with the right to delete.
            self._run.info.warn(
                "MLflow does not let this user delete files, so replaced ones stay in the run."
            )
        return deleted


def _aliases(artifact: Artifact) -> list[str]:
    return [alias for alias in artifact.aliases if alias != artifact.slot]


def _is_model(artifact: Artifact) -> bool:
    return not artifact.slot and (artifact.type == "model" or logged_models.is_mlflow_model(artifact))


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
            yield from _files(inner, above | {path.resolve()})
