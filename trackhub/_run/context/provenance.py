"""The installed packages and the uncommitted changes, found in a thread so that `start()` need not wait."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

import msgspec

from trackhub._base.secrets import mask_text
from trackhub._journal.records import Provenance

MOST_DIFF_BYTES = 500_000
DELAY_SECONDS = 0.1
"""The search begins this late, so that it does not compete with the rest of `start()` for the GIL."""
_PATIENCE_SECONDS = 3.0
_FIELD = re.compile(rb"^(Name|Version): *([!-~]+)", re.MULTILINE)


class Survey:
    """Collects the provenance, and calls `store` once: with the whole result, or at `finish()` with a part."""

    def __init__(
        self, work_trees: Sequence[str], send_diff: bool, store: Callable[[Provenance], None]
    ) -> None:
        self.result = Provenance(send_diff=send_diff)
        self._stores = [store]
        self._git: subprocess.Popen[bytes] | None = None
        self._hurry, self._done = threading.Event(), threading.Event()
        try:
            # `Thread.start()` would wait until the thread has had a core.
            _thread.start_new_thread(self._work, (list(sys.path), work_trees))
        except RuntimeError:  # Python is shutting down, or the process may have no more threads.
            self._hurry.set()
            self._work(sys.path, ())

    @property
    def is_complete(self) -> bool:
        return not self._stores

    def finish(self) -> None:
        self._hurry.set()
        self._done.wait(_PATIENCE_SECONDS)
        self._store()
        if git := self._git:
            git.kill()

    def _work(self, path: Sequence[str], work_trees: Sequence[str]) -> None:
        self._hurry.wait(DELAY_SECONDS)
        self.result = msgspec.structs.replace(self.result, packages=packages(path))
        for folder in work_trees:
            if (diff := self._diff(folder)) is not None:
                self.result = msgspec.structs.replace(self.result, dirty=bool(diff), diff=diff or None)
                break
        self._store()
        self._done.set()

    def _store(self) -> None:
        with contextlib.suppress(IndexError):  # `pop` is atomic, so only one thread gets it.
            self._stores.pop()(self.result)

    def _diff(self, folder: str) -> str | None:
        # Unlike `git diff`, this never locks the index, and ignores the user's settings for display.
        command = ["git", "diff-index", "--patch", "HEAD", "--"]
        quiet = subprocess.DEVNULL
        try:
            with subprocess.Popen(
                command, cwd=folder, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet
            ) as git:
                self._git = git
                assert git.stdout
                data = git.stdout.read(MOST_DIFF_BYTES + 1)
        except OSError:
            return None
        finally:
            self._git = None
        if len(data) > MOST_DIFF_BYTES:
            data = data[: data.rfind(b"\n") + 1] + b"[trackhub: the rest of the diff is left out]\n"
        elif git.returncode:
            return None
        return mask_text(data.decode(errors="replace"))


def packages(path: Sequence[str]) -> tuple[str, ...]:
    """List the installed packages, without `importlib.metadata`, which takes 30 times as long.

    If two have the same name, the one that Python would import is listed.
    """
    found: dict[str, str] = {}
    for folder in path:
        with contextlib.suppress(OSError, TypeError, ValueError):
            for name, version in _installed_in(os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns):
                found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), f"{name}=={version}")
    return tuple(found[key] for key in sorted(found))


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str, _changed: int) -> list[tuple[str, str]]:
    found = []
    for entry in sorted(os.listdir(folder)):
        if entry.endswith((".dist-info", ".egg-info")):
            path = os.path.join(folder, entry)
            if os.path.isdir(path):
                path = os.path.join(path, "METADATA" if entry.endswith(".dist-info") else "PKG-INFO")
            with contextlib.suppress(OSError, KeyError), open(path, "rb", buffering=0) as file:
                fields = dict(reversed(_FIELD.findall(file.read(16_000))))
                found.append((fields[b"Name"].decode(), fields[b"Version"].decode()))
    return found
