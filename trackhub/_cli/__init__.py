"""The `trackhub` command."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from trackhub._base.errors import TrackhubError
from trackhub._base.messages import describe, say
from trackhub._cli.clean import clean
from trackhub._cli.edit import edit
from trackhub._cli.export import export
from trackhub._cli.fetch import fetch
from trackhub._cli.import_ import import_
from trackhub._cli.logs import logs
from trackhub._cli.new_plugin import new_plugin
from trackhub._cli.plugins import plugins
from trackhub._cli.promote import promote
from trackhub._cli.report import report
from trackhub._cli.run import RUN_SETTINGS, run
from trackhub._cli.runs import runs
from trackhub._cli.show import show
from trackhub._cli.sync import sync
from trackhub._cli.verify import verify

app = typer.Typer(
    help="Capture, inspect and deliver training runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=RUN_SETTINGS)(run)
for command in (
    runs,
    show,
    report,
    export,
    logs,
    fetch,
    promote,
    edit,
    sync,
    verify,
    clean,
    plugins,
    new_plugin,
):
    app.command()(command)
app.command("import")(import_)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"trackhub {version('trackhub-ml')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="trackhub")
    except (TrackhubError, OSError) as error:
        say(describe(error))
        sys.exit(2)
