"""`trackhub export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trackhub._base.errors import SetupError
from trackhub._base.messages import say
from trackhub._cli._options import Dir, GroupName, Project, Runs, Tags, Where


def export(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .parquet or .csv file.")],
    runs: Runs = None,
    project: Project = None,
    group: GroupName = None,
    tag: Tags = None,
    where: Where = None,
    dir: Dir = None,
) -> None:
    """Write every point of the runs to one Parquet or CSV file."""
    from trackhub._cli._output import check_out, draft_of, from_extra
    from trackhub._cli._point_files import write_csv, write_parquet
    from trackhub._cli._screen import counted
    from trackhub._cli._selection import RunSelection

    out = check_out(out, ".parquet", ".csv")
    is_parquet = out.suffix.lower() == ".parquet"
    if is_parquet:
        from_extra("pyarrow.parquet", "Parquet")
    selection = RunSelection(dir, named=runs, project=project, group=group, tags=tag, where=where)
    for problem in selection.problems:
        say(problem)
    if not selection.runs:
        raise SetupError(selection.absence)
    points = selection.begin_reading()
    with draft_of(out) as draft:
        (write_parquet if is_parquet else write_csv)(draft, selection.runs)
    say(f"wrote {counted(points, 'point')} of {counted(len(selection.runs), 'run')} to {out}")
