"""What a `CodexRuntime` was given, and how it reaches Codex: a child, a server or a cassette."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

from harness.errors import ConfigError
from protocol import CodexError, ConnectionClosed, Notification, ProtocolViolation, stdio, validated
from protocol.transports.base import Opener
from protocol.transports.stdio import find_codex

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

PROBE = "thread/loaded/list"
"""The request that shows whether a server lives. Cassettes leave it out."""
READ_CONFIG = "config/read"
WATCH_FILE = "fs/watch"
UNWATCH_FILE = "fs/unwatch"
FILE_METADATA = "fs/getMetadata"
OLDEST_SUPPORTED = "0.167.0"

PathLike: TypeAlias = str | os.PathLike[str]

_PROVIDER_PER_THREAD_SINCE = (0, 177, 3)
_VERSION_WAIT_S = 10
_PUBLIC_PROVIDER_KEYS = ("name", "base_url", "wire_api", "env_key", "requires_openai_auth")
_URL_SECRETS = re.compile(r"(?<=://)[^/?#]*@|[?#].*", re.DOTALL)
"""The user with its password, and the query."""


@dataclass
class Launcher:
    binary: PathLike | None
    home: PathLike | None
    cwd: Path | None
    url: str | None
    token: str | None = field(repr=False)
    record: "PathLike | Recorder | None"
    replay: "PathLike | Player | None"
    strict: bool = False
    recorder: "Recorder | None" = None
    player: "Player | None" = None

    def __post_init__(self) -> None:
        if self.record and self.replay:
            raise ConfigError("give either record or replay, not both")
        if self.strict and not self.local:
            raise ConfigError("strict needs the binary's own schemas, so not url or replay")
        if self.token and not (self.url or self.replay):
            raise ConfigError("token is for a server that runs already, so it needs a url")
        if self.url and (self.binary or self.home):
            raise ConfigError(
                "url names a server that runs already, so binary and home cannot apply"
            )

    @property
    def local(self) -> bool:
        """Codex is a child of ours, working on this machine's files."""
        return not (self.url or self.replay)

    def prepare(self) -> None:
        if not (self.record or self.replay):
            return
        from protocol.cassettes import Player, Recorder

        named = {"work": self.cwd, "codex_home": self.home}
        paths = {name: Path(path) for name, path in named.items() if path}
        if isinstance(self.record, Recorder):
            self.recorder = self.record
            self.recorder.leave_out(PROBE)
        elif self.record:
            self.recorder = Recorder(self.record, paths=paths, ignore=[PROBE])
        if self.recorder and self.url:
            # These only notice changes on the server's machine, and a replay has none.
            for method in (READ_CONFIG, WATCH_FILE, UNWATCH_FILE, FILE_METADATA):
                self.recorder.leave_out(method)
        if isinstance(self.replay, Player):
            self.player = self.replay
        elif self.replay:
            self.player = Player(self.replay, paths=paths)

    async def args(self, config: Mapping[str, Any]) -> list[str]:
        """Codex has deprecated `--config`, so it goes only to a version that needs it."""
        args = provider_args(config)
        # The version is asked at every start, since Codex may have been upgraded meanwhile.
        if args and self.local and await _version_of(self.binary) < _PROVIDER_PER_THREAD_SINCE:
            return args
        return []

    def connection(self, args: Sequence[str], env: Mapping[str, str]) -> Opener:
        if self.player:
            return self.player.connect()
        if self.url:
            from protocol.transports.websocket import websocket

            opener = websocket(self.url, token=self.token)
        else:
            opener = stdio(self.binary, home=self.home, args=args, env=env)
        if self.recorder:
            opener = self.recorder.wrap(opener)
        if self.strict:
            opener = validated(opener, self.binary)
        return opener

    def is_final(self, failure: CodexError) -> bool:
        """A replay that has gone wrong, or a frame that strict mode refuses, would only recur."""
        if self.strict:
            return isinstance(failure, ProtocolViolation)
        return self.player is not None and not isinstance(failure, ConnectionClosed)

    def playing(self) -> AbstractAsyncContextManager[None]:
        """A replay that goes wrong cancels this block, and raises from it."""
        if self.player:
            return self.player.playing()
        return nullcontext()


@dataclass(frozen=True, kw_only=True, repr=False)  # `config` may hold secrets.
class Arguments:
    launchers: list[Launcher]
    """One for each server."""
    thread_options: dict[str, Any]
    """Spelled as Codex spells them."""
    config: dict[str, Any]
    guard: bool
    on_notification: Callable[[Notification], object] | None
    request_timeout_s: float
    interrupt_timeout_s: float
    restart_wait_s: float
    reconnect_s: float
    probe_s: float
    idle_s: float | None
    """`None` releases no thread."""
    background_s: float


def check_version(version: str) -> None:
    """A build without a version, as from source, is given the benefit of the doubt."""
    numbers = version_numbers(version)
    if any(numbers) and numbers < version_numbers(OLDEST_SUPPORTED):
        raise ProtocolViolation(
            f"Codex {version} is too old: Midturn needs {OLDEST_SUPPORTED} or later. Upgrade it, "
            "for example with `pip install --upgrade openai-codex-cli-bin`"
        )


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


async def _version_of(binary: PathLike | None) -> tuple[int, ...]:
    """Empty if it does not say. Whatever is wrong with the binary shows when it is started."""
    with anyio.move_on_after(_VERSION_WAIT_S), suppress(OSError, subprocess.CalledProcessError):
        done = await anyio.run_process([find_codex(binary), "--version"], stdin=subprocess.DEVNULL)
        return version_numbers(done.stdout.decode(errors="replace"))
    return ()


def provider_args(config: Mapping[str, Any]) -> list[str]:
    """Codex 0.167 runs a thread only on the provider that it was started with.

    Anyone on the machine can read a command line, so headers, tokens and the secret parts of a URL
    go with the thread alone.
    """
    provider = config.get("model_provider")
    if not provider:
        return []
    table = f"model_providers.{provider}"
    given = dict(config.get("model_providers", {}).get(provider, {})) | dict(config.get(table, {}))
    settings = {"model_provider": provider}
    for key in _PUBLIC_PROVIDER_KEYS:
        value = config.get(f"{table}.{key}", given.get(key))
        if key == "base_url" and isinstance(value, str):
            value = _URL_SECRETS.sub("", value)
        if value is not None:
            settings[f"{table}.{key}"] = value
    return [f"--config={key}={json.dumps(value)}" for key, value in settings.items()]


def listed_urls(url: str | Sequence[str] | None, *, has_cassette: bool) -> list[str | None]:
    """One entry for each server. `None` stands for a local one."""
    if url is None or isinstance(url, str):
        return [url or None]
    is_list = isinstance(url, Sequence) and len(url) > 0
    if not (is_list and all(isinstance(each, str) and each for each in url)):
        raise ConfigError("url must be a URL, or a list of at least one")
    if len(set(url)) < len(url):
        raise ConfigError("url lists a server twice")
    if len(url) > 1 and has_cassette:
        raise ConfigError("a cassette holds one server, so record and replay take only one url")
    return list(url)
