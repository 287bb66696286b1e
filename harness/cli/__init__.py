"""The `midturn` command. Each subcommand is a module here with a function named `command`."""

import sys
from importlib import import_module
from typing import Annotated

import typer

COMMANDS = ("demo", "chat", "serve", "record", "replay", "conformance", "doctor")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"midturn {version('midturn')}")
        raise typer.Exit


def _midturn(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Plug Codex into a chat gateway, and give every message one true outcome."""


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_midturn)
    # Only the subcommand in use is imported, so none pays for another's libraries.
    named = [name for name in COMMANDS if name in sys.argv[1:2]]
    for name in named if named or "--version" in sys.argv[1:2] else COMMANDS:
        app.command(name)(import_module(f"harness.cli.{name}").command)
    app(prog_name="midturn")
