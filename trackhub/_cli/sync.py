"""`trackhub sync`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trackhub import _settings
from trackhub._couriers import Courier
from trackhub._errors import SetupError
from trackhub._folder import RunFolder
from trackhub._lookup import find_run, runs_in, with_children
from trackhub._messages import printable, say
from trackhub._pool import pool
from trackhub._secrets import mask_text
from trackhub._sync import Sync
from trackhub._targets import Plan
from trackhub._trackers import describe_pending


def sync(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Ids, names or folders. Default: every run."),
    ] = None,
    to: Annotated[
        list[str] | None, typer.Option(metavar="TRACKER", help="Send to this tracker, as it is set up now.")
    ] = None,
    dir: Annotated[Path | None, typer.Option(help="Where the journals are. Default: ./.trackhub")] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds to wait without progress. Default: 30")
    ] = None,
) -> None:
    """Deliver what the trackers still lack. Exits with 1 if anything stays undelivered."""
    settings = _settings.load(dir=dir, timeout=timeout)
    if to and not runs:
        raise SetupError("Say which run to send: trackhub sync RUN --to TRACKER")
    trackers = list(_settings.parse("trackers", ",".join(to or ()), "--to"))
    folders = with_children([find_run(settings.dir, run) for run in runs]) if runs else runs_in(settings.dir)
    session, complete, idle = Sync(settings), True, True
    try:
        for folder in folders:
            try:
                if folder.is_live():
                    say(f"{folder.path.name} is still running, and its own workers deliver it.")
                    complete &= not trackers
                elif plans := session.plans(folder, trackers):
                    idle = False
                    complete &= _deliver(session, folder, plans)
            except SetupError as error:
                say(f"{folder.path.name}: {error}")
                complete = False
    finally:
        pool.shut_down()
    if idle and complete:
        print("Nothing is pending." if folders else f"There are no runs in {settings.dir}.")
    raise typer.Exit(0 if complete else 1)


def _deliver(session: Sync, folder: RunFolder, plans: list[Plan]) -> bool:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        size = folder.size(max(plan.target.last_attempt for plan in plans))
        tasks = {
            plan.target.name: bars.add_task(f"{folder.path.name} to {plan.target.name}", total=size)
            for plan in plans
        }

        def show(waiting: list[Courier]) -> None:
            sent = {courier.target.name: courier.progress.sent for courier in waiting}
            for name, task in tasks.items():
                bars.update(task, completed=sent.get(name, size))

        couriers = session.deliver(folder, plans, show)
    for courier in couriers:
        if courier.progress.done:
            where = mask_text(courier.state(None).link or "")
            print(
                printable(
                    f"{folder.path.name}: delivered to {courier.target.name}: {where}".removesuffix(": ")
                )
            )
        else:
            say(describe_pending(courier))
    return all(courier.progress.done for courier in couriers)
