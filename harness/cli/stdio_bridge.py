"""What the commands that stand in for `codex app-server` share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from harness.cli.output import plain
from protocol import CodexError, ConnectionClosed
from protocol.cassettes import ReplayMismatch

_EXIT_CODES = ((ReplayMismatch, 1), (ConnectionClosed, 3), (CodexError, 2))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise typer.BadParameter(f"{text!r} is no regular expression: {error}") from None


Scrub = Annotated[
    list[re.Pattern] | None,  # type: ignore[type-arg]  # Typer takes no nested parameters.
    typer.Option(metavar="REGEX", parser=_pattern, help="Hide its matches too. Repeatable."),
]


@contextmanager
def reporting(command: str) -> Iterator[None]:
    """Turn an error into its message and its exit status."""
    try:
        yield
    except CodexError as error:
        typer.echo(f"midturn {command}: {plain(str(error))}", err=True)
        raise typer.Exit(next(n for kind, n in _EXIT_CODES if isinstance(error, kind))) from None
