"""The `midturn` command. Each subcommand is a module here with a function named `command`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from harness.cli.output import Level, with_logging

COMMANDS = (
    "demo",
    "chat",
    "serve",
    "token",
    "store",
    "login",
    "scripted",
    "record",
    "replay",
    "conformance",
    "doctor",
)
_LOG_LEVELS = {"serve": Level.INFO}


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
    """Run the command line."""
    make_app(_needed_commands(sys.argv[1:]))(prog_name="midturn")


def make_app(commands: Sequence[str]) -> typer.Typer:
    """Build the Typer app with the subcommands that `commands` names."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_midturn)
    for name in commands:
        command = with_logging(
            import_module(f"harness.cli.{name}").command,
            default_level=_LOG_LEVELS.get(name, Level.WARNING),
            reads_variables=name != "demo",  # The demo runs alike on every machine.
        )
        app.command(name)(command)
    return app


def _needed_commands(arguments: list[str]) -> Sequence[str]:
    """Only the subcommand in use is imported, so none pays for another's libraries."""
    if arguments and arguments[0] in COMMANDS:
        return arguments[:1]
    if arguments and arguments[0] == "--version":
        return ()
    return COMMANDS
