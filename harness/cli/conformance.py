"""`midturn conformance`: is this Codex, or this client of Codex, safe to use?"""

import signal
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from harness.config import load_config
from harness.conformance import Report, Result, Status, check_client, check_codex
from harness.conformance.checks import CHECKS
from harness.conformance.client.checks import CHECKS as CLIENT_CHECKS
from harness.conformance.report import printable
from harness.conformance.suite import Check, select
from harness.errors import ConfigError
from harness.runtimes.codex.launch import OLDEST_SUPPORTED
from protocol import CodexError
from protocol.tasks import background

_STYLES = {Status.PASSED: "green", Status.FAILED: "bold red", Status.KNOWN: "yellow"}
_STDOUT = Path("-")
_ABSENT_FROM_OLDEST = {"quirk.login-uncoded"}
"""The oldest supported Codex meets every requirement, and has every other quirk."""


def command(
    codex: Annotated[
        str | None, typer.Option(metavar="PATH", help="The binary. Default: the one Midturn uses.")
    ] = None,
    client: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_COMMAND",
            help="Check this client: midturn, openai-codex, 'acp COMMAND', or a driver's command.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="An id, a glob, or an area: steer, client.steer. Repeatable."
        ),
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="A file of ids that are known to fail, one a line.")
    ] = None,
    compare: Annotated[
        Path | None,
        typer.Option(help=f"An earlier --json report. Default: Codex {OLDEST_SUPPORTED}'s."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Print every check's result.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write JSON here; - is stdout.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here; - is stdout.")] = None,
    cassettes: Annotated[
        Path, typer.Option(help="The folder that gets a cassette for each failure.")
    ] = Path("conformance-failures"),
    list_checks: Annotated[bool, typer.Option("--list", help="List the checks; run none.")] = False,
) -> None:
    """Check a Codex binary, or a client of Codex, against a scripted model. Needs no account.

    Exits 0 for a pass, 1 for a failed check, and 2 if the checks could not run.
    """
    try:
        suite: Sequence[Check[Any]] = CHECKS
        if client is not None:
            suite = CLIENT_CHECKS
        checks = select(suite, only or ())
        if list_checks:
            width = max(len(check.id) for check in checks)
            typer.echo("\n".join(f"{check.id:{width}}  {check.title}" for check in checks))
            return
        if json and json == junit:
            raise ConfigError("give --json and --junit different files")
        for path in (json, junit):
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
        earlier = None
        if compare:
            earlier = _read_report(compare)
        elif client is None:
            earlier = _oldest_report()
        known = _read_baseline(baseline)
        binary = load_config(codex=codex).codex.binary
        run = partial(check_codex, binary)
        if client is not None:
            run = partial(check_client, client, binary=binary)
        run = partial(run, only=only or (), baseline=known, cassettes=cassettes)
        with _progress_bar() as progress:
            task = progress.add_task("Checking", total=len(checks))
            report = anyio.run(
                _until_signal, partial(run, on_result=lambda _: progress.advance(task))
            )
        console = Console(stderr=_STDOUT in (json, junit), highlight=False)
        if everything:
            console.print(_table(report))
            console.line()
        for paragraph in _news(report, earlier, known):
            console.print(paragraph, soft_wrap=True)
            console.line()
        console.print(Text(report.summary()), soft_wrap=True)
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


async def _until_signal(run: Callable[[], Awaitable[Report]]) -> Report:
    """A signal cancels the checks, so that each still ends the processes that it has started."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:

        async def exit_on_signal() -> None:
            raise typer.Exit(128 + await anext(signals))

        async with background() as tasks:
            tasks.start_soon(exit_on_signal)
            return await run()


def _read_baseline(path: Path | None) -> list[str]:
    if path is None:
        return []
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    ids = (line.partition("#")[0].strip() for line in lines)
    return [id for id in ids if id]


def _read_report(path: Path) -> Report:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Report)
    except (UnicodeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is not a report that --json wrote: {error}") from None


def _oldest_report() -> Report:
    results = []
    for check in CHECKS:
        status = Status.PASSED
        if check.id in _ABSENT_FROM_OLDEST:
            status = Status.ABSENT
        elif check.id.startswith("quirk."):
            status = Status.PRESENT
        results.append(Result(check.id, check.title, status))
    return Report(f"Codex {OLDEST_SUPPORTED}", tuple(results), 0)


def _progress_bar() -> Progress:
    """It shows only on a terminal, and leaves nothing behind."""
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _status(result: Result) -> Text:
    return Text(result.status, _STYLES.get(result.status, "cyan"))


def _table(report: Report) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Check", no_wrap=True)
    table.add_column("Result", no_wrap=True)
    table.add_column("What")
    for result in report.results:
        what = result.title
        if result.detail and result.status is not Status.FAILED:
            what += f" ({result.detail})"
        table.add_row(result.id, _status(result), Text(what))
    return table


def _news(report: Report, earlier: Report | None, baseline: Collection[str]) -> list[Text]:
    """The paragraphs that a reader must see: what changed, what failed and what is deprecated."""
    news = []
    if earlier:
        news.append(_differences(report, earlier))
    for result in report.results:
        if result.status is Status.FAILED:
            failure = Text.assemble(_status(result), f" {result.id}: {result.detail}")
            if result.cassette:
                failure.append(f"\n  cassette: {result.cassette}")
            news.append(failure)
        elif result.id in baseline and result.status not in (Status.KNOWN, Status.UNSUPPORTED):
            news.append(Text(f"{result.id} {result.detail}", "yellow"))
    unsupported = [
        Text.assemble(_status(result), f" {result.id}: {result.detail}")
        for result in report.results
        if result.status is Status.UNSUPPORTED
    ]
    if unsupported:
        news.append(Text("\n").join(unsupported))
    return news + [Text(f"deprecated: {line}", "yellow") for line in report.deprecations]


def _differences(report: Report, earlier: Report) -> Text:
    subject, differences = printable(earlier.subject), report.differences(earlier)
    text = Text(f"No differences from {subject}.")
    if differences:
        text = Text(f"Differences from {subject}:")
    for old, new in differences:
        text += Text.assemble(f"\n  {new.id}: ", _status(new), f", was {old.status}. {new.title}")
    compared = {result.id for result in earlier.results}
    added = sum(result.id not in compared for result in report.results)
    if added:
        text.append(f"\n  That report lacks {added} of these {len(report.results)} checks.")
    return text
