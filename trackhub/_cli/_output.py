"""Writing the one file that `report` and `export` make."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from trackhub._base.errors import SetupError


def from_extra(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise SetupError(
            f"{purpose} needs {module.partition('.')[0]}. "
            'In your clone of trackhub-ml, run: pip install ".[report]"'
        ) from None


def check_out(out: Path, *suffixes: str) -> Path:
    """Check `--out` before the runs are read, which can take minutes."""
    out = Path(os.path.expanduser(out))  # A shell does not expand the `~` in `--out=~/a`.
    if out.suffix.lower() not in suffixes:
        raise SetupError(f"--out must end in {' or '.join(suffixes)}, and {out} does not.")
    if not out.parent.is_dir():
        raise SetupError(f"There is no folder {out.parent} to write {out.name} in.")
    if not os.access(out.parent, os.W_OK):
        raise SetupError(f"The folder {out.parent} cannot be written. Choose another --out.")
    _refuse_existing(out)
    return out


@contextlib.contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `out` at the end. Half a CSV file would look like a whole one."""
    draft = out.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        yield draft
        _refuse_existing(out)
        draft.rename(out)
    finally:
        draft.unlink(missing_ok=True)


def _refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise SetupError(f"{out} exists. Remove it, or choose another --out.")
