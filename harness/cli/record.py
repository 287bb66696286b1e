"""`midturn record`: sit between any client and Codex, and write a cassette."""

import os
import sys
from pathlib import Path
from typing import Annotated

import anyio
import typer

from harness.cli.stdio_bridge import Bookmark, Scrub, State, reporting
from protocol import ConnectionClosed, stdio
from protocol.bridge import StdioBridge
from protocol.cassettes import Recorder
from protocol.transports.base import Opener


def command(
    cassette: Annotated[Path, typer.Argument(help="The file to write. It is replaced.")],
    args: Annotated[
        list[str] | None, typer.Argument(help="After --: arguments for codex app-server.")
    ] = None,
    codex: Annotated[
        str | None, typer.Option(metavar="PATH", help="The binary. Default: the one Midturn uses.")
    ] = None,
    home: Annotated[Path | None, typer.Option(help="Its CODEX_HOME. Default: your own.")] = None,
    scrub: Scrub = None,
    state: State = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="METHOD", help="Leave out these requests, such as polls. Repeatable."),
    ] = None,
) -> None:
    """Record a cassette. Have your client start this in place of `codex app-server`.

    Exits 0 when the client leaves, 2 if it could not record, and 3 if Codex went away.
    """
    args = list(args or ())
    if "app-server" in args:
        args.remove("app-server")  # So a wrapper script can pass on all that Codex would get.
    recorder = Recorder(cassette, filters=scrub or (), ignore=ignore or ())
    if os.isatty(0):
        typer.echo("Waiting for a client's frames on standard input. Ctrl-D ends.", err=True)
    with reporting("record"):
        # The client must get every frame as Codex sent it, however large.
        child = stdio(codex, home=home, args=args, max_frame_bytes=sys.maxsize)
        anyio.run(_record, recorder, child, Bookmark("record", cassette, state))


async def _record(recorder: Recorder, child: Opener, bookmark: Bookmark) -> None:
    """After a crash of Codex, the client's next process adds to the same cassette."""
    if bookmark.take() is not None and recorder.path.exists():
        recorder.resume()
    bridge = StdioBridge()
    try:
        async with bridge.open(), recorder.wrap(child) as codex:
            await bridge.run(codex)
    except ConnectionClosed:
        if recorder.has_met_codex:
            bookmark.leave()
        raise
