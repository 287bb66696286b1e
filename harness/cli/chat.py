"""`midturn chat`: talk to the agent, and keep typing while it works."""

import signal
import sys
import time
from collections.abc import AsyncIterator
from typing import Annotated

import anyio
import typer
from rich.text import Text

from harness.cli.conversation import Conversation
from harness.cli.display import Page, safe
from harness.cli.options import Opened, Options, open_agent, reporting, with_options
from harness.cli.scripted_trial import APPROVAL_PHRASE, QUESTION_PHRASE
from harness.cli.terminal import Piped, Terminal
from harness.cli.transcript import Transcript
from harness.config import Config
from harness.errors import ConfigError
from harness.intake.limits import check_key
from harness.team import check_known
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
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="A profile of the config file.")
    ] = None,
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="A role of the config file, to chat in.")
    ] = None,
    allow_files: Annotated[
        bool, typer.Option("--allow-files", help="Let piped input attach files with /file.")
    ] = False,
) -> None:
    """Chat with the agent, and keep typing while it works. Ctrl-C stops the run; Ctrl-D leaves.

    Without a terminal, each line of input is a message, and it exits 1 unless all are answered.
    """
    with reporting("chat"):
        check_key("--session", session)
        config = options.load()
        if profile is not None:
            check_known("--profile", "profile", [profile], config.profiles)
        may_attach = allow_files or sys.stdin.isatty()
        chat = _Chat(options, session, profile, _choose_role(config, role), may_attach)
        status = anyio.run(chat.run)
    raise typer.Exit(status)


def _choose_role(config: Config, asked: str | None) -> str | None:
    if asked is not None:
        check_known("--role", "role", [asked], config.roles or ())
        return asked
    if config.roles and config.default_role is None:
        raise ConfigError(f"there is no default_role, so give --role: {', '.join(config.roles)}")
    return config.default_role


class _Chat:
    def __init__(
        self,
        options: Options,
        session: str,
        profile: str | None,
        role: str | None,
        may_attach: bool,
    ) -> None:
        self._may_attach = may_attach
        self._options = options
        self._profile = profile
        self._role = role
        self._session = session
        self._conversation: Conversation | None = None
        self._status = 0

    async def run(self) -> int:
        """Signals are taken until the very end, so that none cuts the cleaning up short."""
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            async with background() as tasks:
                self._ending = tasks.cancel_scope
                tasks.start_soon(self._handle_signals, signals)
                await self._converse()
        return self._status

    async def _handle_signals(self, signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            if number == signal.SIGINT and self._conversation and self._conversation.busy:
                await self._conversation.stop()
            else:
                self._status = 128 + number
                self._ending.cancel()

    async def _converse(self) -> None:
        page, since, session = Page(), time.time(), self._session
        interactive = sys.stdin.isatty() and sys.stdout.isatty() and not page.is_dumb_terminal
        async with (
            open_agent(self._options, drain_s=0) as opened,
            # From the oldest event, since messages kept from an earlier start have begun to run.
            opened.agent.events(session, after=0) as events,
            background() as tasks,
        ):
            self._ending = tasks.cancel_scope  # From here on, the harness gets to stop its run.
            if self._profile:
                await opened.agent.configure(session, profile=self._profile)
            await _greet(page, opened, self._options, session, self._role)
            screen: Terminal | Piped = Piped(page)
            if interactive:
                screen = Terminal(page)
            transcript = Transcript(page, screen.write)
            conversation = Conversation(
                opened.agent, session, transcript, self._role, may_attach=self._may_attach
            )
            tasks.start_soon(conversation.follow, events, since, screen.redraw)
            self._conversation = conversation
            try:
                await screen.run(conversation)
            finally:
                self._conversation = None
            if interactive or conversation.all_answered:
                self._status = 0
            else:
                self._status = 1


async def _greet(
    page: Page, opened: Opened, options: Options, session: str, role: str | None
) -> None:
    config, status = opened.config, await opened.agent.status(session)
    runtime = config.runtime
    if status.profile in config.profiles and not options.scripted:
        runtime = config.profiles[status.profile].runtime or runtime
    on_codex = runtime == "codex"
    name, model = {
        "codex": ("Codex", config.codex.model),
        "loop": ("the in-process loop", config.loop.model),
        "acp": ("an ACP agent", None),
        "pi": ("Pi", config.pi.model),
    }[runtime]
    facts = [f"on {name}"]
    model = status.model or model
    if model and not options.scripted:
        facts.append(model)
    if status.profile:
        facts.append(f"profile {status.profile}")
    if role:
        facts.append(f"role {role}")
    facts.append(f"mode {status.settings.mode}")
    if on_codex and config.codex.guard:
        facts.append("guard on")
    if status.thread:
        facts.append("continuing an earlier thread")
    title = Text.assemble(("Midturn chat", "bold cyan"), safe(", " + ", ".join(facts)))
    page.put(Text(), title)
    folder: object = opened.folder
    if status.profile:
        folder = status.cwd or folder
    if folder:
        page.put(Text(), safe(f"Working in {folder}", "dim"))
    if options.scripted:
        page.put(Text(), Text(_SCRIPTED, "dim"))
