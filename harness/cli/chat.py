"""`midturn chat`: talk to the agent, and keep typing while it works."""

import signal
import sys
import time
from typing import Annotated

import anyio
import typer
from rich.text import Text

from harness.admission import check_key
from harness.cli.conversation import Conversation
from harness.cli.display import Page, safe
from harness.cli.options import Opened, Options, open_agent, reporting, with_options
from harness.cli.piped import Piped
from harness.cli.scripted import APPROVAL_PHRASE, QUESTION_PHRASE
from harness.cli.terminal import Terminal
from harness.cli.transcript import Transcript
from protocol.tasks import background

_SCRIPTED = (
    "The model is scripted: it runs a slow command, then quotes what it has read. "
    f'Send a message, and then more while it works. Also try "{APPROVAL_PHRASE}" '
    f'and "{QUESTION_PHRASE}".'
)


@with_options
def command(
    options: Options,
    session: Annotated[
        str, typer.Option(metavar="NAME", help="With --state-dir, the chat to continue.")
    ] = "chat",
) -> None:
    """Chat with the agent, and keep typing while it works. Ctrl-C stops the run; Ctrl-D leaves.

    Without a terminal, each line of input is a message, and it exits 1 unless all are answered.
    """
    with reporting("chat"):
        check_key("--session", session)
        status = anyio.run(_chat, options, session)
    raise typer.Exit(status)


async def _chat(options: Options, session: str) -> int:
    page, since, status = Page(), time.time(), 0
    interactive = sys.stdin.isatty() and sys.stdout.isatty() and not page.is_dumb_terminal

    async def obey_signals() -> None:
        nonlocal status
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            async for number in signals:
                if number == signal.SIGINT and conversation.busy:
                    await conversation.stop()
                else:
                    status = 128 + number
                    tasks.cancel_scope.cancel()

    async with (
        open_agent(options, drain_s=0) as opened,
        # From the oldest event, since messages kept from an earlier start have begun to run.
        opened.agent.events(session, after=0) as events,
        background() as tasks,
    ):
        await _greet(page, opened, options, session)
        screen = Terminal(page) if interactive else Piped(page)
        conversation = Conversation(opened.agent, session, Transcript(page, screen.write))
        tasks.start_soon(conversation.follow, events, since, screen.redraw)
        tasks.start_soon(obey_signals)
        await screen.run(conversation)
        status = 0 if interactive or conversation.all_answered else 1
    return status


async def _greet(page: Page, opened: Opened, options: Options, session: str) -> None:
    config, status = opened.config, await opened.agent.status(session)
    on_codex = config.runtime == "codex"
    facts = ["on Codex" if on_codex else "on the in-process loop"]
    if not options.scripted:
        facts.append((config.codex.model if on_codex else config.loop.model) or "")
    facts.append(f"mode {status.settings.mode}")
    facts.append("guard on" if on_codex and config.codex.guard else "")
    facts.append("continuing an earlier thread" if status.thread else "")
    title = Text.assemble(
        ("Midturn chat", "bold cyan"), safe(", " + ", ".join(filter(None, facts)))
    )
    page.put(Text(), title)
    if opened.folder:
        page.put(Text(), safe(f"Working in {opened.folder}", "dim"))
    if options.scripted:
        page.put(Text(), Text(_SCRIPTED, "dim"))
