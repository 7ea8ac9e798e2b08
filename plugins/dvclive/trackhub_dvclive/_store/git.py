"""Running git."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path


class RepositoryError(Exception):
    """Git or DVC refused. The run's files are in place all the same."""


def git(
    folder: Path,
    *arguments: str,
    given: bytes = b"",
    variables: Mapping[str, str] | None = None,
    fine: int = 0,
    timeout: float | None = None,
) -> bytes:
    """Return the command's output. `fine` is an exit status beside 0 that is no failure."""
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env={**os.environ, **(variables or {})},
            input=given,
            capture_output=True,
            check=False,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RepositoryError(f"git cannot be run: {error}") from error
    if done.returncode not in (0, fine):
        raise RepositoryError(" ".join(done.stderr.decode(errors="replace").split()))
    return done.stdout


def commit_of(folder: Path, ref: str) -> str | None:
    return git(folder, "rev-parse", "--quiet", "--verify", ref, fine=1).decode().strip() or None


@contextlib.contextmanager
def own_index() -> Iterator[dict[str, str]]:
    """Yield the `variables` with which git builds a tree in a temporary index, and leaves the user's alone."""
    with tempfile.TemporaryDirectory() as folder:
        yield {"GIT_INDEX_FILE": os.path.join(folder, "index")}
