"""`midturn store copy`: moves a state directory into PostgreSQL."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import Options, reporting
from harness.cli.output import plain
from harness.cli.serve import needing_the_extra
from harness.cluster.opening import needing_postgres
from harness.errors import ConfigError
from harness.host.options import check_store_url


class Action(StrEnum):
    COPY = "copy"


def command(
    action: Action,
    source: Annotated[Path, typer.Argument(metavar="FROM", help="A state directory, not in use.")],
    target: Annotated[
        str, typer.Argument(metavar="[TO]", help="A postgresql:// URL. Default: MIDTURN_STORE.")
    ] = "",
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The server's, which names Codex's home.")
    ] = None,
    codex_home: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A Codex home with its conversations. Repeatable."),
    ] = None,
) -> None:
    """Copy a state directory into an empty PostgreSQL database: all of it, or nothing."""
    with reporting("store"):
        with needing_postgres():
            from harness.store.postgres.copying import copy_state
        from harness.runtimes.codex.travel import HomeRollouts

        url, folder = target or os.environ.get("MIDTURN_STORE"), source.expanduser()
        if not url:
            raise ConfigError("give the database's URL, or set MIDTURN_STORE")
        check_store_url(url)
        homes = [home.expanduser() for home in codex_home or _configured_homes(config)]
        rollouts = HomeRollouts(homes)
        counts = copy_state(folder, url, _tokens(folder), rollouts.items_of)
        counts["Codex conversations"] = rollouts.found
        names = "sessions", "messages", "events", "posts", "Codex conversations"
        typer.echo("Copied " + ", ".join(f"{name}: {counts[name]:,}" for name in names) + ".")
        if homes and rollouts.missing:
            warning = (
                f"Conversations not found in {', '.join(map(str, homes))}: {rollouts.missing:,}. "
                "If a local Codex has them, drop the schema midturn, and copy again with its "
                "--codex-home or the server's --config."
            )
            typer.echo(plain(warning), err=True)
        if any((folder / name).exists() for name in ("files", "worktrees")):
            typer.echo(plain(f"Files and worktrees stay in {folder}: keep it as the state_dir."))


def _configured_homes(config: Path | None) -> list[Path]:
    codex = Options(config=config).load().codex
    if codex.url:
        return []
    return [Path(codex.home or os.environ.get("CODEX_HOME") or "~/.codex")]


def _tokens(folder: Path) -> list[tuple[str, str, bytes]]:
    if not any(folder.glob("token*")):
        return []
    with needing_the_extra():
        from harness.gateway.tokens import as_notes
    return as_notes(folder)
