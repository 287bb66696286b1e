"""Tells whether Codex's own configuration has changed, cheaply enough to ask before every run."""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from protocol import CodexClient, Overloaded, RpcError

Stamp: TypeAlias = tuple[bytes, ...]
"""Equal for equal configurations. It holds their text, so it is never logged."""

READ_CONFIG = "config/read"
_SYSTEM_FILES = ("config.toml", "managed_config.toml", "requirements.toml")


class Unwatched:
    """A cassette has no configuration that could change."""

    async def stamp(self, client: CodexClient) -> Stamp:
        return ()

    def after_start(self, client: CodexClient, before: Stamp) -> Stamp:
        """The stamp of a thread that has just been started."""
        return before


class RemoteConfig(Unwatched):
    """The files are on another machine, so each look costs a request."""

    def __init__(self, cwd: Path | None) -> None:
        self._params = {}
        if cwd:
            self._params["cwd"] = str(cwd)

    async def stamp(self, client: CodexClient) -> Stamp:
        try:
            reply = await client.request(READ_CONFIG, self._params)
        except Overloaded:
            raise
        except RpcError as error:
            return (error.message.encode(),)
        return (msgspec.json.encode(reply.get("config"), order="sorted"),)


class LocalConfig(Unwatched):
    """Goes by content: loading a thread again ends its commands, which a `touch` is not worth."""

    def __init__(self, cwd: Path) -> None:
        self._files = [f"/etc/codex/{name}" for name in _SYSTEM_FILES]
        self._files += [str(folder / ".codex/config.toml") for folder in (cwd, *cwd.parents)]

    async def stamp(self, client: CodexClient) -> Stamp:
        return self._read(client)

    def after_start(self, client: CodexClient, before: Stamp) -> Stamp:
        """Codex may note the project as trusted when it starts a thread, which is no change."""
        after = self._read(client)
        if after == before or [*map(_without_trust, after)] != [*map(_without_trust, before)]:
            return before
        return after

    def _read(self, client: CodexClient) -> Stamp:
        return tuple(map(content, [f"{client.server.codex_home}/config.toml", *self._files]))


def content(path: str) -> bytes:
    """Empty if it cannot be read. Most such files never exist, and to ask first is quicker."""
    if not os.access(path, os.R_OK):
        return b""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _without_trust(text: bytes) -> dict[str, Any] | bytes:
    try:
        return tomllib.loads(text.decode()) | {"projects": None}
    except ValueError:
        return text
