"""`trackhub logs`."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import say, suggest
from trackhub._cli._options import Dir, Run
from trackhub._journal.folder import RunFolder
from trackhub._reading.lookup import find_run, settings_for_reading

_POLL_SECONDS = 0.2
_ERASE_LINE = "\r\x1b[K"


def logs(
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print only what the processes of this role printed.")
    ] = None,
    dir: Dir = None,
) -> None:
    """Print what a run printed."""
    from trackhub._cli._screen import write_plain
    from trackhub._journal.console import console_of
    from trackhub._journal.roles import folder_of
    from trackhub._reading.outline import outline_of
    from trackhub._reading.roles import by_role

    folder = find_run(settings_for_reading(dir, announce=say).dir, run)
    identity = folder.newest()[1]
    # Most runs have no roles, and their journal need not be read.
    roles = by_role(folder, outline_of(folder).joiners.values()) if (folder.path / "roles").is_dir() else {}
    if role is not None:
        if role not in roles:
            raise SetupError(f"No process has joined {identity.name} as {role!r}. {suggest(role, roles)}")
        folder = folder_of(folder, role)
    texts = {name: _with_errors(each.console, each.errors) for name, each in roles.items()}
    if follow and folder.is_live():
        _follow(folder)
    elif role is not None:
        write_plain(texts[role])
    elif text := console_of(folder) + "".join(
        f"\n==> {name} <==\n{own}" for name, own in texts.items() if own
    ):
        write_plain(text)
    elif folder.is_live():
        say(f"{identity.name} has printed nothing so far.")
    else:
        say(f"{identity.name} has no console: it printed nothing, had console=False, or was imported.")


def _with_errors(console: str, errors: Sequence[str]) -> str:
    """Add the tracebacks that the console lacks. If a process joined in a `with`, Python printed them too late."""
    return console + "".join(error for error in errors if error not in console)


def _follow(folder: RunFolder) -> None:
    done = 0
    while attempt := next((number for number in folder.segments() if number > done), None):
        _follow_attempt(folder, attempt)
        done = attempt


def _follow_attempt(folder: RunFolder, attempt: int) -> None:
    from trackhub._cli._screen import Screen, write_plain
    from trackhub._journal.console import printed, signature

    screen, position, seen = Screen(), 0, None
    erase = _ERASE_LINE if sys.stdout.isatty() else ""
    while True:
        # Ask before reading. Otherwise the last lines of a run that ends in between would be missed.
        is_live = folder.is_live(attempt)
        if not is_live or seen != (seen := signature(folder, attempt)):
            console = printed(folder, attempt) if is_live else printed(folder, attempt).finished()
            sys.stdout.write(erase)
            write_plain(console.since(position))
            position = max(position, console.end)
            # Show the last unfinished line too, since a progress bar may stay unfinished for the whole training.
            if erase and (bars := console.unfinished.decode(errors="replace").splitlines()):
                write_plain(screen.cut(screen.text(bars[-1]), max(screen.width - 1, 10)).plain)
        if not is_live:
            return
        time.sleep(_POLL_SECONDS)
