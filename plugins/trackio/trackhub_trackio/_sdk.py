"""Every use of trackio's private names, each with its reason."""

from __future__ import annotations

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from trackhub_trackio._format import LAYOUT, layout

_MAKE_TABLES = (
    "import sys; from trackio.sqlite_storage import SQLiteStorage; SQLiteStorage.init_db(sys.argv[1])"
)
# trackio has added tables and columns without a new number for its layout. This column is the newest in use here.
_HAS_TABLES = "SELECT run_project FROM run_artifact_links LIMIT 0"


def make_tables(database: Path) -> None:
    """Have trackio create or upgrade a project's database, which in public it does only along with a run.

    This takes a process of its own, since trackio fixes its folder when it is imported. That process gets none of
    the variables that make trackio turn to a Space, a dataset or a bucket.
    """
    uri = f"{database.as_uri()}?mode=rw"
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(uri, uri=True)) as db:
        # A later layout is left alone, and the store refuses it.
        if layout(db) > LAYOUT or (layout(db) == LAYOUT and db.execute(_HAS_TABLES)):
            return
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TRACKIO_SQLITE_") or not name.startswith(("TRACKIO_", "SPACE_"))
    }
    environment |= {"TRACKIO_DIR": str(database.parent), "HF_HUB_OFFLINE": "1"}
    database.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-c", _MAKE_TABLES, database.stem]
    # In the root folder, no file of the user's can be taken for a module.
    done = subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise RuntimeError(f"trackio could not set up {database}: {done.stderr.strip()[-300:]}")


def counted_step(run: Any) -> int:
    """The step that `run.log()` has just chosen. It returns nothing, and the run has no public step."""
    return int(run._next_step) - 1  # noqa: SLF001


def as_stored(value: Any, run: Any, step: int) -> Any:
    """A rich value as its row has it. Only this names the file that `run.log()` has written."""
    if getattr(value, "TYPE", None) == "trackio.table":
        return value._to_dict(project=run.project, run=run.name, step=step)  # noqa: SLF001
    return value._to_dict()  # noqa: SLF001


def stored_system_samples(run: Any) -> list[dict[str, Any]]:
    """What a resumed run holds already. `trackio.Api` cannot read system metrics."""
    from trackio.sqlite_storage import SQLiteStorage

    return list(SQLiteStorage.get_system_logs(run.project, run.name, run_id=run.id))
