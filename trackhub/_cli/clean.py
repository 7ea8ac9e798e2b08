"""`trackhub clean`."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import say
from trackhub._cli._options import Dir, ReadTimeout
from trackhub._reading.lookup import find_run, runs_in, settings_for_reading, with_children

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def clean(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Ids, names or folders. Default: every run."),
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Also remove whole runs that ended this long ago: 12h, 30d, 8w or 0."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be removed, and remove nothing.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Remove data even if no tracker has a copy of it.")
    ] = False,
    timeout: ReadTimeout = 300,
    dir: Dir = None,
) -> None:
    """Delete local snapshots and old runs that a tracker holds."""
    from trackhub._cli._screen import Screen, amount, counted
    from trackhub._maintenance.cleaning import Cleaner
    from trackhub._maintenance.leftovers import remove_discarded_runs
    from trackhub._maintenance.read_back import Readers
    from trackhub._maintenance.verification import Verifier

    settings = settings_for_reading(dir, announce=say)
    age = None if older_than is None else _seconds(older_than)
    folders = with_children([find_run(settings.dir, run) for run in runs]) if runs else runs_in(settings.dir)
    screen, total, spared, failed = Screen(), 0, False, False
    remove, free, keep = (
        ("would remove", "would free", "would keep") if dry_run else ("removed", "freed", "kept")
    )
    if not dry_run:
        remove_discarded_runs(settings.dir)
    with Readers(timeout) as readers:
        cleaner = Cleaner(Verifier(settings, readers), older_than=age, force=force, dry_run=dry_run)
        for folder, outcome in cleaner.clean(folders):
            who = folder.path.name
            if outcome.error:
                say(f"{who}: {outcome.error}")
            elif outcome.in_use:
                screen.print(f"{who}: left alone, since {outcome.in_use}")
            elif outcome.whole_run:
                screen.print(f"{who}: {remove} the run ({amount(outcome.size)})")
            elif outcome.snapshots:
                screen.print(
                    f"{who}: {free} {counted(len(outcome.snapshots), 'snapshot')} ({amount(outcome.size)})"
                )
            for reason in outcome.kept:
                screen.print(f"{who}: {keep} {reason}")
            total += outcome.size
            spared |= bool(outcome.kept)
            failed |= bool(outcome.error)
    screen.print(f"{free.capitalize()} {amount(total) if total else 'nothing'}.")
    if spared:
        screen.print("What is kept can be sent with trackhub sync, or removed with --force.")
    raise typer.Exit(1 if failed else 0)


def _seconds(age: str) -> float:
    if age.strip() == "0":
        return 0
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhdw])\s*", age)):
        raise SetupError(f"--older-than must be a number with s, m, h, d or w, as in 30d; got {age!r}.")
    return float(match[1]) * _SECONDS[match[2]]
