"""Asking the installed sources what a folder, a file or a URI holds."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.files import is_inside
from trackhub._base.messages import describe
from trackhub._importing import tables
from trackhub._importing.installed import load_sources
from trackhub._importing.names import folder_name
from trackhub._importing.trainer_logs import TrainerLogs
from trackhub.sources import Damage, FoundRun, LeftOut

_URI = re.compile(r"[a-zA-Z][\w+.-]+:.*|databricks", re.DOTALL)
_VAGUE_FILE = re.compile(
    r"(train(ing)?[-_.]?)?(|logs?|progress|metrics|history|results?|scalars)", re.IGNORECASE
)
# These folders are large, and anything in them that looks like a run is a library's sample, or trackhub's own.
_NOT_SEARCHED = {".git", ".trackhub", "node_modules", "site-packages", "__pycache__"}


class Finding(NamedTuple):
    run: FoundRun
    root: Path | None
    """The folder that no path may leave. None for a URI."""


class Search:
    def __init__(self, step_column: str | None = None) -> None:
        self.left_out: Counter[str] = Counter()
        self.damage: list[str] = []
        self._step_column = step_column
        self._searched: set[Path] = set()
        self._files: set[Path] = set()
        """The files that the user named as arguments."""
        self._manager = load_sources()
        self._manager.register(TrainerLogs())
        self._sources = [source for _, source in self._manager.list_name_plugin()]

    @property
    def formats(self) -> list[str]:
        return [name for source in self._sources for name in getattr(source, "formats", ())]

    def find(self, argument: str) -> Iterator[Finding]:
        """Find the runs in a folder, file or URI. Raises `SetupError` at once if `argument` is none of these."""
        path = Path(os.path.realpath(os.path.expanduser(argument)))
        if os.path.isdir(path):
            return self._walk(path)
        if os.path.isfile(path):
            self._files.add(path)
            return self._file(path)
        if _URI.fullmatch(argument):
            return (Finding(run, None) for run in self._ask("find_at_uri", argument, uri=argument))
        raise SetupError(f"There is no file or folder {argument}.")

    def _file(self, path: Path) -> Iterator[Finding]:
        names = [path.name]
        # With --step, a trainer's own CSV file is read as any other table.
        only_trackers = bool(self._step_column) and path.suffix == ".csv"
        yield from self._in_folder(path.parent, path.parent, names, only_trackers=only_trackers)
        if names:
            found = self._guarded(path, lambda: tables.find(path, self._step_column))
            yield from (Finding(self._named_apart(run, path), path.parent) for run in found)

    def _named_apart(self, run: FoundRun, path: Path) -> FoundRun:
        """Name a table after its file. Use the folder's name if the file's is vague, or shared by another argument."""
        if run.name != path.stem or path.parent == Path.cwd():
            return run
        folder = folder_name(path.parent)
        others = [each for each in self._files if each != path]
        if _VAGUE_FILE.fullmatch(path.stem) and all(each.parent != path.parent for each in others):
            return msgspec.structs.replace(run, name=folder)
        if _VAGUE_FILE.fullmatch(path.stem) or any(each.stem == path.stem for each in others):
            return msgspec.structs.replace(run, name=f"{folder}/{path.stem}")
        return run

    def _walk(self, root: Path) -> Iterator[Finding]:
        ahead = [root]
        while ahead:
            folder = ahead.pop()
            if folder in self._searched:
                continue
            self._searched.add(folder)
            try:
                names, subfolders = self._list(root, folder)
            except OSError as error:
                self.damage.append(f"{folder} cannot be searched: {error.strerror}")
                continue
            if "journal" in subfolders and os.path.exists(folder / "journal/0001.journal"):
                continue
            yield from self._in_folder(root, folder, names)
            ahead += [folder / name for name in reversed(names) if name in subfolders]

    def _list(self, root: Path, folder: Path) -> tuple[list[str], set[str]]:
        names, subfolders = [], set()
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink() and not is_inside(root, Path(entry.path)):
                    self.left_out["links that lead out of the source"] += 1
                elif entry.is_file():
                    names.append(entry.name)
                # Do not follow a link to a folder. That folder is searched under its own name.
                elif entry.is_dir(follow_symlinks=False) and entry.name not in _NOT_SEARCHED:
                    names.append(entry.name)
                    subfolders.add(entry.name)
        return sorted(names), subfolders

    def _in_folder(
        self, root: Path, folder: Path, names: list[str], *, only_trackers: bool = False
    ) -> Iterator[Finding]:
        asked = self._sources[:-1] if only_trackers else self._sources
        arguments = {"folder": folder, "names": names, "inside": lambda path: is_inside(root, path)}
        for run in self._ask("find_in_folder", folder, asked, **arguments):
            if run.name == folder.name:
                run = msgspec.structs.replace(run, name=folder_name(folder))
            yield Finding(run, root)

    def _ask(
        self, hook: str, place: object, asked: list[object] | None = None, **arguments: Any
    ) -> Iterator[FoundRun]:
        # Ask one source at a time: each sees only the names that the others left, and its errors affect no other.
        methods = {each.plugin: each for each in getattr(self._manager.hook, hook).get_hookimpls()}
        for source in self._sources if asked is None else asked:
            if method := methods.get(source):
                given = [arguments[name] for name in method.argnames]
                yield from self._guarded(place, lambda: method.function(*given))  # noqa: B023

    def _guarded(self, place: object, find: Callable[[], Iterable[Any] | None]) -> Iterator[FoundRun]:
        try:
            for found in find() or ():
                if isinstance(found, LeftOut):
                    self.left_out[found.kind] += found.count
                elif isinstance(found, Damage):
                    self.damage.append(found.message)
                else:
                    yield found
        except Exception as error:
            self.damage.append(explain(place, error))


def explain(place: object, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{place} cannot be read without {error.name}. Install the package that provides it."
    return f"{place} cannot be read: {describe(error)}"
