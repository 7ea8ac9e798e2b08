"""Every use of trackio's private names, each with its reason."""

from __future__ import annotations

from typing import Any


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
