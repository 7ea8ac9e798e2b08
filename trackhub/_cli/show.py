"""`trackhub show`."""

from __future__ import annotations

from typing import Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import say, suggest
from trackhub._cli._options import Dir, Json
from trackhub._reading.lookup import find_run, settings_for_reading


def show(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Ids, names or folders.")],
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Draw this series; * matches anything. Can be repeated."),
    ] = None,
    x: Annotated[
        str | None, typer.Option(metavar="NAME", help="Draw against this series, or the step.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show everything, not just one screen.")] = False,
    dir: Dir = None,
    as_json: Json = False,
) -> None:
    """Show a run, or compare several."""
    from trackhub._cli._chart import axis_problems
    from trackhub._cli._run_brief import print_brief
    from trackhub._cli._run_details import print_details
    from trackhub._cli._run_facts import details_as_json
    from trackhub._cli._screen import Screen, print_json
    from trackhub._reading.interest import metrics_by_interest
    from trackhub._reading.listing import ListedRun, chosen

    root = settings_for_reading(dir, announce=say).dir
    folders = {folder.path: folder for folder in (find_run(root, run) for run in runs)}
    listed = [ListedRun.of(folder, say) for folder in folders.values()]
    known = metrics_by_interest(listed, with_summary=False)
    names = chosen(metric or (), known, "There is no series") or known
    if x not in (None, "step", *known):
        raise SetupError(f"There is no series {x!r} to draw against. {suggest(str(x), known)}")
    if as_json:
        print_json([details_as_json(run) for run in listed])
    elif everything:
        print_details(Screen(), listed, names, x)
    else:
        print_brief(Screen(), listed, names, x, asked=bool(metric))
    for run in listed:
        for problem in (*axis_problems(run.outline, names if metric else [], x), *run.outline.problems):
            say(problem)
