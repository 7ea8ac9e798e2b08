"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Dir = Annotated[Path | None, typer.Option(help="Where the journals are. Default: ./.trackhub")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ReadTimeout = Annotated[
    float,
    typer.Option(min=0, max=1e6, metavar="SECONDS", help="How long a tracker may take to return a run."),
]
