"""A run's console, traceback and provenance: each a file in its folder, and a text on the page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trackhub.plugin import TextFiles, write_atomically
from trackhub_tensorboard._store.media import paragraph

TEXTS = TextFiles()
# So many lines fit on a card of the Text page, which hides the end of a longer text.
_SHOWN_LINES, _SHOWN_CHARACTERS = 20, 4_000


def console_page(text: str, file: str) -> str:
    tail = "\n".join(text[-_SHOWN_CHARACTERS:].splitlines()[-_SHOWN_LINES:])
    return (f"The last lines of `{file}`:\n\n" if len(tail) < len(text.rstrip("\n")) else "") + paragraph(
        tail
    )


def provenance_page(packages: Sequence[str], dirty: bool | None, diff: str | None) -> str:
    lines = [] if dirty is None else [f"The work tree had {'' if dirty else 'no '}uncommitted changes."]
    lines += [f"They are in `{TEXTS.diff}`."] * bool(diff)
    return " ".join([*lines, f"The packages are in `{TEXTS.packages}` too:\n\n"]) + paragraph(
        ", ".join(packages)
    )


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        if data:
            write_atomically(folder / name, data)
        else:
            (folder / name).unlink(missing_ok=True)


def read_back(folder: Path) -> dict[str, Any]:
    return TEXTS.read_back(
        (path.name for path in folder.iterdir()), lambda name: (folder / name).read_bytes()
    )
