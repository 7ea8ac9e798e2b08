"""`trackhub report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import say, suggest
from trackhub._cli._options import (
    Dir,
    GroupBy,
    GroupName,
    Metrics,
    Params,
    Project,
    Reverse,
    Runs,
    Sort,
    Tags,
    Where,
)


def report(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .html file.")],
    runs: Runs = None,
    project: Project = None,
    group: GroupName = None,
    tag: Tags = None,
    where: Where = None,
    group_by: GroupBy = None,
    param: Params = None,
    metric: Metrics = None,
    sort: Sort = None,
    reverse: Reverse = False,
    curve: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Draw this series; * matches anything. Can be repeated."),
    ] = None,
    x: Annotated[
        str | None, typer.Option(metavar="NAME", help="Draw against this series, or the step.")
    ] = None,
    title: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The heading. Default: the project")
    ] = None,
    dir: Dir = None,
) -> None:
    """Write one HTML file that compares runs. It opens without a network."""
    from trackhub._cli._output import check_out, draft_of, from_extra
    from trackhub._cli._report.page import contents, page
    from trackhub._cli._screen import amount, counted
    from trackhub._cli._selection import RunSelection
    from trackhub._reading.interest import metrics_by_interest
    from trackhub._reading.listing import chosen

    out = check_out(out, ".html", ".htm")
    library = from_extra("plotly.offline", "A report").get_plotlyjs()
    selection = RunSelection(
        dir,
        named=runs,
        project=project,
        group=group,
        tags=tag,
        where=where,
        group_by=group_by,
        params=param,
        metrics=metric,
        sort=sort,
        reverse=reverse,
    )
    for problem in selection.unreadable.values():
        say(problem)
    if not selection.runs:
        raise SetupError(selection.absence)
    known = metrics_by_interest(selection.runs, with_summary=False)
    asked = chosen(curve or (), known, "There is no series")
    if x not in (None, "step", *known):
        raise SetupError(f"There is no series {x!r} to draw against. {suggest(str(x), known)}")
    selection.begin_reading()
    data = contents(selection, asked, x, title)
    with draft_of(out) as draft:
        draft.write_text(page(data, library), encoding="utf-8")
    for remark in data["remarks"]:
        say(remark)
    say(f"wrote {counted(len(selection.runs), 'run')} to {out} ({amount(out.stat().st_size)})")
