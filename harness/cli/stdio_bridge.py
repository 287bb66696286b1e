"""What the commands that stand in for `codex app-server` share."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_cache_path

from harness.cli.output import plain
from protocol import CodexError, ConnectionClosed
from protocol.cassettes import CassetteError, ReplayMismatch

_RESTART_WITHIN_S = 600
_BOOKMARK_HEADER = b"midturn bookmark 1\n"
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


State = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Where to keep its place over a restart. Default: a file for each parent process.",
    ),
]


class Bookmark:
    """What a process leaves for the one that its client starts next, as after a crash of Codex."""

    def __init__(self, command: str, cassette: Path, path: Path | None) -> None:
        client = os.fsencode(f"{command} {os.getppid()} {cassette.resolve()}")
        self._path = path or user_cache_path("midturn") / "bookmarks" / sha256(client).hexdigest()

    def take(self) -> bytes | None:
        """Remove it, and return what it held. An old one is from a client that never came back."""
        try:
            age_s, data = time.time() - self._path.stat().st_mtime, self._path.read_bytes()
            if not data.startswith(_BOOKMARK_HEADER):
                raise CassetteError(f"{self._path} holds something else: give --state a new file")
            self._path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise CassetteError(f"cannot use {self._path}: {error.strerror}") from error
        if age_s > _RESTART_WITHIN_S:
            return None
        return data.removeprefix(_BOOKMARK_HEADER)

    def leave(self, data: bytes = b"") -> None:
        """Only its owner may read it, since a client's frames may hold secrets."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            self._path.write_bytes(_BOOKMARK_HEADER + data)
        except OSError as error:
            advice = "name another file with --state"
            raise CassetteError(f"cannot write {self._path}: {error.strerror}; {advice}") from error


@contextmanager
def reporting(command: str) -> Iterator[None]:
    """Turn an error into its message and its exit status."""
    try:
        yield
    except CodexError as error:
        typer.echo(f"midturn {command}: {plain(str(error))}", err=True)
        raise typer.Exit(next(n for kind, n in _EXIT_CODES if isinstance(error, kind))) from None
