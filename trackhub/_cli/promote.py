"""`trackhub promote`."""

from __future__ import annotations

from typing import Annotated

import typer

from trackhub._base.messages import say
from trackhub._cli._options import Dir, Run
from trackhub._reading.lookup import find_run, settings_for_reading


def promote(
    run: Run,
    model: Annotated[str, typer.Option("--as", metavar="MODEL", help="The registered model's name.")],
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME",
            help="A model or checkpoint, as for fetch. Default: the best weights, as log_model() exported them.",
        ),
    ] = None,
    alias: Annotated[
        str | None, typer.Option("--alias", metavar="ALIAS", help="Point this alias at the version.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="SECONDS", help="How long a registry may take.")
    ] = 300,
    dir: Dir = None,
) -> None:
    """Register a run's model in each tracker that has a registry."""
    from trackhub._cli._screen import Screen
    from trackhub._maintenance import promoting
    from trackhub._maintenance.read_back import Readers
    from trackhub._maintenance.verification import Verifier
    from trackhub._maintenance.wanted import reference
    from trackhub._reading.outline import outline_of
    from trackhub._setup.targets import saved_targets

    promoting.check_names(model, alias)
    settings = settings_for_reading(dir, announce=say)
    folder = find_run(settings.dir, run)
    folder.refuse_links()
    outline = outline_of(folder, announce=say)
    logged = promoting.chosen(outline, name)
    what, screen = f"{reference(logged)} from step {logged.file.step:,}", Screen()
    troubles: list[str] = []
    is_registered = False
    with Readers(timeout) as readers:
        verifier = Verifier(settings, readers)
        for target in saved_targets(folder, troubles.append):
            answer = promoting.promote(verifier, folder, outline, target, logged, model, alias)
            if answer.error:
                troubles.append(f"{target.name} has not registered {what}: {answer.error}")
            elif answer.promoted:
                is_registered = True
                screen.print(f"{target.name}: {what} is {answer.promoted}")
            else:
                screen.print(f"{target.name}: it has no model registry")
    if not (is_registered or troubles):
        troubles.append(
            "Nothing is registered, since none of the run's trackers has a registry. Send the run to one that "
            f"has: trackhub sync {folder.path.name} --to TRACKER"
        )
    for trouble in troubles:
        say(trouble)
    raise typer.Exit(1 if troubles else 0)
