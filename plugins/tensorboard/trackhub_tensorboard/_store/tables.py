"""Growing tables, whole. The Text page shows each step's rows."""

from __future__ import annotations

from pathlib import Path

from trackhub.plugin import digest, write_atomically


def store_table(folder: Path, path: Path) -> None:
    (folder / "tables").mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "tables" / path.name, path.read_bytes())


def table_digests(folder: Path) -> dict[str, str]:
    return {path.name: digest(path) for path in folder.glob("tables/*.csv")}
