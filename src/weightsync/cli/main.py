"""The entry point: it registers the commands, and turns failures into one line."""

import sys
from typing import Annotated

import typer

import weightsync
from weightsync.cli import checkpoints, console, operator, push
from weightsync.errors import SyncError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (operator.operator, push.push, checkpoints.inspect, checkpoints.export):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(weightsync.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Gets model weights from trainers into running inference engines."""


def main() -> None:
    try:
        app()
    except (SyncError, OSError, ModuleNotFoundError) as error:  # the operator's image has no torch
        console.error(str(error))
        sys.exit(1)
