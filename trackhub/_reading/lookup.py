"""Finding recorded runs by what a user types."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._contract.info import Identity
from trackhub._journal.folder import ID_PATTERN, RunFolder
from trackhub._setup import settings as _settings
from trackhub._setup.home import launch_folder, outside_scratch_copy

_MOST_CANDIDATES = 10


def settings_for_reading(
    dir: str | os.PathLike[str] | None,
    *,
    timeout: float | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> _settings.Settings:
    """Load the settings. If no `dir` is set and there is no `.trackhub` here, use the nearest one above."""
    settings = _settings.load(dir=dir, timeout=timeout)
    is_named = dir is not None or os.environ.get("TRACKHUB_DIR", "").strip()
    if (
        is_named
        or settings.dir != outside_scratch_copy(launch_folder() / ".trackhub")
        or os.path.isdir(settings.dir)
    ):
        return settings
    for folder in settings.dir.parent.parents:
        root = folder / ".trackhub"
        # Only the user's own folder is trusted. One that somebody put in /tmp could send this user's keys anywhere.
        if os.path.isdir(root) and root.stat().st_uid == os.geteuid():
            announce(f"using the runs in {root}")
            return msgspec.structs.replace(settings, dir=root)
    return settings


def runs_in(root: Path) -> list[RunFolder]:
    folders = sorted(root.iterdir()) if root.is_dir() else []
    return [RunFolder(path) for path in folders if os.path.isdir(path / "journal")]


def find_run(root: Path, reference: str) -> RunFolder:
    """Find a run by its id, its folder, its name, or else the beginning of its id."""
    candidates = [root / reference] if ID_PATTERN.fullmatch(reference) else []
    for path in (*candidates, Path(reference).expanduser()):
        if os.path.isdir(path / "journal"):
            return RunFolder(path.resolve())
    folders = runs_in(root)
    known = list(_identified(folders))
    named = [folder for folder, identity in known if identity.name == reference]
    if len(named) > 1:
        ids = _some([folder.path.name for folder in named])
        raise SetupError(f"{len(named)} runs are called {reference!r}. Give an id: {ids}")
    found = named or [folder for folder in folders if reference and folder.path.name.startswith(reference)]
    names = {folder.path: identity.name for folder, identity in known}
    if len(found) > 1:
        ids = _some([f"{folder.path.name} ({names.get(folder.path, 'unreadable')})" for folder in found])
        raise SetupError(f"{len(found)} ids begin with {reference!r}. Give more of one: {ids}")
    if not found:
        raise SetupError(
            f"There is no run {reference!r} in {root}. {suggest(reference, set(names.values()))}"
        )
    return found[0]


def _some(candidates: list[str]) -> str:
    return ", ".join(candidates[:_MOST_CANDIDATES]) + (", and more" if candidates[_MOST_CANDIDATES:] else "")


def with_children(folders: Iterable[RunFolder]) -> list[RunFolder]:
    """Add the child runs that lie beside each run, at any depth."""
    found = {folder.path: folder for folder in folders}
    ids = {identity.id for _, identity in _identified(found.values())}
    for root in {path.parent for path in found}:
        for folder, identity in _identified(runs_in(root)):
            ancestor = identity.parent
            while ancestor and ancestor.id not in ids:
                ancestor = ancestor.parent
            if ancestor:
                found.setdefault(folder.path, folder)
    return list(found.values())


def _identified(folders: Iterable[RunFolder]) -> Iterator[tuple[RunFolder, Identity]]:
    for folder in folders:
        with contextlib.suppress(SetupError, OSError):
            yield folder, folder.newest()[1]
