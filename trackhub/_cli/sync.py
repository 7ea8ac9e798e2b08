"""`trackhub sync`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import printable, say
from trackhub._cli._options import Dir
from trackhub._journal.folder import RunFolder
from trackhub._reading.lookup import find_run, runs_in, settings_for_reading, with_children
from trackhub._setup import settings as _settings

if TYPE_CHECKING:
    from trackhub._maintenance.sync import Sync
    from trackhub._setup.targets import Target
    from trackhub._workers.handles import Handle

Runs = Annotated[list[str] | None, typer.Argument(metavar="RUN", help="Ids, names or folders. Default: all.")]
To = Annotated[
    list[str] | None, typer.Option(metavar="TRACKER", help="Send to this tracker, as it is set up now.")
]
Again = Annotated[
    bool, typer.Option("--again", help="With --to: send the whole run, even if it was delivered.")
]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="How long to wait without progress. Default: 30")
]


def sync(
    runs: Runs = None, to: To = None, again: Again = False, dir: Dir = None, timeout: Timeout = None
) -> None:
    """Deliver what the trackers still lack. Exits with 1 if anything stays undelivered."""
    from trackhub._maintenance.sync import Sync
    from trackhub._workers.pool import pool

    settings = settings_for_reading(dir, timeout=timeout, announce=say)
    if (to or again) and not (runs and to):
        raise SetupError("Say which run to send, and where: trackhub sync RUN --to TRACKER")
    trackers = list(_settings.parse("trackers", ",".join(to or ()), "--to"))
    folders = with_children([find_run(settings.dir, run) for run in runs]) if runs else runs_in(settings.dir)
    session, outcomes = Sync(settings), []
    try:
        for folder in folders:
            try:
                outcomes += _sync_run(session, folder, trackers, again)
            except SetupError as error:
                say(f"{folder.path.name}: {error}")
                outcomes.append(False)
    finally:
        pool.shut_down()
    if not all(outcomes) or session.met_damage:
        raise typer.Exit(1)
    if not outcomes:
        print("Nothing is pending." if folders else printable(f"There are no runs in {settings.dir}."))


def _sync_run(session: Sync, folder: RunFolder, trackers: list[str], again: bool) -> list[bool]:
    """Return whether each delivery succeeded."""
    from trackhub._delivery.cursor import Cursor, stored_state

    folder.wait_out_other_nodes(say)
    if folder.is_live():
        say(f"{folder.path.name} is still running, and its own workers deliver it.")
        return [not trackers]
    outcomes, targets = [], []
    for target in session.targets(folder, trackers):
        if again:
            Cursor.discard(folder, target)
        if stored_state(folder, target).state == "delivered":
            print(printable(f"{folder.path.name}: {target.name} already has it. To resend it, add --again."))
            outcomes.append(True)
        else:
            targets.append(target)
    return outcomes + deliver(session, folder, targets)


def deliver(session: Sync, folder: RunFolder, targets: list[Target]) -> list[bool]:
    """Say how each delivery went, and return whether it succeeded."""
    from trackhub._workers.trackers import describe_pending

    outcomes = []
    for handle in _with_bars(session, folder, targets) if targets else ():
        state = handle.state(None)
        outcomes.append(state.state == "delivered")
        if state.state == "delivered":
            aside = f", except for {state.rejected} records set aside" if state.rejected else ""
            where = f": {state.link}" if state.link else ""
            print(printable(f"{folder.path.name}: delivered to {handle.target.name}{aside}{where}"))
        else:
            say(describe_pending(handle))
    return outcomes


def _with_bars(session: Sync, folder: RunFolder, targets: list[Target]) -> list[Handle]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    size = folder.size(max(target.last_attempt for target in targets))
    label = escape(printable(folder.path.name))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        names = [target.name for target in targets]
        tasks = {name: bars.add_task(f"{label} to {name}", total=size) for name in names}

        def show(waiting: list[Handle]) -> None:
            sent = {handle.target.name: handle.progress.sent for handle in waiting}
            for name, task in tasks.items():
                bars.update(task, completed=sent.get(name, size))

        return session.deliver(folder, targets, show)
