"""`midturn serve`: the HTTP API and the console."""

import gc
import ipaddress
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import anyio
import typer
from anyio.abc import TaskStatus

from harness.cli import token_folder
from harness.cli.options import (
    Opened,
    Options,
    open_agent,
    reporting,
    served_state_dir,
    with_options,
)
from harness.cli.output import plain
from harness.config import Config
from harness.errors import ConfigError, StartupError
from protocol.tasks import background

if TYPE_CHECKING:
    from harness.gateway import Gateway
    from harness.gateway.tokens import TokenHash

_THINGS_TO_TRY = 'any task, "ask for approval", "ask me a question" or "write a report"'


@with_options
def command(
    options: Options,
    host: Annotated[str, typer.Option(metavar="NAME", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = 8080,
    new_token: Annotated[
        bool, typer.Option("--new-token", help="Replace the stored token, and show the new one.")
    ] = False,
) -> None:
    """Serve the HTTP API and the console, to whoever has the token (MIDTURN_TOKEN)."""
    with reporting("serve"):
        with needing_the_extra():
            from harness.gateway import server, tokens
        given = tokens.take_from_environment()
        if given and new_token:
            raise ConfigError(f"--new-token has no effect while {tokens.VARIABLE} is set")
        config, state_dir = options.load(), None
        if config.state_dir or not config.store:
            state_dir = served_state_dir(config, scripted=options.scripted)
        with server.listen(host, port) as listener:
            anyio.run(_serve, options, state_dir, listener, given, new_token)


@contextmanager
def needing_the_extra() -> Iterator[None]:
    """Turn a failed import in the block into advice to install the extra `serve`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise StartupError(f"{error.name} is missing: install Midturn's `serve` extra") from error


async def _serve(
    options: Options,
    state_dir: Path | None,
    listener: socket.socket,
    given: "TokenHash | None",
    new_token: bool,
) -> None:
    """The port outlives the harness, so clients see its drain through to the last event."""
    from harness.cli.reloading import Reloader
    from harness.connectors import make_connectors, running
    from harness.gateway import Gateway, server, tokens
    from harness.gateway.tokens import SharedTokens

    config = options.load()
    connectors, reloader = make_connectors(config), Reloader(options, config)
    signalled, harness_closed, port_closed = anyio.Event(), anyio.Event(), anyio.Event()

    async def answer(gateway: "Gateway", *, task_status: TaskStatus[None]) -> None:
        async with gateway, server.serving(gateway, listener):
            task_status.started()
            await harness_closed.wait()
        port_closed.set()

    async def watch_signals(*, task_status: TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            task_status.started()
            await anext(signals)
            signalled.set()
            typer.echo("Draining. A second signal ends it at once.", err=True)
            await anext(signals)
            tasks.cancel_scope.cancel()

    async with background() as tasks:
        await tasks.start(watch_signals)
        await tasks.start(reloader.watch_signal)
        async with (
            open_agent(replace(options, state_dir=state_dir)) as opened,
            running(opened.agent, connectors),
        ):
            # Only now is the start sure to succeed: a token that is never shown must not be stored.
            token_dir = None
            if state_dir and not opened.config.store:
                token = given or _own_token(state_dir, new_token)
                token_dir = _token_dir(state_dir, opened.config, options.scripted)
            else:
                token = given or await SharedTokens(opened.agent.notes).own(replace_it=new_token)
            await tasks.start(answer, Gateway(opened.agent, token=token, token_dir=token_dir))
            if isinstance(token, str):
                about = f"{token}  (shown only this once)"
            elif given:
                about = f"from {tokens.VARIABLE}"
            else:
                about = "as before; --new-token replaces it"
            _greet(opened, options.scripted, state_dir, about, server.address_of(listener))
            if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                typer.echo("This is plain HTTP beyond loopback: put TLS in front of it.", err=True)
            # A full collection would otherwise hold the event loop while it walks every module.
            gc.freeze()
            async with background() as reloads:
                reloads.start_soon(reloader.serve, opened, connectors, token_dir)
                await signalled.wait()
        harness_closed.set()
        await port_closed.wait()


def _own_token(state_dir: Path, replace_it: bool) -> "TokenHash | str":
    from harness.gateway import tokens

    if replace_it:
        return tokens.generate_own(state_dir)
    return tokens.load_own(state_dir) or tokens.generate_own(state_dir)


def _token_dir(state_dir: Path, config: Config, scripted: bool) -> Path | None:
    from harness.gateway.tokens import FOLDER_NAME

    folder = state_dir / FOLDER_NAME
    exposure = token_folder.exposure(folder, config, scripted=scripted)
    if exposure:
        typer.echo(plain(f"The tokens of `midturn token` are not accepted: {exposure}."), err=True)
        return None
    return folder


def _greet(
    opened: Opened, scripted: bool, state_dir: Path | None, token: str, address: str
) -> None:
    runtime: str = opened.config.runtime
    if scripted:
        runtime += ", on a scripted model"
    facts = {"Runtime": runtime, "Folder": opened.folder, "State": state_dir, "Token": token}
    if opened.config.store:
        facts |= {"State": "in PostgreSQL", "Files": state_dir, "Host": opened.agent.load().host}
    if scripted:
        facts["Try"] = _THINGS_TO_TRY
    lines = [f"{name + ':':9}{value}" for name, value in facts.items() if value]
    typer.echo(plain("\n".join([*lines, f"Serving the API and the console at {address}"])))
