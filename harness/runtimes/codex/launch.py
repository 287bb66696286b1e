"""Chooses the transport for each connection: a child, a remote server, or a cassette."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from harness.errors import ConfigError
from harness.runtimes.codex.config_files import READ_CONFIG, LocalConfig, RemoteConfig, Unwatched
from protocol import CodexError, ConnectionClosed, ProtocolViolation, stdio, validated
from protocol.transports.base import Opener

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

PROBE = "thread/loaded/list"
"""The request that shows whether a server lives. Cassettes leave it out."""

PathLike: TypeAlias = str | os.PathLike[str]

_PUBLIC_PROVIDER_KEYS = ("name", "base_url", "wire_api", "env_key", "requires_openai_auth")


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
    _recorder: "Recorder | None" = None
    _player: "Player | None" = None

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

    @property
    def starts_spare_threads(self) -> bool:
        """A cassette of format 1 has no thread but those of its sessions."""
        return self._player is None or self._player.format > 1

    def config(self) -> Unwatched:
        if self.local and self.cwd:
            return LocalConfig(self.cwd)
        if self.url and not self.replay:
            return RemoteConfig(self.cwd)
        return Unwatched()

    def prepare(self) -> None:
        if not (self.record or self.replay):
            return
        from protocol.cassettes import Player, Recorder

        named = {"work": self.cwd, "codex_home": self.home}
        paths = {name: Path(path) for name, path in named.items() if path}
        if isinstance(self.record, Recorder):
            self._recorder = self.record
            self._recorder.leave_out(PROBE)
        elif self.record:
            self._recorder = Recorder(self.record, paths=paths, ignore=[PROBE])
        if self._recorder and self.url:
            self._recorder.leave_out(READ_CONFIG)
        if isinstance(self.replay, Player):
            self._player = self.replay
        elif self.replay:
            self._player = Player(self.replay, paths=paths)

    def connection(self, args: Sequence[str], env: Mapping[str, str]) -> Opener:
        if self._player:
            return self._player.connect()
        if self.url:
            from protocol.transports.websocket import websocket

            opener = websocket(self.url, token=self.token)
        else:
            opener = stdio(self.binary, home=self.home, args=args, env=env)
        if self._recorder:
            opener = self._recorder.wrap(opener)
        if self.strict:
            opener = validated(opener, self.binary)
        return opener

    def is_final(self, failure: CodexError) -> bool:
        """A replay that has gone wrong, or a frame that strict mode refuses, would only recur."""
        if self.strict:
            return isinstance(failure, ProtocolViolation)
        return self._player is not None and not isinstance(failure, ConnectionClosed)

    def playing(self) -> AbstractAsyncContextManager[None]:
        """A replay that goes wrong cancels this block, and raises from it."""
        if self._player:
            return self._player.playing()
        return nullcontext()


def provider_args(config: Mapping[str, Any]) -> list[str]:
    """Codex 0.167 runs a thread only on the provider that it was started with.

    Anyone on the machine can read a command line, so headers and tokens go with the thread alone.
    """
    provider = config.get("model_provider")
    if not provider:
        return []
    table = f"model_providers.{provider}"
    given = dict(config.get("model_providers", {}).get(provider, {})) | dict(config.get(table, {}))
    settings = {"model_provider": provider}
    for key in _PUBLIC_PROVIDER_KEYS:
        value = config.get(f"{table}.{key}", given.get(key))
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
