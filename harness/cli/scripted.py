"""`midturn scripted`: stand in for the `codex` binary, as a script file says."""

import json
import os
import secrets
import signal
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn
from urllib.parse import unquote

import anyio
import typer
from anyio.abc import SocketAttribute

from harness.cli.output import plain
from harness.errors import ConfigError
from harness.testing import Prompt, launcher
from harness.testing.model import Exchange
from harness.testing.script import WAIT_S
from harness.testing.script_file import Script, read_script
from harness.testing.stand_in import StandIn
from protocol import CodexError
from protocol.cassettes import Recorder
from protocol.tasks import background

_STDIN = 0
_POLL_S = 0.05
_LAST_FRAMES_S = 2


def command(
    script: Annotated[Path, typer.Argument(help="A JSON file of responses and faults.")],
    args: Annotated[
        list[str] | None, typer.Argument(help="After --: arguments for codex. Default: app-server.")
    ] = None,
    serve: Annotated[
        bool,
        typer.Option("--serve", help="Print the path of an executable to use as codex, and wait."),
    ] = False,
    info: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the control URL here, as JSON.")
    ] = None,
    codex: Annotated[
        str | None, typer.Option(metavar="PATH", help="The binary. Default: the one Midturn uses.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a cassette of what the client saw.")
    ] = None,
) -> None:
    """Run the real Codex on a scripted model, with no account. Start this in place of `codex`.

    Exits as Codex does, or with 2 if it could not start.
    """
    if serve and args:
        raise typer.BadParameter("with --serve, the client gives Codex its arguments")
    if launcher.MARK in os.environ:
        _refuse("it was started as its own Codex; name the real binary with --codex")
    try:
        loaded = read_script(script)
        recorder = Recorder(record) if record else None
        stand_in = StandIn(loaded.model, *loaded.faults, binary=codex, recorder=recorder)
        codex_args = None if serve else args or ["app-server"]
        status = anyio.run(_run, loaded, stand_in, codex_args, info)
    except (ConfigError, CodexError, OSError) as error:
        _refuse(str(error))
    for fault, line in loaded.faults.items():
        if stand_in.launches and not fault.struck:
            _tell(f"{script}, line {line}: this fault never struck")
    raise typer.Exit(status)


def _tell(text: str) -> None:
    with suppress(BrokenPipeError):
        typer.echo(f"midturn scripted: {plain(text)}", err=True)


def _refuse(problem: str) -> NoReturn:
    _tell(problem)
    raise typer.Exit(2)


async def _run(script: Script, codex: StandIn, args: list[str] | None, info: Path | None) -> int:
    """Run one Codex with `args`, or else serve any number. Returns the exit status."""
    # A signal must not end this process before it has cleaned up.
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with script.model as model, codex, _controlled(script, codex) as url:
            places = {"codex": codex.path, "url": url, "home": model.home, "cwd": model.cwd}
            announcement = json.dumps(places, default=str)
            if info:
                info.write_text(announcement + "\n")
            if args is not None:
                return await _run_codex(codex, args, signals)
            parent = os.getppid()
            typer.echo(announcement)
            async with background() as tasks:
                tasks.start_soon(_cancel_when_orphaned, parent, tasks.cancel_scope)
                tasks.start_soon(_cancel_at_end_of_input, tasks.cancel_scope)
                await anext(signals)
            return 0


async def _run_codex(
    codex: StandIn, args: list[str], signals: AsyncIterator[signal.Signals]
) -> int:
    async def forward_signals() -> None:
        async for number in signals:
            with suppress(ProcessLookupError):
                process.send_signal(number)

    process = await anyio.open_process([codex.path, *args], stdin=None, stdout=None, stderr=None)
    async with process, background() as tasks:
        tasks.start_soon(forward_signals)
        status = await process.wait()
    with anyio.move_on_after(_LAST_FRAMES_S):
        while codex.pids:  # Its last frames are still on their way to the client.
            await anyio.sleep(_POLL_S)
    if status < 0:
        return 128 - status
    return status


async def _cancel_when_orphaned(parent: int, scope: anyio.CancelScope) -> None:
    while os.getppid() == parent:
        await anyio.sleep(_POLL_S)
    scope.cancel()


async def _cancel_at_end_of_input(scope: anyio.CancelScope) -> None:
    """Only a pipe's end says that the test is over. A background job gets an empty input."""
    mode = os.fstat(_STDIN).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        await anyio.wait_readable(_STDIN)
        while os.read(_STDIN, 4096):
            await anyio.wait_readable(_STDIN)
        scope.cancel()


@asynccontextmanager
async def _controlled(script: Script, codex: StandIn) -> AsyncIterator[str]:
    """Serve the control calls on loopback. Yields their URL, which no web page can guess."""
    prefix = f"/{secrets.token_urlsafe(12)}/"

    async def answer(exchange: Exchange) -> None:
        try:
            if not exchange.target.startswith(prefix):
                raise LookupError("use the whole url that midturn scripted gave")
            kind, _, name = unquote(exchange.target.removeprefix(prefix)).partition("/")
            await exchange.reply(200, await _call(script, codex, exchange.method, kind, name))
        except LookupError as error:
            await exchange.reply(404, {"error": str(error)})
        except TimeoutError:
            await exchange.reply(504, {"error": f"it has not happened in {WAIT_S:.0f} s"})

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, background() as tasks:
        tasks.start_soon(listener.serve, partial(Exchange.serve, answer))
        yield f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}{prefix[:-1]}"


async def _call(script: Script, codex: StandIn, method: str, kind: str, name: str) -> object:
    faults = {str(index): fault for index, fault in enumerate(script.faults)}
    match method, kind:
        case "GET" | "POST", "gates" if name not in script.gates:
            raise LookupError(f"the script has no gate {name!r}; it has {list(script.gates)}")
        case "GET", "gates":
            await script.gates[name].reached()
        case "POST", "gates":
            script.gates[name].release()
        case "GET", "prompts" if not name:
            return [_describe(prompt) for prompt in script.model.prompts]
        case "GET", "prompts" if name.isdecimal() and len(name) < 10:
            return _describe(await script.model.prompt(int(name)))
        case "GET", "faults" if name not in faults:
            raise LookupError(f"the script has no fault {name!r}; it has {list(faults)}")
        case "GET", "faults":
            await faults[name].reached()
        case "POST", "crash":
            codex.crash()
        case _:
            calls = "GET or POST /gates/NAME, GET /prompts, /prompts/N or /faults/N, POST /crash"
            raise LookupError(f"there is no such call; choose {calls}")
    return {}


def _describe(prompt: Prompt) -> dict[str, object]:
    names = "thread", "subagent", "user_texts", "user_messages", "images", "tool_results", "body"
    return {name: getattr(prompt, name) for name in names}
