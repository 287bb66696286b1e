"""`midturn conformance`: is this Codex safe to use?"""

from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.config import load_config
from harness.conformance import Report, Result, Status, check_codex
from harness.conformance.checks import CHECKS
from harness.conformance.report import printable
from harness.conformance.suite import select
from harness.errors import ConfigError
from protocol import CodexError

_STYLES = {Status.PASSED: "green", Status.FAILED: "bold red", Status.KNOWN: "yellow"}
_STDOUT = Path("-")


def command(
    codex: Annotated[
        str | None, typer.Option(metavar="PATH", help="The binary. Default: the one Midturn uses.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="An id, an area such as steer, or a glob. Repeatable."),
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="A file of ids that are known to fail, one a line.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write JSON here; - is stdout.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here; - is stdout.")] = None,
    cassettes: Annotated[
        Path, typer.Option(help="The folder that gets a cassette for each failure.")
    ] = Path("conformance-failures"),
    list_checks: Annotated[bool, typer.Option("--list", help="List the checks; run none.")] = False,
) -> None:
    """Check a Codex binary against a scripted model. Needs no account.

    Exits 0 for a pass, 1 for a failed check, and 2 if the checks could not run.
    """
    try:
        checks = select(CHECKS, only or ())
        if list_checks:
            typer.echo("\n".join(f"{check.id:25} {check.title}" for check in checks))
            return
        if json and json == junit:
            raise ConfigError("give --json and --junit different files")
        for path in (json, junit):
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
        done: list[Result] = []

        def progress(result: Result) -> None:
            done.append(result)
            typer.echo(f"[{len(done):2}/{len(checks)}] {result.status:8} {result.id}", err=True)

        options = {"only": only or (), "baseline": _read_baseline(baseline)}
        binary = load_config(codex=codex).codex.binary
        run = partial(check_codex, binary, cassettes=cassettes, on_result=progress, **options)
        report = anyio.run(run)
        _show(report, Console(stderr=_STDOUT in (json, junit), highlight=False))
        for path, text in (json, report.to_json()), (junit, report.to_junit()):
            if path == _STDOUT:
                typer.echo(text, nl=False)
            elif path:
                path.write_text(text, encoding="utf-8")
    except (CodexError, ConfigError, OSError) as error:
        typer.echo(f"midturn conformance: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
    if not report.ok:
        raise typer.Exit(1)


def _read_baseline(path: Path | None) -> list[str]:
    if path is None:
        return []
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    ids = (line.partition("#")[0].strip() for line in lines)
    return [id for id in ids if id]


def _show(report: Report, console: Console) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("Check", no_wrap=True)
    table.add_column("Result", no_wrap=True)
    table.add_column("What")
    troubles = []
    for result in report.results:
        failed = result.status in (Status.FAILED, Status.KNOWN)
        what = result.title
        if result.detail and not failed:
            what += f" ({result.detail})"
        status = Text(result.status, _STYLES.get(result.status, "cyan"))
        table.add_row(result.id, status, Text(what))
        if failed:
            trouble = Text.assemble("\n", status, f" {result.id}: {result.detail}")
            if result.cassette:
                trouble.append(f"\n  cassette: {result.cassette}")
            troubles.append(trouble)
    console.print(table)
    deprecations = [Text(f"\ndeprecated: {line}", "yellow") for line in report.deprecations]
    for text in [*troubles, *deprecations, Text(f"\n{report.summary()}")]:
        console.print(text, soft_wrap=True)
