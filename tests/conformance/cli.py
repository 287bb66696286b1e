import typer
from typer.testing import CliRunner


def invoke(command, *args):
    app = typer.Typer(add_completion=False)
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def filtered(path, binary, expression):
    """An executable that is Codex, with `sed` applied to its frames."""
    return script(path, f"'{binary}' \"$@\" | sed -u '{expression}'")
