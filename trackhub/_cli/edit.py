"""`trackhub edit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import say
from trackhub._cli._options import Dir, Run
from trackhub._cli.sync import Timeout, deliver
from trackhub._journal.folder import RunFolder
from trackhub._reading.lookup import find_run, settings_for_reading

if TYPE_CHECKING:
    from trackhub._maintenance.sync import Sync


def edit(
    run: Run,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Rename the run.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="Add this tag. Can be repeated.")
    ] = None,
    untag: Annotated[
        list[str] | None, typer.Option(metavar="TAG", help="Remove this tag. Can be repeated.")
    ] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help='Set the note; "" removes it.')] = None,
    dir: Dir = None,
    timeout: Timeout = None,
) -> None:
    """Rename, tag or annotate a run, here and in its trackers."""
    from trackhub._cli._screen import Screen
    from trackhub._maintenance.editing import apply, planned
    from trackhub._maintenance.sync import Sync
    from trackhub._reading.outline import outline_of
    from trackhub._workers.pool import pool

    if name is None and note is None and not (tag or untag):
        raise SetupError("Say what to change, with --name, --tag, --untag or --note.")
    settings = settings_for_reading(dir, timeout=timeout, announce=say)
    folder = find_run(settings.dir, run)
    folder.refuse_links()
    folder.wait_out_other_nodes(say)
    outline = outline_of(folder, announce=say)
    if change := planned(outline, name, tag or (), untag or (), note):
        apply(folder, outline, change)
    Screen().print(f"{folder.path.name}: {'edited' if change else 'nothing to change'}")
    try:
        is_everywhere = _pass_on(Sync(settings), folder)
    finally:
        pool.shut_down()
    raise typer.Exit(0 if is_everywhere else 1)


def _pass_on(session: Sync, folder: RunFolder) -> bool:
    """Return whether each tracker that can take an edit has it, or is about to."""
    from trackhub._cli._screen import Screen
    from trackhub._delivery.cursor import stored_state
    from trackhub._maintenance.editing import obstacle, takes_edits
    from trackhub._setup.targets import saved_targets

    troubles: list[str] = []
    due, is_live = [], folder.is_live()
    for saved in saved_targets(folder, troubles.append):
        try:
            if reason := obstacle(folder, saved):
                raise SetupError(reason)
            target = session.set_up(folder, saved, store=False)
            if not takes_edits(target):
                say(f"{target.name} stays as it is, since its plugin has no on_edit hook.")
        except SetupError as error:
            troubles.append(f"{saved.name} is not changed: {error}")
        else:
            due += [target] if stored_state(folder, target).state != "delivered" else []
    for trouble in troubles:
        say(trouble)
    if is_live and due:
        names = ", ".join(target.name for target in due)
        Screen().print(f"{folder.path.name}: it is running, and passes the edit on to {names}")
    return all([] if is_live else deliver(session, folder, due)) and not troubles
