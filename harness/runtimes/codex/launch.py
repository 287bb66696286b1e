"""Chooses the transport for each connection: a child, a remote server, or a cassette."""

import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from harness.errors import ConfigError
from protocol import CodexError, ConnectionClosed, ProtocolViolation, stdio, validated
from protocol.transports.base import Opener

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

PROBE = "thread/loaded/list"
"""The request that shows whether a server lives. Cassettes leave it out."""

PathLike: TypeAlias = str | os.PathLike[str]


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
        if isinstance(self.replay, Player):
            self._player = self.replay
        elif self.replay:
            self._player = Player(self.replay, paths=paths)

    def connection(self, args: Sequence[str]) -> Opener:
        if self._player:
            return self._player.connect()
        if self.url:
            from protocol.transports.websocket import websocket

            opener = websocket(self.url, token=self.token)
        else:
            opener = stdio(self.binary, home=self.home, args=args)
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
