"""Locks between processes, which the system releases when their holder dies."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trackhub._base.public import public

_held: set[Lock] = set()
while_waiting: list[Callable[[float], None]] = []
"""While `locked()` waits, it calls each of these four times a second with the seconds that it has waited."""


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None

    @property
    def mine(self) -> bool:
        return self._fd is not None

    def acquire(self, patience: float = 0.0) -> bool:
        deadline = time.monotonic() + patience
        while not self.mine:
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if _try_lock(fd, shared=False):
                    self._fd = fd
                    _held.add(self)
            finally:
                if not self.mine:
                    os.close(fd)
            if not self.mine:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.02)
        return True

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            _held.discard(self)

    def is_held(self) -> bool:
        try:
            fd = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return not _try_lock(fd, shared=True)
        finally:
            os.close(fd)


def _try_lock(fd: int, *, shared: bool) -> bool:
    import fcntl

    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@public("trackhub.plugin")
@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock file at `path` for the block, waiting for any other process that holds it."""
    lock, began = Lock(path), time.monotonic()
    while not lock.acquire(patience=0.25):
        for tell in while_waiting:
            tell(time.monotonic() - began)
    try:
        yield
    finally:
        lock.release()


def _drop_inherited() -> None:
    # A DataLoader worker that outlived the trainer would otherwise keep the run looking alive.
    for lock in list(_held):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
