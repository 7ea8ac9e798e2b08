"""Where a run goes, by trackio's own rules."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from trackhub.plugin import SetupError, safe_name

# trackio keeps these project names for its registries, and for the Parquet files that it exports.
_RESERVED = re.compile(
    r"^registry-|_(?=(system|configs|traces|artifacts|\w*artifact_(versions|aliases|links))$)"
)


def folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike | None) or given == "":
        raise SetupError(f"trackio's dir must name a folder, not {given!r}.")
    return Path(os.path.abspath(os.path.expanduser(given or os.environ.get("TRACKIO_DIR") or _default())))


def _default() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(
        os.path.expandvars(os.environ.get("HF_HOME") or f"{cache}/huggingface"), "trackio"
    ).expanduser()


def project_name(project: str) -> str:
    """The name of a project's database and folders."""
    return "".join(each for each in project if each.isalnum() or each in "-_") or "default"


def database(folder: Path, project: str) -> Path:
    name = safe_name(project_name(project), lambda name: _RESERVED.sub("", name), max_bytes=200)
    return folder / f"{name}.db"


def show_command(database: Path) -> str:
    variable = "" if database.parent == _default() else f"TRACKIO_DIR={shlex.quote(str(database.parent))} "
    return f"{variable}trackio show --project={database.stem}"
