"""Copying, hashing and replacing files."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from trackhub._base.disk import require_reserve, require_room
from trackhub._base.errors import SetupError
from trackhub._base.public import public

_waits_for_disk = ContextVar("waits_for_disk", default=True)
_FICLONE = 0x40049409
SHARED_FROM_BYTES = 1_000_000
"""Smaller files are never hard-linked. That would save little room, and people edit small files in place."""


@public("trackhub.plugin")
def copy(source: Path, target: Path, *, share: bool = False) -> None:
    """Copy a file or folder to a path that does not exist yet, by reflink where the disk has them.

    Links are followed. If `require_room()` refuses the copy, this raises `NoRoom` and leaves no partial copy.

    With `share`, a file of 1 MB or more is made read-only and hard-linked where that is possible, which takes no
    room. Pass `artifact.is_snapshot` for it, and only if your store replaces files and never writes into them.
    """
    copy_except(source, target, None, share=share)


def copy_except(source: Path, target: Path, skipped: Path | None, *, share: bool = False) -> None:
    is_folder = source.is_dir()
    # Listed first, since the target may lie inside the source.
    files = (
        [*files_below(source, frozenset([skipped.resolve()] if skipped else []))] if is_folder else [source]
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_folder:
        target.mkdir()
    try:
        left = []
        for path in files:
            inner = target / path.relative_to(source)
            inner.parent.mkdir(parents=True, exist_ok=True)
            if not (share and (_clone(path, inner) or _link(path, inner))):
                left.append((path, inner))
        if needed := sum(path.stat().st_size for path, _ in left):
            require_room(target, needed)
        for path, inner in left:
            if not _clone(path, inner):
                shutil.copyfile(path, inner)
        if needed:
            require_reserve(target, needed)
    except OSError:
        with contextlib.suppress(OSError):
            shutil.rmtree(target) if is_folder else target.unlink()
        raise


def _clone(source: Path, target: Path) -> bool:
    if sys.platform == "linux":
        import fcntl

        # An existing target may be a hard link, and writing into it would change the other files too.
        target.unlink(missing_ok=True)
        with contextlib.suppress(OSError), source.open("rb") as reader, target.open("wb") as writer:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
            return True
    # The failed clone left an empty file. Copying over one makes ext4 flush at once, which is slow.
    target.unlink(missing_ok=True)
    return False


def _link(source: Path, target: Path) -> bool:
    with contextlib.suppress(OSError):  # The target is on another disk, or the disk has no hard links.
        facts = source.stat()
        if facts.st_size >= SHARED_FROM_BYTES:
            os.link(source, target)
            with contextlib.suppress(OSError):
                target.chmod(facts.st_mode & ~0o222)
            return True
    return False


def files_below(folder: Path, skipped: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield a folder's regular files in a fixed order. Links are followed, except those that form a loop."""
    skipped |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in skipped:
            yield from files_below(path, skipped)


@public("trackhub.sources")
def is_inside(root: Path, path: Path) -> bool:
    """Whether `path` is a file or folder below `root`, a resolved path, also once its links are followed."""
    try:
        real = Path(os.path.realpath(path))
        return real.is_relative_to(root) and (real.is_file() or real.is_dir())
    except (OSError, ValueError):
        return False


def sync(fd: int) -> None:
    """Wait until a file is on the disk. On macOS, `fsync` alone would leave it in the drive's cache."""
    import fcntl

    if full := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):  # A network share may not offer it.
            fcntl.fcntl(fd, full)
            return
    os.fsync(fd)


def sync_all(path: Path) -> None:
    """Wait until a file, or each file in a folder, is on the disk."""
    for file in files_below(path) if path.is_dir() else [path]:
        with file.open("rb") as opened:
            sync(opened.fileno())


def size(path: Path) -> int:
    return sum(file.stat().st_size for file in (files_below(path) if path.is_dir() else [path]))


def modified(path: Path) -> int:
    """When a file, or any file in a folder, was last written, in nanoseconds."""
    return max(
        (file.stat().st_mtime_ns for file in (files_below(path) if path.is_dir() else [path])), default=0
    )


def have_same_bytes(one: Path, other: Path) -> bool:
    """Compare from the end, since two checkpoints of a model can begin with the same frozen layers."""
    with one.open("rb") as first, other.open("rb") as second:
        length = first.seek(0, os.SEEK_END)
        return length == second.seek(0, os.SEEK_END) and all(
            os.pread(first.fileno(), 1 << 20, start) == os.pread(second.fileno(), 1 << 20, start)
            for start in reversed(range(0, length, 1 << 20))
        )


@public("trackhub.plugin")
def digest(path: Path) -> str:
    """Return the SHA-256 of a file, or for a folder a hash of its files' relative paths and contents."""
    result = hashlib.sha256()
    if path.is_dir():
        for file in files_below(path):
            result.update(os.fsencode(file.relative_to(path).as_posix()) + b"\0" + digest(file).encode())
    else:
        with path.open("rb") as reader:
            while chunk := reader.read(1 << 20):
                result.update(chunk)
    return result.hexdigest()


def sample(path: Path) -> str:
    """Hash only the end of the largest file. This is a quick way to rule out that two paths have the same digest."""
    members = files_below(path) if path.is_dir() else [path]
    if not (largest := max(members, key=lambda file: file.stat().st_size, default=None)):
        return ""
    with largest.open("rb") as reader:
        reader.seek(max(largest.stat().st_size - (1 << 18), 0))
        return hashlib.sha256(reader.read()).hexdigest()[:16]


@public("trackhub.plugin")
def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, so that a reader, a crash or a power cut finds either the old content or the new."""
    draft = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            if _waits_for_disk.get():
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def without_fsync() -> Iterator[None]:
    """Make `write_atomically` skip its `fsync` within the block. A logging call cannot afford those milliseconds."""
    token = _waits_for_disk.set(False)
    try:
        yield
    finally:
        _waits_for_disk.reset(token)


@public("trackhub.plugin")
def writable_folder(path: str | os.PathLike[str], *, fix: str) -> Path:
    """Return `path` as an absolute path, or raise `SetupError`, ending in `fix`, if it cannot be written.

    Nothing is created.
    """
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not existing.is_dir():
        raise SetupError(f"Cannot write to {folder}, because {existing} is not a folder. {fix}")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise SetupError(f"Cannot write to {folder}, because {existing} is read-only. {fix}")
    return folder
