"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Dir = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="Where the journals are. Default: .trackhub, here or above"),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="An id or its beginning, a name or a folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ReadTimeout = Annotated[
    float,
    typer.Option(min=0, max=1e6, metavar="SECONDS", help="How long a tracker may take to return a run."),
]

# Choosing runs, as `runs`, `report` and `export` do.
Runs = Annotated[
    list[str] | None, typer.Argument(metavar="RUN", help="Ids, names or folders. Default: all runs.")
]
Project = Annotated[str | None, typer.Option(metavar="NAME", help="Only this project's runs.")]
GroupName = Annotated[str | None, typer.Option(metavar="NAME", help="Only this group's runs.")]
Tags = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only runs with this tag. Can be repeated.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="CONDITION", help='Only runs where, say, "opt/lr < 0.05". Can be repeated.'),
]
GroupBy = Annotated[
    list[str] | None,
    typer.Option(metavar="PARAM", help="Average the runs that share this param's value. Can be repeated."),
]
Params = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Show this param; * matches anything. Can be repeated."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option(metavar="[min:|max:]NAME", help="Show this metric's last or best value. Can be repeated."),
]
Sort = Annotated[
    str | None,
    typer.Option(
        metavar="[min:|max:]NAME", help="Sort by a metric or param: lowest first, or highest for max:."
    ),
]
Reverse = Annotated[bool, typer.Option("--reverse", help="Reverse the order.")]
