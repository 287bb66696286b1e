"""The `midturn` command. Each subcommand is a module here with a function named `command`."""

import sys
from importlib import import_module

import typer

COMMANDS = ("demo", "chat", "serve", "record", "replay", "conformance", "doctor")


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def midturn() -> None:
        """Plug Codex into a chat gateway, and give every message one true outcome."""

    # Only the subcommand in use is imported, so none pays for another's libraries.
    for name in [name for name in COMMANDS if name in sys.argv[1:2]] or COMMANDS:
        app.command(name)(import_module(f"harness.cli.{name}").command)
    app(prog_name="midturn")
