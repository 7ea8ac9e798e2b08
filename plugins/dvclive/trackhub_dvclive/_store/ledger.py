"""`trackhub.json`, which says which run a folder belongs to, and how much of that run it holds.

Writing this file is what commits a write. Bytes of a series beyond its recorded size, and files listed
as loose, belong to a write that a crash cut short; their records come again.

The first line is the whole ledger. While a run with a large ledger is delivered, each further line is a commit:
the fields that changed, and under "artifacts" all versions of each name that changed.
"""

import contextlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict, cast

from trackhub.plugin import RunRefused, in_worker, write_atomically

FILE = "trackhub.json"
VERSION = 1
IMAGES = "plots/images"
# A ledger up to this size is rewritten at each commit, which takes no longer than appending.
_SMALL_BYTES = 16_000


class Series(TypedDict):
    stored: str
    size: int
    ordered: bool  # no step is lower than the one before
    latest: list[Any] | None  # [step, value], of the highest step


class _GalleryAdditions(TypedDict, total=False):
    suffixes: list[str]  # of the files that every value has


class Gallery(_GalleryAdditions):
    stored: str
    positions: dict[str, int]
    curve_step: int | None


class _VersionAdditions(TypedDict, total=False):
    source: str  # of the record


class Version(_VersionAdditions):
    name: str
    slot: str | None
    key: str
    path: str
    order: list[Any]  # `Artifact.order` and the record's position
    type: str
    aliases: list[str]
    metadata: dict[str, Any]
    cached: bool


class _ContentsAdditions(TypedDict, total=False):
    inputs: list[dict[str, Any]]  # the fields of each `Input`
    about: dict[str, float]  # for each text, when the attempt that wrote it started
    edits: list[float]  # when each attempt of `trackhub edit` started
    axes: dict[str, str]  # by pattern
    tables: list[str]  # the files of growing tables


class Contents(_ContentsAdditions):
    id: str
    version: int
    parent: str | None
    attempt: float  # when the newest attempt started
    run: dict[str, Any]
    params: dict[str, Any]
    changed_params: dict[str, list[Any]]
    summary: dict[str, float | str]
    positions: dict[str, int]
    rewinds: list[list[float]]  # [start of the attempt, time, step]
    series: dict[str, Series]
    media: dict[str, Gallery]
    plots: dict[str, dict[str, Any] | None]
    artifacts: list[Version]
    native: list[str]
    loose: list[str]


def empty(run_id: str, parent: str | None) -> Contents:
    return Contents(
        id=run_id,
        version=VERSION,
        parent=parent,
        attempt=0.0,
        run={},
        params={},
        changed_params={},
        summary={},
        positions={},
        rewinds=[],
        series={},
        media={},
        plots={},
        artifacts=[],
        native=[],
        loose=[],
    )


def holder(folder: Path) -> str | None:
    """Return the id of the run in a folder, without reading the whole ledger."""
    try:
        with (folder / FILE).open("rb") as reader:
            match = re.match(rb'\s*\{\s*"id":\s*"([^"]+)"', reader.read(128))
    except OSError:
        return None
    return match[1].decode(errors="replace") if match else None


def read(folder: Path) -> Contents | None:
    """Return None where there is no ledger that this release can read."""
    try:
        return decoded((folder / FILE).read_bytes())
    except OSError:
        return None


def encoded(contents: Contents) -> bytes:
    return json.dumps(contents).encode() + b"\n"


def decoded(data: bytes) -> Contents | None:
    try:
        text = data.decode("utf-8-sig").lstrip()
        contents, end = json.JSONDecoder().raw_decode(text)
        if not isinstance(contents, dict) or contents.get("version") != VERSION:
            return None
        versions = _by_name(contents["artifacts"])
        # What follows the last newline is nothing, or a commit that a crash cut short.
        for commit in map(json.loads, filter(str.strip, text[end:].split("\n")[:-1])):
            versions |= commit.pop("artifacts")
            contents |= commit
    except ValueError:
        return None
    return cast(Contents, contents | {"artifacts": _listed(versions)})


def _by_name(versions: Iterable[Version]) -> dict[str, list[Version]]:
    by_name: dict[str, list[Version]] = {}
    for version in versions:
        by_name.setdefault(version["name"], []).append(version)
    return by_name


def _listed(by_name: dict[str, list[Version]]) -> list[Version]:
    return [version for versions in by_name.values() for version in versions]


def status(folder: Path) -> str | None:
    contents = read(folder)
    return contents["run"].get("status") if contents else None


class Ledger:
    """An open ledger. The artifacts are kept apart from `contents`, so that no commit takes time for each."""

    def __init__(self, folder: Path, contents: Contents) -> None:
        self.folder = folder
        self.contents: Contents = {**contents, "artifacts": []}
        self.unsynced: set[str] = set()
        """Files that must reach the disk before the ledger, or a power cut would lose their records for good."""
        self.keys: Counter[str] = Counter()
        """How many versions have each key, in lower case."""
        self._files: Counter[str] = Counter()
        self._versions: dict[str, list[Version]] = {}
        self._changed_versions: dict[str, list[Version]] = {}
        self._committed: dict[str, str] = {}
        self._room_to_append = 0
        self._on_disk = self._size_and_head()
        for name, versions in _by_name(contents["artifacts"]).items():
            self.set_versions(name, versions)

    @classmethod
    def load(cls, folder: Path) -> "Ledger":
        contents = read(folder)
        if contents is None:
            raise RunRefused(
                f"{folder / FILE} is damaged or from a newer release. Upgrade, or move the folder away."
            )
        return cls(folder, contents)

    @property
    def artifacts(self) -> list[Version]:
        return _listed(self._versions)

    def versions(self, name: str) -> list[Version]:
        return list(self._versions.get(name, ()))

    def set_versions(self, name: str, versions: list[Version]) -> None:
        """Call this also after changing a version in place, or the next commit may leave the change out."""
        for sign, listed in ((-1, self.versions(name)), (1, versions)):
            for version in listed:
                self.keys[version["key"].lower()] += sign
                for file in (version["path"], *pointer_files(version["path"])):
                    self._files[file] += sign
        self._versions[name] = self._changed_versions[name] = versions

    def check(self) -> None:
        if self._size_and_head() != self._on_disk:
            raise RuntimeError(f"{self.folder} was changed or removed by another program.")

    def commit(self, *, compact: bool = False) -> None:
        """With `compact`, leave the file as one line. It is also rewritten whenever it has doubled."""
        # An inline tracker commits at each step, and training must not wait for the disk.
        for path in self.unsynced if in_worker() else ():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        self.unsynced.clear()
        fields = {key: json.dumps(value) for key, value in self.contents.items()}
        changed = {
            key: each for key, each in self.contents.items() if fields[key] != self._committed.get(key)
        }
        if not (changed or self._changed_versions or compact):
            return
        if self._room_to_append > 0 and not compact:
            self._append(json.dumps({**changed, "artifacts": self._changed_versions}).encode() + b"\n")
        else:
            self._rewrite(encoded({**self.contents, "artifacts": self.artifacts}))
        self._committed, self._changed_versions, self._on_disk = fields, {}, self._size_and_head()

    def announce(self, paths: Iterable[str]) -> None:
        """Record files before they are made, so that after a crash they are not taken for the user's."""
        self.contents["loose"] = list(paths)
        self.commit()

    def sweep(self) -> None:
        """Remove the loose files that no artifact refers to."""
        if not self.contents["loose"]:
            return
        for path in self.contents["loose"]:
            # A file that is left over in a locked artifacts folder is no reason to hold up points.
            harmless = [OSError] if path.startswith("artifacts/") else []
            with contextlib.suppress(*harmless):
                if not self._files[path]:
                    remove(self.folder, path)
        self.announce([])

    def _append(self, line: bytes) -> None:
        # If this fails, nothing may follow half a line.
        room, self._room_to_append = self._room_to_append, 0
        with (self.folder / FILE).open("ab") as file:
            file.write(line)
            if in_worker():
                file.flush()
                os.fsync(file.fileno())
        self._room_to_append = room - len(line)

    def _rewrite(self, data: bytes) -> None:
        if (len(data), data) != self._on_disk:
            write_atomically(self.folder / FILE, data)
        self._room_to_append = len(data) if len(data) > _SMALL_BYTES else 0

    def _size_and_head(self) -> tuple[int, bytes] | None:
        try:
            with (self.folder / FILE).open("rb") as file:
                return os.fstat(file.fileno()).st_size, file.read(_SMALL_BYTES)
        except FileNotFoundError:
            return None


def remove(folder: Path, relative: str) -> None:
    """Remove a file or folder, and the folders below `folder` that this leaves empty."""
    path = folder / relative
    # The ledger travels through git, so its paths are not trusted.
    if path.name in ("", "..") or not path.parent.resolve().is_relative_to(folder.resolve()):
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
    for parent in path.parents:
        if parent == folder:
            break
        # Listing the folder instead, for each of its files, would take quadratic time.
        try:
            parent.rmdir()
        except OSError:
            break


def media_files(folder: Path, stored: str) -> Iterator[Path]:
    for top in (folder / "plots/images" / stored, folder / "media" / stored):
        for place in (top, *top.glob("~*")):
            yield from (path for path in place.glob("*.*") if path.stem.isdigit() and path.is_file())


def run_files(folder: Path) -> list[str]:
    """List the files of a folder's run, apart from the artifacts' own bytes."""
    contents = read(folder)
    paths = [folder / "metrics.json", folder / "params.yaml"]
    if contents is None:
        paths += folder.glob("plots/metrics/**/*.tsv")
        if any(path.is_file() for path in paths):
            # DVCLive wrote here by itself, and these are the files that it would replace.
            patterns = ["custom/**/*.json", "sklearn/**/*.json"]
            patterns += [f"images/**/*.{suffix}" for suffix in ("png", "jpg", "jpeg", "gif")]
            paths += (path for pattern in patterns for path in folder.glob(f"plots/{pattern}"))
    else:
        paths += (folder / name for name in (FILE, "run.yaml", *contents["plots"], *contents["native"]))
        paths += (folder / name for name in (*contents.get("about", ()), *contents.get("tables", ())))
        paths += (folder / f"plots/metrics/{each['stored']}.tsv" for each in contents["series"].values())
        paths += (path for each in contents["media"].values() for path in media_files(folder, each["stored"]))
        for version in contents["artifacts"]:
            paths += (folder / name for name in pointer_files(version["path"]))
    if has_cached_images(folder):
        paths += (folder / name for name in pointer_files(IMAGES))
    return sorted({path.relative_to(folder).as_posix() for path in paths if path.is_file()})


def git_files(folder: Path) -> list[str]:
    """List those of `run_files()` that belong in git."""
    files, is_cached = run_files(folder), has_cached_images(folder)
    # An artifact without a .dvc file may lie in a stage's output, of which git must have nothing.
    with_pointer = {file.rpartition("/")[0] for file in files if file.endswith(".dvc")}
    return [
        file
        for file in files
        if not (is_cached and file.startswith(f"{IMAGES}/"))
        and not (file.startswith("artifacts/") and file.rpartition("/")[0] not in with_pointer)
    ]


def has_cached_images(folder: Path) -> bool:
    return (folder / f"{IMAGES}.dvc").is_file()


def pointer_files(artifact: str) -> list[str]:
    """Name the files that `dvc add` writes beside an artifact."""
    return [f"{artifact}.dvc", f"{artifact.rpartition('/')[0]}/.gitignore"]
