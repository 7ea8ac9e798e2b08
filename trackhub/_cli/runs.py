"""`trackhub runs`."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import say
from trackhub._cli._options import (
    Dir,
    GroupBy,
    GroupName,
    Json,
    Metrics,
    Params,
    Project,
    Reverse,
    Sort,
    Tags,
    Where,
)

if TYPE_CHECKING:
    from trackhub._cli._selection import RunSelection

_UNASKED_PARAMS = 4
_UNASKED_METRICS = 3


class Format(str, enum.Enum):
    TABLE = "table"
    CSV = "csv"
    MARKDOWN = "markdown"


def runs(
    project: Project = None,
    group: GroupName = None,
    tag: Tags = None,
    where: Where = None,
    group_by: GroupBy = None,
    param: Params = None,
    metric: Metrics = None,
    sort: Sort = None,
    reverse: Reverse = False,
    format: Annotated[Format, typer.Option(help="How to print the table.")] = Format.TABLE,
    dir: Dir = None,
    as_json: Json = False,
) -> None:
    """List the runs, newest first, with the params that differ."""
    from trackhub._cli._screen import Screen, print_json
    from trackhub._cli._selection import RunSelection

    if as_json and format is not Format.TABLE:
        raise SetupError(f"Give either --json or --format {format.value}.")
    if group_by and param:
        raise SetupError("Give either --param or --group-by, whose params are the columns.")
    selection = RunSelection(
        dir,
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
    if as_json:
        print_json(_groups_as_json(selection) if group_by else _runs_as_json(selection))
    elif selection.runs or format is not Format.TABLE:
        (_print_groups if group_by else _print_runs)(selection, format)
    elif selection.is_filtered or not selection.unreadable:
        Screen().print(selection.absence)
    for problem in selection.problems:
        say(problem)


def _runs_as_json(selection: RunSelection) -> list[dict[str, Any]]:
    unreadable = [
        {"id": path.name, "name": path.name, "status": "unreadable", "dir": str(path), "problems": [why]}
        for path, why in selection.unreadable.items()
    ]
    return [run.as_json() for run in selection.runs] + ([] if selection.is_filtered else unreadable)


def _groups_as_json(selection: RunSelection) -> list[dict[str, Any]]:
    metrics = selection.columns(None).metrics
    return [
        {
            "params": group.params,
            "runs": [run.outline.identity.id for run in group.runs],
            "metrics": {
                name: dict(zip(("count", "mean", "std"), group.spread(name), strict=True)) for name in metrics
            },
        }
        for group in selection.groups
    ]


def _print_runs(selection: RunSelection, format: Format) -> None:
    from trackhub._cli._run_export import print_csv, print_markdown
    from trackhub._cli._run_table import print_runs
    from trackhub._cli._screen import Screen
    from trackhub._reading.interest import differing_params

    shown = selection.columns(None if format is Format.CSV else _UNASKED_METRICS)
    if format is Format.CSV:
        print_csv(selection.runs, shown)
    elif format is Format.MARKDOWN:
        print_markdown(selection.runs, shown)
    elif shown.asked_params:
        print_runs(Screen(), selection.runs, shown)
    else:
        printed = print_runs(Screen(), selection.runs, shown._replace(params=shown.params[:_UNASKED_PARAMS]))
        if rest := [name for name in differing_params(selection.runs) if name not in printed]:
            say(f"the runs also differ in {_some(rest)}; see --param or --format csv")


def _print_groups(selection: RunSelection, format: Format) -> None:
    from trackhub._cli._run_export import print_groups_as_csv, print_groups_as_markdown
    from trackhub._cli._run_table import print_groups
    from trackhub._cli._screen import Screen
    from trackhub._reading.groups import averaged_over

    shown = selection.columns(None if format is Format.CSV else _UNASKED_METRICS)
    if format is Format.CSV:
        print_groups_as_csv(selection.groups, selection.group_by, shown.metrics)
    elif format is Format.MARKDOWN:
        print_groups_as_markdown(selection.groups, selection.group_by, shown.metrics)
    else:
        print_groups(Screen(), selection.groups, selection.group_by, shown)
        if varied := averaged_over(selection.groups):
            say(f"mean and standard deviation over runs that differ in {_some(varied)}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
