"""`trackhub verify`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trackhub._base.messages import say
from trackhub._cli._options import Dir, Json, ReadTimeout
from trackhub._reading.lookup import find_run, settings_for_reading, with_children

if TYPE_CHECKING:
    from trackhub._cli._screen import Screen
    from trackhub._maintenance.verification import Verdict

_MOST_FINDINGS = 30
_NOUNS = {
    "series": "point",
    "params": "param",
    "summary": "summary value",
    "media": "rich value",
    "artifacts": "artifact",
    "versions": "older version",
}


def verify(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Ids, names or folders.")],
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit with 1 if anything is unchecked.")
    ] = False,
    timeout: ReadTimeout = 300,
    dir: Dir = None,
    as_json: Json = False,
) -> None:
    """Compare what each tracker holds with the journal. Exits with 1 if they differ."""
    from trackhub._cli._screen import Screen, print_json
    from trackhub._maintenance.read_back import Readers
    from trackhub._maintenance.verification import Verifier

    settings = settings_for_reading(dir, announce=say)
    folders = with_children([find_run(settings.dir, run) for run in runs])
    screen, reports, results = Screen(), [], set()
    with Readers(timeout) as readers:
        verifier = Verifier(settings, readers)
        for folder in folders:
            identity = folder.newest()[1]
            verdicts = verifier.verify(folder)
            results |= {verdict.result for verdict in verdicts} or {"unchecked"}
            if as_json:
                trackers = {verdict.tracker: _as_json(verdict) for verdict in verdicts}
                reports.append({"id": identity.id, "name": identity.name, "trackers": trackers})
                continue
            screen.print(screen.text(identity.name, "bold"), f" ({identity.id})")
            if not verdicts:
                screen.print("  ", screen.state("unchecked"), ": the run has no tracker")
            for verdict in verdicts:
                _print(screen, verdict)
                if verdict.tracker != "journal" and any(
                    finding.kind == "missing" for finding in verdict.findings
                ):
                    run = identity.id if folder.path.parent == Path.cwd() / ".trackhub" else folder.path
                    command = shlex.join(["trackhub", "sync", str(run), "--to", verdict.tracker, "--again"])
                    screen.print(f"    To send the run again: {command}")
    if as_json:
        print_json(reports)
    raise typer.Exit(1 if "differs" in results or (strict and results != {"matches"}) else 0)


def _as_json(verdict: Verdict) -> dict[str, Any]:
    findings = [finding._asdict() for finding in verdict.findings]
    return {"result": verdict.result, "compared": verdict.compared, "findings": findings}


def _print(screen: Screen, verdict: Verdict) -> None:
    from trackhub._cli._screen import counted

    compared = [
        counted(count, _NOUNS[part]) if part in _NOUNS else part
        for part, count in verdict.compared.items()
        if count
    ]
    scope = f" (compared {', '.join(compared)})" if compared else ""
    screen.print(f"  {verdict.tracker}: ", screen.state(verdict.result), scope)
    findings = sorted(verdict.findings, key=lambda each: (each.kind == "unchecked", each.part != "run"))
    for kind, part, name, detail in findings[:_MOST_FINDINGS]:
        subject = part if name is None else f"{'series' if part == 'series' else _NOUNS[part]} {name}"
        screen.print(
            "    ",
            screen.state(kind),
            " " * (11 - len(kind)),
            "" if part == "run" else f"{subject}: ",
            detail,
        )
    if more := len(findings[_MOST_FINDINGS:]):
        screen.print(f"    and {more:,} more; --json has all")
