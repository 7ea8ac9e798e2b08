"""`trackhub import`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import describe, say
from trackhub._cli._options import Dir, Json
from trackhub._journal.folder import RunFolder
from trackhub._setup import settings as _settings

if TYPE_CHECKING:
    from rich.progress import Progress

    from trackhub._importing.importing import Outcome
    from trackhub._importing.search import Finding, Search

Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE", help="Folders to search, files, or a tracker's URI.")
]
To = Annotated[list[str] | None, typer.Option(metavar="TRACKER", help="Also send the runs to this tracker.")]
Project = Annotated[str | None, typer.Option(metavar="P", help="The project. Default: each run's own.")]
Step = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The step's column, if SOURCE is a table file.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Report what would be added, and change nothing.")]


def import_(
    sources: Sources,
    to: To = None,
    project: Project = None,
    step: Step = None,
    dry_run: DryRun = False,
    json: Json = False,
    dir: Dir = None,
) -> None:
    """Bring in runs that other tools logged. Exits with 1 if any is damaged, and 2 if none is found."""
    from rich.console import Console
    from rich.progress import Progress

    from trackhub._cli._import_report import print_report, print_report_as_json
    from trackhub._importing.search import Search
    from trackhub._setup.checking import check_plugins

    settings = _settings.load(dir=dir)
    project = None if project is None else _settings.parse("project", project, "--project")
    trackers = list(_settings.parse("trackers", ",".join(to or ()), "--to"))
    check_plugins(settings, trackers, only_trackers=True)
    search, console = Search(step), Console(stderr=True)
    outcomes: list[Outcome] = []
    interrupted = False
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
            findings = _find(search, sources, bars)
            if findings:
                _read(findings, outcomes, settings, project, dry_run, bars)
            if trackers and not dry_run:
                _deliver(outcomes, settings, trackers, bars)
    except KeyboardInterrupt:
        interrupted = True
    (print_report_as_json if json else print_report)(outcomes, search, dry_run)
    if interrupted:
        say("Interrupted. The same command goes on from here.")
        raise typer.Exit(130)
    if search.damage or any(each.damage or "pending" in each.trackers.values() for each in outcomes):
        raise typer.Exit(1)
    if not any(each.id for each in outcomes):
        raise SetupError(
            f"Found no run to import. Looked for: {', '.join(search.formats)}. "
            "Any other table, in CSV, TSV or JSON Lines, is read when you give it by name."
        )


def _find(search: Search, sources: list[str], bars: Progress) -> list[Finding]:
    from trackhub._cli._screen import counted
    from trackhub._importing.joining import merged_and_sorted

    task, findings = bars.add_task("Searching", total=None), []
    for found in [search.find(source) for source in dict.fromkeys(sources)]:
        for finding in found:
            findings.append(finding)
            bars.update(task, description=f"Searching: {counted(len(findings), 'run')}")
    bars.remove_task(task)
    return merged_and_sorted(findings)


def _read(
    findings: list[Finding],
    outcomes: list[Outcome],
    settings: _settings.Settings,
    project: str | None,
    dry_run: bool,
    bars: Progress,
) -> None:
    from trackhub._importing.importing import importer

    task = bars.add_task("Reading", total=len(findings))
    with importer(settings, project, dry_run=dry_run) as session:
        for finding in findings:
            label = f"Reading run {len(outcomes) + 1:,} of {len(findings):,}"
            bars.update(task, description=label)

            def show(scalars: int, label: str = label) -> None:
                bars.update(task, description=f"{label}: {scalars:,} scalars")

            outcomes.append(session.take(finding, show))
            bars.advance(task)


def _deliver(
    outcomes: list[Outcome], settings: _settings.Settings, trackers: list[str], bars: Progress
) -> None:
    from trackhub._delivery.cursor import stored_state
    from trackhub._maintenance.sync import Sync
    from trackhub._workers.pool import pool
    from trackhub._workers.trackers import describe_pending

    states: dict[str, dict[str, str]] = {}
    for each in outcomes:
        if each.id:
            each.trackers = states.setdefault(each.id, dict.fromkeys(trackers, "pending"))
    folders = {id: RunFolder(settings.dir / id) for id in states}
    sizes = {id: folder.size(max(folder.segments())) for id, folder in folders.items()}
    task = bars.add_task(f"Sending to {', '.join(trackers)}", total=sum(sizes.values()))
    session, done, working = Sync(settings), 0, list(trackers)
    try:
        for id, folder in folders.items():
            try:
                targets = session.targets(folder, working) if working else []
            except SetupError as error:
                say(f"{id}: {describe(error)}")
                continue
            due = [target for target in targets if stored_state(folder, target).state != "delivered"]
            states[id] |= {target.name: "delivered" for target in targets if target not in due}
            for handle in session.deliver(
                folder,
                due,
                lambda waiting, done=done: bars.update(  # type: ignore[misc]
                    task, completed=done + min((each.progress.sent for each in waiting), default=0)
                ),
            ):
                if handle.state(None).state == "delivered":
                    states[id][handle.target.name] = "delivered"
                else:
                    say(describe_pending(handle))
                    # A tracker that is down would cost each further run the whole timeout.
                    if not handle.progress.refused:
                        working.remove(handle.target.name)
            done += sizes[id]
            bars.update(task, completed=done)
    finally:
        pool.shut_down()
