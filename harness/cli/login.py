"""`midturn login`: log Codex in. Codex stores the login, and Midturn keeps nothing of it."""

import re
import sys
from getpass import getpass
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

from harness.cli.options import reporting
from harness.cli.output import plain
from harness.config import Config, load_config
from harness.errors import ConfigError
from harness.runtimes.codex.launch import provider_args
from protocol import CodexClient, CodexError, Notification, connect, stdio
from protocol.redaction import Redactor
from protocol.tasks import Signal, background
from protocol.transports.base import Opener

CODE_WAIT_S = 15 * 60
_ACCOUNT_UPDATE_S = 5
_KEY = re.compile(r"[!-~]+")

ConfigFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The config file that chat or serve gets.")
]
CodexFlag = Annotated[
    str | None, typer.Option(metavar="PATH", help="The binary. Default: the one Midturn uses.")
]
HomeFlag = Annotated[Path | None, typer.Option(help="Its CODEX_HOME. Default: your own.")]


def command(
    api_key: Annotated[
        bool, typer.Option("--api-key", help="Read an API key from stdin, or ask for it.")
    ] = False,
    status: Annotated[bool, typer.Option("--status", help="Only show who is logged in.")] = False,
    config: ConfigFlag = None,
    codex: CodexFlag = None,
    home: HomeFlag = None,
    # Taken only to be refused, since the usual complaint would repeat a key.
    stray: Annotated[list[str] | None, typer.Argument(hidden=True, metavar=" ")] = None,
) -> None:
    """Log Codex in, with a one-time code for a ChatGPT account, or with an API key.

    A Midturn that is running uses the new login from its next run.
    """
    with reporting("login"):
        if stray:
            raise ConfigError("it takes no arguments: --api-key reads the key from stdin")
        if api_key and status:
            raise ConfigError("give either --api-key or --status, not both")
        server = _server(load_config(config, codex=codex), home)
        if status:
            anyio.run(_only_show, server)
        elif api_key:
            anyio.run(_with_key, server, _read_key())
        else:
            anyio.run(_with_code, server)


def _server(config: Config, home: Path | None) -> Opener:
    codex = config.codex
    if codex.url:
        # A login through that server would fail the model calls that it has in flight.
        raise ConfigError("codex.url names a server that runs already: log in on its machine")
    return stdio(codex.binary, home=home or codex.home, args=provider_args(codex.config or {}))


def _read_key() -> str:
    if sys.stdin.isatty():
        # Typer's prompt shows before the echo is off, so a quick paste would be shown, and lost.
        typed = getpass("API key: ")
    else:
        typed = sys.stdin.buffer.read().decode(errors="replace")
    key = typed.strip()
    if not _KEY.fullmatch(key):
        raise ConfigError("expected an API key on stdin: one word of ASCII, and nothing else")
    return key


async def _only_show(server: Opener) -> None:
    async with connect(server) as client:
        await _show_account(client)


async def _with_key(server: Opener, key: str) -> None:
    try:
        async with connect(server) as client:
            await client.request("account/login/start", {"type": "apiKey", "apiKey": key})
            await _show_account(client)
    except CodexError as error:
        # Codex may quote what it refuses.
        raise CodexError(Redactor({"api_key": key}).redact(str(error))) from None


class _Progress:
    """What Codex has said of a login that the user completes in a browser."""

    def __init__(self) -> None:
        self.outcomes: dict[str | None, dict[str, Any]] = {}
        self._changed = Signal()
        self.account_updated = anyio.Event()

    def on_notification(self, notification: Notification) -> None:
        if notification.method == "account/login/completed":
            self.outcomes[notification.params.get("loginId")] = notification.params
            self._changed.notify()
        elif notification.method == "account/updated" and self.outcomes:
            self.account_updated.set()

    async def outcome(self, client: CodexClient, login_id: str) -> dict[str, Any]:
        async with background() as tasks:

            async def give_up() -> None:
                with anyio.move_on_after(CODE_WAIT_S):
                    await client.connection.wait_closed()
                tasks.cancel_scope.cancel()

            tasks.start_soon(give_up)
            await self._changed.until(lambda: login_id in self.outcomes)
        if login_id not in self.outcomes:
            raise client.connection.failure or CodexError("the code was not entered in time")
        return self.outcomes[login_id]


async def _with_code(server: Opener) -> None:
    progress = _Progress()
    async with connect(server, on_notification=progress.on_notification) as client:
        started = await client.request("account/login/start", {"type": "chatgptDeviceCode"})
        typer.echo(plain(f"Open {started['verificationUrl']} and enter {started['userCode']}"))
        outcome = await progress.outcome(client, started["loginId"])
        if not outcome["success"]:
            raise CodexError(f"the login failed: {outcome.get('error') or 'Codex gave no reason'}")
        # Codex may report success before it has read the new login itself.
        with anyio.move_on_after(_ACCOUNT_UPDATE_S):
            await progress.account_updated.wait()
        await _show_account(client)


async def _show_account(client: CodexClient) -> None:
    reply = await client.request("account/read", {"refreshToken": False})
    account = reply.get("account")
    if account is None and reply.get("requiresOpenaiAuth"):
        raise CodexError("Codex is not logged in")
    if account is None:
        typer.echo("The configured provider uses no OpenAI login.")
    elif account["type"] == "apiKey":
        typer.echo("Logged in with an API key, which has not been tried.")
    elif account["type"] == "chatgpt":
        who = account.get("email") or "a ChatGPT account"
        typer.echo(plain(f"Logged in as {who}, on the {account['planType']} plan."))
    else:
        typer.echo(plain(f"Logged in with {account['type']}."))
