"""`midturn doctor`: what is wrong with this installation, and how to fix it."""

from pathlib import Path
from typing import Annotated

import anyio
import typer
from msgspec.structs import replace

from harness.cli.login import CodexFlag, ConfigFlag, HomeFlag
from harness.cli.options import served_state_dir
from harness.config import Config, load_config
from harness.conformance.diagnosis import (
    Finding,
    check_state,
    check_store,
    diagnose,
    diagnose_agent,
)
from harness.conformance.report import printable
from harness.errors import ConfigError

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


def command(
    config: ConfigFlag = None,
    codex: CodexFlag = None,
    home: HomeFlag = None,
    state_dir: Annotated[Path | None, typer.Option(help="Default: the one serve uses.")] = None,
) -> None:
    """Check the binary, version, login, sandbox, drift, state and store, and any other agent.

    Exits 1 if any has a problem, and 2 for a bad setting. No model is called.
    """
    try:
        settings = load_config(config, codex=codex, state_dir=state_dir)
    except ConfigError as error:
        typer.echo(f"midturn doctor: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
    findings = anyio.run(_examine, settings, home)
    if settings.store:
        findings.append(check_store(settings.store, served_state_dir(settings)))
    for topic, level, text, remedy in findings:
        typer.echo(f"{typer.style(f'{level:8}', _COLOURS[level])}{topic:9}{printable(text)}")
        if remedy:
            typer.echo(f"{'':17}-> {printable(remedy)}")
    if any(finding.level == "problem" for finding in findings):
        raise typer.Exit(1)


async def _examine(settings: Config, home: Path | None) -> list[Finding]:
    folder = served_state_dir(settings)
    agents = [name for name in settings.runtimes if name in ("acp", "pi")]
    findings = [
        await diagnose_agent(name, replace(settings, runtime=name).make_runtime) for name in agents
    ]
    if agents and "codex" not in settings.runtimes:
        return [*findings, check_state(folder)]
    if settings.codex.url:
        typer.echo("Checking the Codex on this machine, not the server at codex.url.", err=True)
    return findings + await diagnose(settings.codex.binary, home or settings.codex.home, folder)
