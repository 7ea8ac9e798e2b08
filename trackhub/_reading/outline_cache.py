"""The file in a run's folder that keeps its outline, so that the journal need not be read again."""

from __future__ import annotations

import contextlib
import zlib
from typing import TypeVar

import msgspec

from trackhub._base.files import without_fsync, write_atomically
from trackhub._journal.folder import RunFolder

CACHE = "outline.cache"
# Increase this with any change to `Outline`, so that older caches are rebuilt.
_FORMAT = 10

_T = TypeVar("_T")


def load(folder: RunFolder, shape: type[_T]) -> _T | None:
    """Return None if the cache is missing, damaged, in another format, or was written in another folder."""
    path = folder.path / CACHE
    try:
        header, _, data = (path.read_bytes() if path.is_file() else b"").partition(b"\n")
        return msgspec.msgpack.decode(data, type=shape) if header == _header(folder, data) else None
    except (OSError, msgspec.DecodeError):
        return None


def store(folder: RunFolder, outline: msgspec.Struct) -> None:
    # UnicodeError: a message about damage may quote a path that is not UTF-8.
    with contextlib.suppress(OSError, UnicodeError), without_fsync():
        data = msgspec.msgpack.encode(outline)
        write_atomically(folder.path / CACHE, _header(folder, data) + b"\n" + data)


def _header(folder: RunFolder, data: bytes) -> bytes:
    # The fingerprint is included, so that a cache that came with a copied folder is never trusted.
    return f"{_FORMAT}:{zlib.crc32(data):08x}:{folder.fingerprint()!a}".encode()
