"""A run's console, traceback and provenance: each a file in its folder, and a text on the page."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from trackhub.plugin import RunInfo, write_atomically
from trackhub_tensorboard._store.media import paragraph

ERROR, PACKAGES, DIFF = "error.txt", "packages.txt", "diff.patch"
# So many lines fit on a card of the Text page, which hides the end of a longer text.
_SHOWN_LINES, _SHOWN_CHARACTERS = 20, 4_000


def console_file(run: RunInfo, since: float) -> str:
    """A machine that lacks the earlier attempts' journal must not overwrite their console."""
    return "console.log" if since == run.created else f"console-{since:.3f}.log"


def console_page(text: str, file: str) -> str:
    tail = "\n".join(text[-_SHOWN_CHARACTERS:].splitlines()[-_SHOWN_LINES:])
    return (f"The last lines of `{file}`:\n\n" if len(tail) < len(text.rstrip("\n")) else "") + paragraph(
        tail
    )


def provenance_page(packages: Sequence[str], dirty: bool | None, diff: str | None) -> str:
    lines = [] if dirty is None else [f"The work tree had {'' if dirty else 'no '}uncommitted changes."]
    lines += [f"They are in `{DIFF}`."] * bool(diff)
    return " ".join([*lines, f"The packages are in `{PACKAGES}` too:\n\n"]) + paragraph(", ".join(packages))


def write(folder: Path, name: str, text: str | None) -> None:
    if text is None:
        (folder / name).unlink(missing_ok=True)
    else:
        write_atomically(folder / name, text.encode(errors="replace"))


def read(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes().decode(errors="replace")
    return ""


def read_console(folder: Path) -> str:
    return "".join(map(read, [folder / "console.log", *sorted(folder.glob("console-*.log"))]))
