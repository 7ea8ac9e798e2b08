"""`trackhub run`."""

from __future__ import annotations

from typing import Annotated

import typer

from trackhub._cli._options import Dir
from trackhub._setup import settings as _settings

RUN_SETTINGS = {"allow_interspersed_args": False}
"""Options after the command's name belong to that command, and not to `trackhub run`."""

Command = Annotated[list[str], typer.Argument(metavar="COMMAND", help="Such as: python train.py")]
To = Annotated[
    list[str] | None, typer.Option(metavar="TRACKER", help="Send the runs here. Default: the usual settings.")
]
Project = Annotated[str | None, typer.Option(metavar="P", help="The project. Default: the script's own.")]
Name = Annotated[str | None, typer.Option(metavar="N", help="The run's name. Default: the script's own.")]
Group = Annotated[str | None, typer.Option(metavar="G", help="The group. Default: the script's own.")]
Tag = Annotated[list[str] | None, typer.Option(metavar="T", help="A tag, in place of the script's own.")]


def run(
    command: Command,
    to: To = None,
    project: Project = None,
    name: Name = None,
    group: Group = None,
    tag: Tag = None,
    dir: Dir = None,
) -> None:
    """Run a script, and copy what it logs to other trackers. The script needs no change, and its exit code is kept."""
    from trackhub._capture.launch import launch
    from trackhub._setup.checking import check_plugins

    flags = {"trackers": to and ",".join(to), "project": project, "name": name, "group": group}
    given = {key: text for key, text in {**flags, "tags": tag and ",".join(tag)}.items() if text}
    settings = _settings.load(**given, dir=dir)
    if not settings.disabled:
        check_plugins(settings, settings.trackers or ())
    # As variables, the settings reach all the command's subprocesses, and a script that calls `trackhub.start()` too.
    variables = {f"TRACKHUB_{key.upper()}": text for key, text in {**given, "dir": settings.dir}.items()}
    launch(command, {name: str(value) for name, value in variables.items()})
