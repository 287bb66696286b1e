"""The flags that `chat` and `serve` share, and the open `Harness` that they describe.

```
@with_options
def command(options: Options, port: int = 8080) -> None:
    with reporting("serve"):
        anyio.run(serve, options, port)  # async with open_agent(options) as opened: ...
```
"""

import hashlib
import inspect
import re
import shlex
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, fields
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import platformdirs
import typer

from harness.agent import Harness
from harness.cli.output import declare_flags, plain
from harness.config import Config
from harness.config.layers import ALSO_SETS, SETTINGS, layered
from harness.errors import ConfigError, MidturnError, StartupError
from harness.runtimes import Runtime
from harness.runtimes.codex import CodexRuntime
from harness.team import Profile
from protocol import CodexError, find_codex
from protocol.redaction import take_secret

_NOT_SCRIPTED = ("cwd", "model", "url", "base_url", "api")

_HAS_PASSWORD = re.compile(r"//[^/@:]*:[^/@]+@|[?&]password=")


def _flag(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


@dataclass(frozen=True)
class Options:
    """`None` leaves a setting to the environment, and then to the config file."""

    config: Annotated[Path | None, _flag("Options", "FILE", "A TOML or OpenClaw file.")] = None
    scripted: Annotated[
        bool, _flag("Options", None, "Try it on a scripted model, with no account.", "--scripted")
    ] = False
    runtime: Annotated[
        str | None, _flag("Options", "NAME", "codex (default), loop, acp or pi.")
    ] = None
    model: Annotated[str | None, _flag("Options", "NAME", "The model.", "--model")] = None
    state_dir: Annotated[
        Path | None, _flag("Options", "DIR", "Keep messages and threads over restarts.")
    ] = None
    store: Annotated[
        str | None,
        _flag("Options", "URL", "PostgreSQL, for several hosts. With a password: MIDTURN_STORE."),
    ] = None
    mode: Annotated[
        str | None,
        _flag(
            "Queue", "NAME", "steer (default), queue, steer-backlog, followup, collect, interrupt."
        ),
    ] = None
    debounce: Annotated[str | None, _flag("Queue", "TIME", "The quiet window: 500ms, 2s.")] = None
    cwd: Annotated[str | None, _flag("Codex", "DIR", "The folder that the agent works in.")] = None
    sandbox: Annotated[
        str | None, _flag("Codex", "NAME", "read-only, workspace-write or danger-full-access.")
    ] = None
    approval_policy: Annotated[
        str | None, _flag("Codex", "NAME", "untrusted, on-request or never.")
    ] = None
    guard: Annotated[
        bool | None,
        _flag("Codex", None, "Start no tool while a steer waits.", "--guard/--no-guard"),
    ] = None
    codex: Annotated[str | None, _flag("Codex", "PATH", "The Codex executable.")] = None
    url: Annotated[
        str | None,
        _flag("Codex", "ADDRESS", "A running app-server. Its token: MIDTURN_CODEX_TOKEN."),
    ] = None
    base_url: Annotated[
        str | None, _flag("Loop", "URL", "The model's endpoint. Its key: MIDTURN_API_KEY.")
    ] = None
    api: Annotated[str | None, _flag("Loop", "NAME", "responses (default) or chat.")] = None

    def load(self) -> Config:
        """Raises `ConfigError`, also for a flag that would have no effect."""
        flags = {name: getattr(self, name) for name in SETTINGS}
        given = {name: value for name, value in flags.items() if value is not None}
        config = layered(self.config, given, _spell)
        if self.scripted and not self.store:
            # A trial must not join a team's hosts, and answer their sessions from a script.
            config = config.changed(store=None)
        for name in given:
            table = SETTINGS[name].partition(".")[0]
            takers = {table, *ALSO_SETS.get(name, ())}
            if table in ("codex", "loop") and takers.isdisjoint(config.runtimes):
                raise ConfigError(f"{_spell(name)} is for --runtime {table}, not {config.runtime}")
        if self.scripted and config.runtime in ("acp", "pi"):
            raise ConfigError(f"--scripted is for --runtime codex or loop, not {config.runtime}")
        return config


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags, which it gets as its first argument."""
    shared = inspect.signature(Options).parameters
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]

    @wraps(command)
    def flagged(**values: Any) -> None:
        command(
            Options(**{field.name: values.pop(field.name) for field in fields(Options)}), **values
        )

    return declare_flags(flagged, parameters)


@contextmanager
def reporting(command: str) -> Iterator[None]:
    """An expected failure becomes a line on stderr, and status 2 for a bad setting or else 1."""
    try:
        yield
    except* (MidturnError, CodexError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        typer.echo(f"midturn {command}: {plain(str(error))}", err=True)
        if isinstance(error, ConfigError):
            raise SystemExit(2) from None
        raise SystemExit(1) from None


def served_state_dir(config: Config, *, scripted: bool = False) -> Path:
    """By default one for each place of work, so that no kept message runs in another folder.

    It lies in the user's state folder, which the agent's sandbox cannot write.
    """
    if config.state_dir:
        return Path(config.state_dir).expanduser()
    name: str = config.runtime
    if scripted:
        name = "scripted"
    elif name != "loop":
        place = str(_own_folder(config))
        if name == "codex" and config.codex.url:
            url = config.codex.url
            place = url if isinstance(url, str) else url[0]  # The list may grow.
        elif name == "acp":
            place += str(config.acp.command)  # One agent cannot load another's conversations.
        name += "-" + hashlib.sha256(ascii(place).encode()).hexdigest()[:12]
    return platformdirs.user_state_path("midturn") / "serve" / name


def _own_folder(config: Config) -> Path:
    return Path(config.folder_of(config.runtime) or "").expanduser().resolve()


@dataclass(frozen=True)
class Opened:
    """An open harness, and the config that it was made from."""

    agent: Harness
    config: Config
    folder: Path | None
    """Where the agent works, when that is on this machine."""
    make_profiles: Callable[[Config], dict[str, Profile]]
    """Makes the profiles of a changed config, on the runtimes that are open."""


@asynccontextmanager
async def open_agent(options: Options, **arguments: Any) -> AsyncIterator[Opened]:
    """`arguments` go to `Harness`.

    Raises `ConfigError`, `StoreError`, and `StartupError`, which includes a missing login.
    """
    config = hide_store_password(options.load())
    async with AsyncExitStack() as stack:
        if options.scripted:
            from harness.cli.scripted_trial import scripted_trial

            unused = [_spell(name) for name in _NOT_SCRIPTED if getattr(options, name)]
            if unused:
                typer.echo(f"A scripted trial does not use {', '.join(unused)}.", err=True)
            trial = await stack.enter_async_context(scripted_trial(config, **arguments))
            agent = await stack.enter_async_context(trial.agent)
            yield Opened(agent, config, trial.folder, trial.make_profiles)
            return
        profiles = config.make_profiles()
        runtimes: dict[str, Runtime] = {}
        for name, section in config.profiles.items():
            if section.runtime and (runtime := profiles[name].runtime):
                runtimes[section.runtime] = runtime
        agent = await stack.enter_async_context(config.make_harness(profiles=profiles, **arguments))
        folder = None
        if isinstance(agent.runtime, CodexRuntime):
            await _check_login(agent.runtime, config)
            if not config.codex.url:
                folder = _own_folder(config)
        elif config.runtime != "loop":
            folder = _own_folder(config)
        yield Opened(agent, config, folder, partial(Config.make_profiles, made=runtimes))


async def _check_login(runtime: CodexRuntime, config: Config) -> None:
    reply = await runtime.request("account/read", {})
    if reply.get("account") or not reply.get("requiresOpenaiAuth"):
        return
    codex = config.codex
    login = "`codex login` on the server's machine"
    if not codex.url:
        home = ""
        if codex.home:
            home = f"CODEX_HOME={shlex.quote(codex.home)} "
        login = f"`{home}{shlex.quote(str(find_codex(codex.binary)))} login`"
    raise StartupError(f"Codex is not logged in: run {login}, or try --scripted")


def hide_store_password(config: Config) -> Config:
    """Call it before the harness opens. From then on, only the result knows the store."""
    take_secret("MIDTURN_STORE")
    if config.store is None:
        return config
    password = take_secret("PGPASSWORD")
    if not password or _HAS_PASSWORD.search(config.store):
        return config
    joint = "?"
    if joint in config.store:
        joint = "&"
    return config.changed(store=f"{config.store}{joint}password={quote(password, safe='')}")
