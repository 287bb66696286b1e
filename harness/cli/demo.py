"""`midturn demo`: steering and stopping, shown on the real Codex and a scripted model."""

import os
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL
from typing import Annotated

import anyio
import typer
from rich.live import Live
from rich.text import Text

from harness.cli.demo_story import SESSION, Story
from harness.cli.demo_timeline import Timeline
from harness.cli.display import Page, one_line
from harness.cli.options import reporting
from harness.config import Config
from harness.config.type_checks import check_value
from harness.errors import ConfigError, MidturnError
from protocol import find_codex
from protocol.tasks import background

_SCRIPTED = "The model is scripted, so this needs no account, key or network."
_VERSION_WAIT_S = 5


def command(
    runtime: Annotated[str, typer.Option(metavar="NAME", help="codex or loop.")] = "codex",
    codex: Annotated[
        str | None, typer.Option(metavar="PATH", help="The binary. Default: the one Midturn uses.")
    ] = None,
) -> None:
    """Watch messages steer and stop a running agent. Needs no account, key or network.

    Exits 1 if an outcome is wrong.
    """
    with reporting("demo"):
        on_loop = check_value(Config, "runtime", runtime, "--runtime") == "loop"
        if on_loop and codex:
            raise ConfigError("--codex is for --runtime codex, not loop")
        anyio.run(_demo, Page(), on_loop, codex)


async def _demo(page: Page, on_loop: bool, binary: str | None) -> None:
    story = Story(on_loop=on_loop)
    async with (
        story.model as model,
        story.harness(binary) as agent,
        agent.events(SESSION) as events,
        background() as tasks,
    ):
        runtime = "the in-process loop"
        if not on_loop:
            runtime = await _name(binary, model.home)
        page.put(Text(), Text.assemble(("Midturn demo", "bold cyan"), f", on {runtime}"))
        page.put(Text(), Text(_SCRIPTED, "dim"))
        timeline = Timeline(page, story)
        tasks.start_soon(story.follow, events, timeline.show)
        live = Live(
            console=page, get_renderable=timeline.progress, auto_refresh=False, transient=True
        )
        with ExitStack() as drawing:
            if page.is_interactive:
                drawing.enter_context(live)
            async with background() as spinner:
                spinner.start_soon(_animate, live)
                timeline.heading("1. Four messages arrive while a command runs")
                await story.burst(agent)
                timeline.heading("2. A message arrives during a compaction")
                await story.fallback(agent)
                timeline.heading("3. Someone says stop while a command runs")
                await story.stop(agent)
        checks = story.checks()
        timeline.evidence(checks)
    wrong = sum(not check.holds for check in checks)
    if wrong:
        raise MidturnError(f"{wrong} of {len(checks)} checks failed; try `midturn conformance`")
    page.line()
    again = "midturn chat --scripted"
    if on_loop:
        again += " --runtime loop"
    page.put(Text(), Text.assemble("Now try it yourself: ", (again, "bold")))


async def _name(binary: str | None, home: Path) -> str:
    version = ""
    with anyio.move_on_after(_VERSION_WAIT_S):
        environment = os.environ | {"CODEX_HOME": str(home)}
        done = await anyio.run_process(
            [find_codex(binary), "--version"], stdin=DEVNULL, env=environment, check=False
        )
        version = one_line(done.stdout.decode(errors="replace"), 40).removeprefix("codex-cli ")
    return f"the real Codex {version}".strip()


async def _animate(live: Live) -> None:
    while live.is_started:
        live.refresh()
        await anyio.sleep(0.08)
