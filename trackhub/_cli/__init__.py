"""The `trackhub` command."""

from __future__ import annotations

import sys

import typer

from trackhub._cli.plugins import plugins
from trackhub._cli.sync import sync
from trackhub._errors import TrackhubError
from trackhub._messages import describe, say

app = typer.Typer(
    help="Inspect and deliver training runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (plugins, sync):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="trackhub")
    except (TrackhubError, OSError) as error:
        say(describe(error))
        sys.exit(2)
