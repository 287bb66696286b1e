"""`midturn replay`: draw a cassette, or play it in place of Codex."""

import shlex
import time
from pathlib import Path
from typing import Annotated

import anyio
import msgspec
import typer
from rich.console import Console

from harness.cli import timeline
from harness.cli.stdio_bridge import Bookmark, Scrub, State, reporting
from protocol import ConnectionClosed
from protocol.bridge import StdioBridge
from protocol.cassettes import Player
from protocol.cassettes.format import load
from protocol.cassettes.matching import Match
from protocol.cassettes.player import Progress


def _positive(value: float | None) -> float | None:
    if value is not None and not value >= 0.001:
        raise typer.BadParameter("must be at least 0.001")
    return value


def command(
    cassette: Annotated[Path, typer.Argument(help="A file that was recorded.")],
    args: Annotated[
        list[str] | None, typer.Argument(help="After --: what Codex would get. Ignored.")
    ] = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Stand in for codex app-server.")] = False,
    speed: Annotated[
        float | None, typer.Option(callback=_positive, help="Keep the pauses: 1 is real time.")
    ] = None,
    patience: Annotated[
        float, typer.Option(callback=_positive, help="Seconds by which the client may be late.")
    ] = 5,
    scrub: Scrub = None,
    state: State = None,
    match: Annotated[
        Match, typer.Option(help="How closely the client's frames must match.")
    ] = "prompt",
    everything: Annotated[
        bool, typer.Option("--all", help="Draw every frame, the routine ones too.")
    ] = False,
) -> None:
    """Draw a cassette as a timeline, or with --stdio play it to a client.

    Exits 1 for a mismatch, 2 for an unusable cassette, and 3 where the recorded Codex went away.
    """
    if args and not stdio:
        raise typer.BadParameter("give one cassette; further arguments go with --stdio")
    with reporting("replay"):
        if stdio:
            command = f"have the client start `midturn record {shlex.quote(str(cassette))}`"
            player = Player(
                cassette,
                speed=speed,
                filters=scrub or (),
                patience_s=patience,
                match=match,
                record_with=command,
            )
            anyio.run(_play, player, Bookmark("replay", cassette, state))
        else:
            _draw(cassette, speed, everything)


async def _play(player: Player, bookmark: Bookmark) -> None:
    """A process plays one connection, and the client's next process plays the next."""

    def leave_bookmark() -> None:
        if player.progress.connections < player.connections:
            bookmark.leave(msgspec.json.encode(player.progress))

    if player.connections > 1 and (progress := bookmark.take()):
        player.resume(msgspec.json.decode(progress, type=Progress))
    bridge = StdioBridge()
    async with bridge.open():
        try:
            async with player.connect() as line:
                await bridge.run(line, player.hang_up)
        except ConnectionClosed:
            leave_bookmark()
            raise
        player.finish(so_far=True)
        leave_bookmark()


def _sleep_until(due_s: float) -> None:
    """A minute at a time, since a cassette may hold a pause that is too long for one sleep."""
    left_s = due_s - time.monotonic()
    while left_s > 0:
        time.sleep(min(left_s, 60))
        left_s = due_s - time.monotonic()


def _draw(path: Path, speed: float | None, everything: bool) -> None:
    cassette, console = load(path), Console(highlight=False)
    console.print(timeline.title(path.name, cassette), soft_wrap=True)
    started_s = time.monotonic()
    for at_ms, row in timeline.rows(cassette, everything=everything):
        if speed:
            _sleep_until(started_s + at_ms / 1000 / speed)
        if console.is_terminal:
            row.truncate(console.width, overflow="ellipsis")
        console.print(row, soft_wrap=True)
