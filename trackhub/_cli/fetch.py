"""`trackhub fetch`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trackhub._base.messages import say
from trackhub._cli._options import Dir, Run
from trackhub._reading.lookup import find_run, settings_for_reading


def fetch(
    run: Run,
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME",
            help="An artifact, checkpoint or rich value, as NAME, NAME:SLOT, NAME:ALIAS or NAME:STEP. "
            "Default: the best checkpoint, else the model.",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to put it in.")] = Path(),
    timeout: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="SECONDS", help="How long a download may take.")
    ] = 3600,
    dir: Dir = None,
) -> None:
    """Copy a run's best weights, or another of its files. Prints the path of the copy."""
    from trackhub._cli._screen import Screen
    from trackhub._maintenance.fetching import Fetcher, Unavailable
    from trackhub._maintenance.read_back import Readers
    from trackhub._maintenance.verification import Verifier
    from trackhub._maintenance.wanted import default_file, named
    from trackhub._reading.outline import outline_of

    settings = settings_for_reading(dir, announce=say)
    folder = find_run(settings.dir, run)
    folder.refuse_links()
    outline = outline_of(folder, announce=say)
    for problem in outline.problems:
        say(problem)
    wanted = default_file(outline) if name is None else named(outline, name)
    with Readers(timeout) as readers:
        fetcher = Fetcher(folder, outline, Verifier(settings, readers), out, say)
        try:
            paths = fetcher.paths(wanted)
        except Unavailable as error:
            say(str(error))
            raise typer.Exit(1) from None
    screen = Screen()
    for path in paths:
        screen.print(str(path))
