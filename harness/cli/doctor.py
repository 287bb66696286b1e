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
    check_folders,
    check_roles,
    check_state,
    check_store,
    diagnose,
    diagnose_agent,
    diagnose_reads,
    not_checked,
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
    """Check the binary, version, login, sandbox, drift, state, store, and what each role can read.

    Exits 1 if any has a problem, and 2 for a bad setting. No real model is called.
    """
    try:
        settings = load_config(config, codex=codex, state_dir=state_dir)
    except ConfigError as error:
        typer.echo(f"midturn doctor: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
    findings = anyio.run(_examine, settings, home)
    findings += anyio.run(check_folders, settings, served_state_dir(settings))
    if settings.store:
        findings.append(check_store(settings.store, served_state_dir(settings)))
    for topic, level, text, remedy, table in findings:
        typer.echo(f"{typer.style(f'{level:8}', _COLOURS[level])}{topic:9}{printable(text)}")
        if remedy:
            typer.echo(f"{'':17}-> {printable(remedy)}")
        for line in table:
            typer.echo(f"{'':8}{line}")
    if any(finding.level == "problem" for finding in findings):
        raise typer.Exit(1)


async def _examine(settings: Config, home: Path | None) -> list[Finding]:
    folder = served_state_dir(settings)
    agents = [name for name in settings.runtimes if name in ("acp", "pi")]
    findings = [
        await diagnose_agent(name, replace(settings, runtime=name).make_runtime) for name in agents
    ]
    if agents and settings.roles and all(finding.level == "ok" for finding in findings):
        findings += check_roles(settings)
    if agents and "codex" not in settings.runtimes:
        return [*findings, check_state(folder)]
    if settings.codex.url:
        typer.echo("Checking the Codex on this machine, not the server at codex.url.", err=True)
    codex_home = home or settings.codex.home
    of_codex = await diagnose(settings.codex.binary, codex_home, folder)
    if "codex" not in settings.runtimes:
        return findings + of_codex
    reads = not_checked("reads")
    if all(each.level == "ok" for each in of_codex if each.topic in ("binary", "sandbox")):
        reads = await diagnose_reads(settings, codex_home)
    return [*findings, *of_codex, reads]
